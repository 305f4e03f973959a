"""The evidence that the models' minima give, and the intervals that go with it."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pcdyn.fitting.filter_kinds import Reading
from pcdyn.inertia.candidate import Candidate
from pcdyn.inertia.cascade import CASCADE
from pcdyn.inertia.estimate import Intervals
from pcdyn.inertia.evidence import Evidence
from pcdyn.inertia.intervals import RivalProfile
from pcdyn.inertia.minima import Minima, Searched
from pcdyn.inertia.motion import Readout
from pcdyn.inertia.objective import Objective
from pcdyn.inertia.search import by_cost, search, search_near, with_other_filters
from pcdyn.inertia.thresholds import SIGNIFICANT
from pcdyn.inertia.weighing import weakest, weigh, with_ringing
from pcdyn.io.filters import LowPass

_EXACT = 1e-14  # A fit that leaves less than this share of the variance leaves only rounding.


class Judged(NamedTuple):
    """The evidence, and by model the best fit and those that are nearly as good."""

    evidence: Evidence
    best: dict[str, Candidate]
    profiles: dict[str, RivalProfile]


def judge(searched: Searched, lowpass: LowPass | None) -> Judged:
    """The evidence that holds under every reading of the filters, and the fits under any."""
    pairs = zip(searched.minima, searched.readings, strict=True)
    each = [_under_one_reading(minima, reading, lowpass) for minima, reading in pairs]
    if len(each) == 1:
        return each[0]

    each.sort(key=lambda judged: by_cost(judged.best.values())[0].cost)
    evidence = weakest([judged.evidence for judged in each])
    merged = {
        name: by_cost(fit for minima in searched.minima for fit in minima[name])
        for name in searched.minima[0]
    }
    profiles = _profiles(merged)
    best = {name: profile.best for name, profile in profiles.items()}
    if evidence.judge()[0] == "massless":  # The bound on ζ is then for the plainest readout.
        loosest = min(each, key=lambda judged: judged.evidence.excluded)
        profiles["massive"] = loosest.profiles["massive"]
        best["massive"] = loosest.best["massive"]
    return Judged(evidence, best, profiles)


def intervals(model: str, profiles: dict[str, RivalProfile], evidence: Evidence) -> Intervals:
    """A model's intervals. Those of one that does not help include the massless limit."""
    profile = profiles[model]
    is_idle = evidence.is_idle(model)
    if is_idle and model == "delayed":  # A loop that does nothing can have any of its values.
        return dict.fromkeys(profile.quantities, (0.0, np.inf)) | {"loop_share": (0.0, 1.0)}

    open_sides = {"mass": -1, "damping_ratio": 1} if is_idle else {}
    found = {name: profile.interval(name, open_sides.get(name, 0)) for name in profile.quantities}
    if is_idle:
        for name, (low, high) in intervals("massless", profiles, evidence).items():
            found[name] = min(low, found[name][0]), max(high, found[name][1])
    if model == "massive" and _has_unbounded_friction(profile):
        found |= {name: (found[name][0], np.inf) for name in ("mass", "damping_ratio")}
    return found


def _profiles(minima: Minima) -> dict[str, RivalProfile]:
    """Each model's best fit, with those that are nearly as good."""
    best = {name: found[0] for name, found in minima.items()}
    for name in "massive", "delayed":  # The massless model is their limit, and can be their best.
        best[name] = by_cost([best["massless"], best[name]])[0]
    return {name: RivalProfile(best[name], minima[name]) for name in minima}


def _under_one_reading(minima: Minima, reading: Reading, lowpass: LowPass | None) -> Judged:
    profiles = _profiles(minima)
    best = {name: profile.best for name, profile in profiles.items()}
    evidence = weigh(best, lowpass)

    if best["massive"].values.get("damping_ratio", np.inf) < 1:
        cascade = _cascade(best["massive"].objective, reading)
        limit = _damping_limit(profiles["massive"]) if evidence.significant else np.inf
        evidence = with_ringing(evidence, best["massive"], cascade, limit)

    if not (evidence.significant or evidence.beats("delayed", "massless")):
        # A free readout can cancel a second time scale exactly, so then none is ever excluded.
        plain = _with_plainest_readout(best["massless"])
        readout = replace(plain.objective.readout, proportions=tuple(plain.details.gains[1:]))
        rival = minima["massive"][0].objective.rival
        found = search_near(Objective(plain.objective.recording, rival, readout), plain)
        profile = RivalProfile(by_cost([plain, found[0]])[0], found)
        evidence = replace(evidence, excluded=profile.interval("damping_ratio", open_at=1)[0])
        if evidence.judge()[0] == "massless":
            profiles["massive"] = profile
            best["massive"] = by_cost([best["massless"], found[0]])[0]
    return Judged(evidence, best, profiles)


def _cascade(beside: Objective, reading: Reading) -> Candidate:
    """The best cascade of real poles, on the same recording."""
    # Adaptation and AC coupling overshoot without ringing. It takes a velocity term to do that.
    readout = Readout("mixed") if beside.readout.kind == "state" else beside.readout
    return with_other_filters(search(Objective(beside.recording, CASCADE, readout)), reading)[0]


def _has_unbounded_friction(massive: RivalProfile) -> bool:
    """Mass and ζ grow with γ at a fixed m/γ, so then only the search's limit would stop them."""
    return massive.interval("friction", open_at=-1)[1] == np.inf


def _damping_limit(massive: RivalProfile) -> float:
    """The upper end of the interval of ζ."""
    if _has_unbounded_friction(massive):
        return np.inf
    return massive.interval("damping_ratio", open_at=-1)[1]


def _with_plainest_readout(massless: Candidate) -> Candidate:
    """The massless fit, read from the state alone if that does as well."""
    readout = massless.objective.readout
    state_alone = tuple(float(name == "state") for name in readout.names)
    objective = replace(massless.objective, readout=replace(readout, proportions=state_alone))
    plain = search_near(objective, massless)[0]
    is_exact = plain.cost < _EXACT * objective.recording.total  # Then z is that of rounding.
    return plain if is_exact or massless.z(plain.iterate) < SIGNIFICANT else massless
