"""Pooling the comparisons of many subjects."""

import pickle
from dataclasses import replace
from types import SimpleNamespace

import joblib
import numpy as np
import pytest
from scipy import signal, stats

import pcdyn as pc
from pcdyn.inertia.pooling import pool_quantity


def subject(zeta, samples=200, noise=0.004):
    """A noisy step response with this damping ratio, or a massless one if it is None."""
    time = np.arange(samples) * 0.15
    stimulus = 1.0 * (time >= 3)
    denominator = [1, 1] if zeta is None else [1, 2 * zeta, 1]
    _, clean, _ = signal.lsim(([1], denominator), stimulus, time, interp=False)
    return time, stimulus, np.random.default_rng(samples).normal(clean, noise)


ZETAS = {"a": 0.25, "b": 0.3, "c": 0.45}
GROUPS = {name: subject(zeta, 200 + n) for n, (name, zeta) in enumerate(ZETAS.items())}


@pytest.fixture(scope="module")
def pooled():
    return pc.compare_groups(GROUPS)


def test_the_pooled_interval_is_students_between_subjects(pooled):
    found = {name: group.massive.damping_ratio for name, group in pooled.groups.items()}
    assert found == pytest.approx(ZETAS, rel=0.02)
    expected = stats.ttest_1samp(np.log(list(found.values())), 0).confidence_interval()
    assert pooled.intervals["massive"]["damping_ratio"] == pytest.approx(np.exp(expected))
    assert (pooled.verdict, pooled.counts) == ("massive", {"massive": 3})
    assert pooled.to_pandas().loc[("b", "massive"), "damping_ratio"] == found["b"]


def two_massive_and_two_massless():
    zetas = [0.3, 0.3, None, None]
    return {f"S{n}": subject(zeta, 220 + n, noise=0.001) for n, zeta in enumerate(zetas)}


@pytest.fixture(scope="module")
def mixed():
    return pc.compare_groups(two_massive_and_two_massless())


def test_new_subjects_compile_nothing(pooled, compilations):
    pc.compare_groups(two_massive_and_two_massless())
    assert not compilations


def test_subjects_who_disagree_get_no_verdict(mixed):
    assert mixed.verdict == "undecided"
    assert mixed.counts == {"massive": 2, "massless": 2}
    assert "disagree" in mixed.reason
    assert mixed.to_dict()["pooled"]["intervals"]["damping_ratio"][1] == np.inf


def test_subjects_who_agree_exactly_on_a_bound_still_have_their_own_noise(mixed):
    massless_subject = mixed.groups["S3"]
    fit = massless_subject.massive
    assert fit.mass == 0
    for name in "mass", "damping_ratio":
        _, low, high = pool_quantity(name, [fit] * 9)
        assert (low, high) == fit.intervals[name]

    no_loop = replace(massless_subject.delayed, values={"loop_delay": 0.0})
    _, low, high = pool_quantity("loop_delay", [no_loop] * 9)
    assert (low, high) == (0, np.inf)


def test_an_end_that_each_subject_leaves_open_stays_open_wherever_their_estimates_lie(mixed):
    idle_loop = mixed.groups["S3"].delayed
    fits = [replace(idle_loop, values={"loop_delay": float(n)}) for n in range(1, 10)]
    assert pool_quantity("loop_delay", fits) == (5, 0, np.inf)


def test_nine_subjects_scatter_a_third_as_much_and_a_quarter_is_allowed_for_bias(mixed):
    fit = mixed.groups["S0"].massive
    _, low, high = pool_quantity("friction", [fit] * 9)
    own_width = np.ptp(fit.intervals["friction"])
    assert high - low == pytest.approx(own_width * (1 / 3 + 1 / 4), rel=0.05)


def noisy_subjects(denominator, count, delay):
    """Subjects who differ only in their noise, with the delay in samples."""
    time = np.arange(200) * 0.15
    stimulus = 1.0 * ((time >= 3) & (time < 18))
    clean = signal.lsim(([1], denominator), np.roll(stimulus, delay), time, interp=False)[1]
    noisy = np.random.default_rng(0).normal(clean, 0.04, (count, len(time)))
    return {f"S{n}": (time, stimulus, response) for n, response in enumerate(noisy)}


@pytest.mark.slow
def test_the_massive_fit_of_massless_subjects_holds_their_truth():
    result = pc.compare_groups(noisy_subjects([1, 1], 10, delay=2))
    for name, truth in {"mass": 0, "friction": 1, "delay": 0.3}.items():
        low, high = result.intervals["massive"][name]
        assert low <= truth <= high
    assert result.verdict == "undecided"


def test_pooling_keeps_the_lopsided_part_of_an_interval():
    """An overdamped fit's friction is like this: sure on one side, and biased."""
    fit = SimpleNamespace(values={"friction": 3.0}, delay=0.0, intervals={"friction": (1.5, 3.3)})
    _, low, high = pool_quantity("friction", [fit] * 100)
    assert 1.5 < low < 1.5 * 1.1
    assert 3 < high < 3.3


@pytest.mark.slow
def test_a_delay_that_most_subjects_cannot_tell_from_0_is_not_told_from_it_by_pooling():
    result = pc.compare_groups(noisy_subjects([1, 0.8, 1], 8, delay=0))
    assert result.estimates["massive"]["delay"] > 0  # An estimate can only err upwards.
    assert result.intervals["massive"]["delay"][0] == 0
    assert result.evidence.rings


def test_a_dask_cluster_gives_the_same_fits(pooled):
    distributed = pytest.importorskip("distributed")
    options = {"processes": False, "threads_per_worker": 2, "protocol": "tcp", "host": "127.0.0.1"}
    options |= dict.fromkeys(["dashboard_address", "worker_dashboard_address"], "127.0.0.1:0")
    with (
        distributed.Client(n_workers=1, **options) as client,
        joblib.parallel_config("dask"),
        distributed.get_task_stream(client) as tasks,
    ):
        result = pc.compare_groups({name: GROUPS[name] for name in "ab"})
    assert tasks.data
    assert result.groups["b"].massive.to_dict() == pooled.groups["b"].massive.to_dict()


def test_a_result_survives_the_way_back_from_a_worker(pooled):
    fit = pickle.loads(pickle.dumps(pooled.groups["a"])).massive
    np.testing.assert_allclose(fit.predict(*GROUPS["a"][:2]), fit.fitted[0], atol=1e-9)


@pytest.mark.parametrize(
    "groups, options, message",
    [
        ({"a": GROUPS["a"]}, {}, "two groups or more"),
        (GROUPS, {"jobs": 0}, "at least 1"),
        ({"dead": (*GROUPS["a"][:2], np.ones(200))} | GROUPS, {}, "In dead: The response is flat"),
    ],
)
def test_bad_input_is_named(groups, options, message):
    with pytest.raises(pc.InputError, match=message):
        pc.compare_groups(groups, **options)
