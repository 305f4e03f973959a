"""Whether rival fits answer the same question, so that their scores can be compared."""

import hashlib
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from pcdyn.core.errors import InputError
from pcdyn.fitting.estimation import Estimate
from pcdyn.fitting.experiment import Experiment
from pcdyn.fitting.result import Fit
from pcdyn.fitting.signals import Signal

_SAME_CUTOFF = 1e-6  # Cutoffs that were given in different units of time differ by rounding.


class Rival(NamedTuple):
    """One model's fit to one subject.

    Attributes:
        label: What a message calls it.
    """

    label: str
    fit: Fit
    experiment: Experiment
    estimate: Estimate

    @classmethod
    def of(cls, label: str, fit: Fit) -> "Rival":
        """This is the one place where a comparison reaches inside a `Fit`."""
        return cls(label, fit, fit._experiment, fit._estimate)

    @property
    def is_spectral(self) -> bool:
        """Whether the model explains the data's fluctuations too, by its temperature."""
        return self.estimate.method.fluctuations is not None

    @property
    def signals_by_data(self) -> dict[tuple[bytes, int], Signal]:
        """Rival models may read the same data from different paths, so names cannot pair them."""
        found = {}
        for signal in self.estimate.problem.signals:
            digest = hashlib.sha256()
            for condition in self.experiment.conditions:
                data = condition.observed.get(signal.name, np.zeros(0))
                # A gap can have several patterns of bits, and no datum is infinite.
                digest.update(np.where(np.isnan(data), np.inf, data).tobytes() + b"|")
            repeats = sum(earlier == digest.digest() for earlier, _ in found)
            found[digest.digest(), repeats] = signal
        return found

    @property
    def spike_times(self) -> list[list[list[float]]]:
        """Those that were imposed in each condition, on each population."""
        return [
            sorted((own.clock.dt * train.steps).tolist() for train in own.trains.values())
            for own in self.experiment.spikes
        ]


def require_same_data(rivals: Mapping[str, Rival]) -> None:
    """Refuse fits that did not see the very same samples."""
    first, *others = rivals.values()
    ours = first.signals_by_data
    for other in others:
        theirs = other.signals_by_data
        if first.spike_times != other.spike_times:
            raise InputError(
                f"{first.label} and {other.label} were fitted to different spikes. Give every "
                "model the same spike times and the same dt."
            )
        if ours.keys() != theirs.keys():
            raise InputError(
                f"{first.label} and {other.label} were fitted to different data. Give every model "
                "the same samples in the same units, with conditions and subjects in one order."
            )
        for key, signal in ours.items():
            if signal.data.shape != theirs[key].data.shape:
                raise InputError(
                    f"Of {first.label} and {other.label}, only one reads the channels of "
                    f"{signal.name} through a Readout, so they count its samples differently. Use "
                    "a Readout in both fits or in neither."
                )


def require_same_likelihood(rivals: Mapping[str, Rival]) -> None:
    """Refuse fits to the same data whose evidence would differ for other reasons than the model."""
    first, *others = rivals.values()
    for other in others:
        if first.is_spectral != other.is_spectral:
            warm, cold = (first, other) if first.is_spectral else (other, first)
            raise InputError(
                f"{warm.label} was fitted by its spectrum, and {cold.label} only by its response, "
                "under noise of any spectrum. Free a temperature in every model or in none."
            )
        if len(first.estimate.problem.firing) != len(other.estimate.problem.firing):
            raise InputError(
                f"Of {first.label} and {other.label}, only one gives the spikes a likelihood. Fit "
                "cells with a hazard in both or in neither."
            )
        theirs = other.signals_by_data
        for key, signal in first.signals_by_data.items():
            _require_same_noise(first, signal, other, theirs[key])


def _require_same_noise(first: Rival, signal: Signal, other: Rival, twin: Signal) -> None:
    ours = first.estimate.method.known_noise.get(signal.name)
    theirs = other.estimate.method.known_noise.get(twin.name)
    if ours != theirs:
        raise InputError(
            f"The noise of {signal.name} is {_noise_in_words(ours)} in {first.label} and "
            f"{_noise_in_words(theirs)} in {other.label}, so their evidence would weigh the noise "
            "and not the models. Give all fits the same noise=, or none."
        )
    if ours is not None and not first.is_spectral:  # Every frequency counts, whatever the filter.
        return

    our_cutoff = first.estimate.problem.cutoff(signal) or math.inf
    their_cutoff = other.estimate.problem.cutoff(twin) or math.inf
    if not math.isclose(our_cutoff, their_cutoff, rel_tol=_SAME_CUTOFF):
        raise InputError(
            f"{signal.name} has {_lowpass_in_words(first, signal)} in {first.label} and "
            f"{_lowpass_in_words(other, twin)} in {other.label}. Only the frequencies below a "
            "cutoff count towards the evidence, so give every Readout the same lowpass= and the "
            "same max_frequency=."
        )


def _noise_in_words(known: float | None) -> str:
    return "fitted" if known is None else f"known to be {known:g}"


def _lowpass_in_words(rival: Rival, signal: Signal) -> str:
    lowpass = rival.estimate.problem.filters(signal).lowpass
    return "no low-pass" if lowpass is None else f"a low-pass cutoff of {lowpass.cutoff:g}"
