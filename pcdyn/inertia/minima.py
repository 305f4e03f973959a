"""Every model's minima on a recording, under each reading of its filters, and free of hum."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from pcdyn.core.errors import InputError
from pcdyn.fitting.filter_kinds import Reading, readings
from pcdyn.fitting.noise.cosines import Series
from pcdyn.inertia.binning import first_width, narrower_width
from pcdyn.inertia.candidate import Candidate
from pcdyn.inertia.motion import Readout
from pcdyn.inertia.objective import Objective
from pcdyn.inertia.recording import Recording
from pcdyn.inertia.rivals import Rival
from pcdyn.inertia.search import by_cost, search, with_other_filters

Minima = dict[str, list[Candidate]]
"""By model, best first."""


class Searched(NamedTuple):
    """What the searches found.

    Attributes:
        minima: Under each of the `readings`. They may be those of bins.
        recording: Every sample, less the `hum`, which carries the roots of the weights.
    """

    minima: list[Minima]
    readings: list[Reading]
    recording: Recording
    hum: Series

    def on_samples(self, fit: Candidate) -> Candidate:
        """A fit, with its curve at every sample."""
        protocol = fit.objective.recording.protocol
        if protocol.bin == 1:
            return fit
        recording = self.recording.through(protocol.filters)
        return Candidate.at(replace(fit.objective, recording=recording), fit.point)


def search_all(recording: Recording, models: Mapping[str, Rival], readout: Readout) -> Searched:
    """Search, and again if the residuals hold hum, or if the bins were too wide."""
    no_hum = np.zeros(len(recording.response))
    width = first_width(recording, models.values())
    while True:
        found = _on_bins(recording, width, models, readout, no_hum)
        fits = by_cost(own[0] for of_reading in found.minima for own in of_reading.values())
        on_samples = found.on_samples(fits[0])
        narrower = narrower_width(fits, on_samples)
        if narrower is None:
            break
        width = narrower

    hum = on_samples.noise.hum
    if not hum.any():
        return found
    quiet = replace(recording, response=recording.response - hum / recording.root_weight)
    return _on_bins(quiet, width, models, readout, hum)


def _on_bins(
    recording: Recording, width: int, models: Mapping[str, Rival], readout: Readout, hum: Series
) -> Searched:
    binned = recording.binned(width)
    possible = readings(recording.protocol.filters, 1 / binned.protocol.spacing)
    minima = [_minima(binned, reading, models, readout) for reading in possible]
    return Searched(minima, possible, recording, hum)


def _minima(
    recording: Recording, reading: Reading, models: Mapping[str, Rival], readout: Readout
) -> Minima:
    # Another high-pass changes the whole response, so it may have its minimum elsewhere. The
    # massless model is quick to search under each, and the others start with its choice.
    options = [recording.through(filters) for filters in reading.starts]
    searches = [search(Objective(option, models["massless"], readout)) for option in options]
    massless = list(chain(*sorted(searches, key=lambda found: found[0].cost)))

    minima = {"massless": massless}
    for name, rival in models.items():
        if name != "massless":
            minima[name] = search(replace(massless[0].objective, rival=rival), massless[0])
        if not minima[name]:
            raise InputError(
                f"The rival {name!r} is unstable, or cannot be run, at every start. Give it values "
                "with which it comes to rest."
            )
    return {name: with_other_filters(found, reading) for name, found in minima.items()}
