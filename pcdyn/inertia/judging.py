"""Every model's best fits to a recording, the evidence that they give, and their intervals."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from pcdyn.fitting.disturbance import Series
from pcdyn.inertia import weighing as verdicts
from pcdyn.inertia.cascade import CASCADE
from pcdyn.inertia.estimate import Intervals
from pcdyn.fitting.filters import Reading, readings
from pcdyn.inertia.landscape import Candidate, Landscape
from pcdyn.inertia.profile import Profile
from pcdyn.inertia.recording import Recording
from pcdyn.inertia.rivals import Rival
from pcdyn.inertia.search import search, search_near, with_other_filters
from pcdyn.io.filters import LowPass

Minima = dict[str, list[Candidate]]


class Judged(NamedTuple):
    """The evidence, and by model the best fit and those that are nearly as good."""

    evidence: verdicts.Evidence
    best: dict[str, Candidate]
    profiles: dict[str, Profile]


def judge(recording: Recording, models: Mapping[str, Rival], readout: str) -> tuple[Judged, Series]:
    """Fit the models under each reading of the filters. This also gives any hum that it removed."""
    filters = recording.protocol.filters
    possible = readings(filters, 1 / recording.protocol.interval)
    minima = [_minima(recording, reading, models, readout) for reading in possible]
    hum = min(map(_best_of_all, minima), key=lambda x: x.cost).noise.hum
    if hum.any():
        quiet = replace(recording, response=recording.response - hum / recording.root_weight)
        minima = [_minima(quiet, reading, models, readout) for reading in possible]
    return _judged_under_all(minima, possible, filters.lowpass), hum


def _minima(
    recording: Recording, reading: Reading, models: Mapping[str, Rival], readout: str
) -> Minima:
    # Another high-pass changes the whole response, so it may have its minimum elsewhere. The
    # massless model is quick to search under each, and the others start with its choice.
    options = [recording.through(filters) for filters in reading.starts]
    searches = [search(Landscape(x, models["massless"], readout)) for x in options]
    massless = list(chain(*sorted(searches, key=lambda found: found[0].cost)))
    minima = {"massless": massless}
    for name in [name for name in models if name != "massless"]:
        minima[name] = search(replace(massless[0].landscape, rival=models[name]), massless[0])
    return {name: with_other_filters(found, reading) for name, found in minima.items()}


def _best_of_all(minima: Minima) -> Candidate:
    return min((found[0] for found in minima.values()), key=lambda x: x.cost)


def _profiles(minima: Minima) -> dict[str, Profile]:
    """Each model's best fit, with those that are nearly as good."""
    best = {name: found[0] for name, found in minima.items()}
    for name in "massive", "delayed":  # The massless model is their limit, and can be their best.
        best[name] = min(best["massless"], best[name], key=lambda x: x.cost)
    return {name: Profile(best[name], minima[name]) for name in minima}


def _judged_under_all(
    minima: list[Minima], possible: list[Reading], lowpass: LowPass | None
) -> Judged:
    """The evidence that holds under every reading of the filters, and the fits under any."""
    each = [_judged(*pair, lowpass) for pair in zip(minima, possible, strict=True)]
    if len(each) == 1:
        return each[0]
    each.sort(key=lambda judged: min(fit.cost for fit in judged.best.values()))
    evidence = verdicts.weakest([judged.evidence for judged in each])
    merged = {
        name: sorted((fit for found in minima for fit in found[name]), key=lambda x: x.cost)
        for name in minima[0]
    }
    profiles = _profiles(merged)
    best = {name: profile.best for name, profile in profiles.items()}
    if evidence.judge()[0] == "massless":  # The bound on ζ is then for the plainest readout.
        loosest = min(each, key=lambda judged: judged.evidence.excluded)
        profiles["massive"] = loosest.profiles["massive"]
        best["massive"] = loosest.best["massive"]
    return Judged(evidence, best, profiles)


def _judged(minima: Minima, reading: Reading, lowpass: LowPass | None) -> Judged:
    """The evidence under one reading of the filters."""
    profiles = _profiles(minima)
    best = {name: profile.best for name, profile in profiles.items()}
    massless, massive = best["massless"], best["massive"]
    evidence = verdicts.weigh(best, lowpass)

    if _is_underdamped(massive):
        cascade = _cascade(massive.landscape, reading)
        limit = _damping_limit(profiles["massive"]) if evidence.significant else np.inf
        evidence = verdicts.with_ringing(evidence, massive, cascade, limit)

    if not (evidence.significant or evidence.beats("delayed", "massless")):
        # A free readout can cancel a second time scale exactly, so then none is ever excluded.
        plain = _with_plainest_readout(massless)
        rival = minima["massive"][0].landscape.rival
        found = search_near(replace(plain.landscape, rival=rival, mixture=plain.gains[1:]), plain)
        profile = Profile(min(plain, found[0], key=lambda x: x.cost), found)
        evidence = replace(evidence, excluded=profile.interval("damping_ratio", 1)[0])
        if evidence.judge()[0] == "massless":
            profiles["massive"] = profile
            best["massive"] = min(massless, found[0], key=lambda x: x.cost)
    return Judged(evidence, best, profiles)


def _cascade(beside: Landscape, reading: Reading) -> Candidate:
    """The best cascade of real poles, on the same recording."""
    # Adaptation and AC coupling overshoot without ringing. It takes a velocity term to do that.
    readout = "mixed" if beside.readout == "state" else beside.readout
    return with_other_filters(search(Landscape(beside.recording, CASCADE, readout)), reading)[0]


def _is_underdamped(fit: Candidate) -> bool:
    rival = fit.landscape.rival
    values = dict(zip(rival.quantities, rival.values(fit.point[:-1]), strict=True))
    return values.get("damping_ratio", np.inf) < 1


def _damping_limit(profile: Profile) -> float:
    """The upper end of the interval of ζ.

    ζ grows with γ at a fixed m/γ, so if γ is unbounded, only the search's limit would stop it.
    """
    if profile.interval("friction")[1] == np.inf:
        return np.inf
    return profile.interval("damping_ratio")[1]


def intervals(model: str, profiles: dict[str, Profile], evidence: verdicts.Evidence) -> Intervals:
    """A model's intervals. Those of one that does not help include the massless limit."""
    profile, is_idle = profiles[model], evidence.is_idle(model)
    if is_idle and model == "delayed":  # A loop that does nothing can have any of its values.
        return dict.fromkeys(profile.quantities, (0.0, np.inf)) | {"loop_share": (0.0, 1.0)}
    sides = {"mass": -1, "damping_ratio": 1} if is_idle else {}
    found = {name: profile.interval(name, sides.get(name, 0)) for name in profile.quantities}
    if is_idle:
        for name, (low, high) in intervals("massless", profiles, evidence).items():
            found[name] = min(low, found[name][0]), max(high, found[name][1])
    if model == "massive" and profile.interval("friction")[1] == np.inf:
        # Both grow with γ at a fixed m/γ, so only the search's limit on γ would stop them.
        found |= {name: (found[name][0], np.inf) for name in ("mass", "damping_ratio")}
    return found


def _with_plainest_readout(massless: Candidate) -> Candidate:
    """The massless fit, read from the state alone if that does as well."""
    alone = np.eye(len(massless.gains) - 1)[0]
    plain = search_near(replace(massless.landscape, mixture=alone), massless)[0]
    z = massless.noise.z(plain.cost - massless.cost, plain.residuals - massless.residuals)
    is_exact = plain.cost < 1e-14 * massless.landscape.recording.total  # Then z is of rounding.
    return plain if z < verdicts.SIGNIFICANT or is_exact else massless
