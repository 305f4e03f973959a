"""Only ringing is called mass. The responses are SciPy's."""

import numpy as np
import pytest
from scipy import signal, stats

import pcdyn as pc

TIME = np.arange(400) * 0.1
PULSE = 1.0 * ((TIME > 3.95) & (TIME < 21.95))
NOISE = np.random.default_rng(0).normal(0, 0.005, len(TIME))


def respond(system):
    return signal.lsim(system, PULSE, TIME, interp=False)[1] + NOISE


def massless_layers(count, read):
    stiffness = 2 * np.eye(count) - np.eye(count, k=1) - np.eye(count, k=-1)
    stiffness[-1, -1] = 1
    return -2 * stiffness, 2 * np.eye(count)[:, :1], np.eye(count)[read, None], 0


@pytest.mark.parametrize(
    "system",
    [massless_layers(2, read=0), massless_layers(4, read=3), ([20, 0], [20, 21, 1])],
    ids=["two layers", "top of four", "AC coupling"],
)
def test_a_second_decay_is_not_called_mass(system):
    result = pc.compare(TIME, PULSE, respond(system))
    assert result.verdict == "massive-or-deeper"
    assert "not shown to ring" in result.reason
    assert "It does not show mass" in result.notes[0]


def test_the_printed_caveat_precedes_the_estimates_of_a_clearly_overdamped_response():
    groups = {
        f"ζ = {zeta}": (TIME, PULSE, respond(([1], [1, 2 * zeta, 1]))) for zeta in (1.4, 1.45, 1.5)
    }
    pooled = pc.compare_groups(groups)
    for result in pooled, *pooled.groups.values():
        text = " ".join(str(result).split())
        assert text.startswith("Verdict: massive-or-deeper.")
        assert text.count("no evidence of inertia") == 1
        assert text.index("no evidence of inertia") < text.index("damping ratio")
        assert "since the whole interval of ζ lies above 1." in text
        assert "may be 1 or more" not in text


def test_a_critically_damped_response_leaves_the_damping_in_doubt():
    result = pc.compare(TIME, PULSE, respond(([1], [1, 2, 1])))
    low, high = result.massive.intervals["damping_ratio"]
    assert low < 1 < high
    assert "since ζ may be 1 or more." in result.reason


@pytest.mark.parametrize(
    "stages, velocity_gain, readout", [(4, 0, "mixed"), (8, 0, "mixed"), (4, 2.5, "state")]
)
def test_a_fitted_damping_ratio_below_1_is_not_enough(stages, velocity_gain, readout):
    """Equal stages rise as a gamma distribution does, and adaptation makes them overshoot."""
    rise = stats.gamma(stages, scale=1.2 / stages**0.5)
    on, off = (rise.cdf(TIME - x) + velocity_gain * rise.pdf(TIME - x) for x in (4, 22))
    result = pc.compare(TIME, PULSE, on - off + NOISE, readout=readout)
    assert result.massive.intervals["damping_ratio"][1] < 1
    assert result.verdict == "massive-or-deeper"
    assert "does not beat a cascade" in result.reason


@pytest.mark.parametrize("readout", ["mixed", "state"])
def test_slight_ringing_is_mass_in_clean_data(readout):
    result = pc.compare(TIME, PULSE, respond(([1], [1, 1.4, 1])), readout=readout)
    assert (result.verdict, result.loop_remains) == ("massive", False)
    assert result.evidence.damping_limit == result.massive.intervals["damping_ratio"][1]
