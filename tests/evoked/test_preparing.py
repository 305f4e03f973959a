"""All that `fit_evoked` does before any fit: screening, averaging, folds and priors."""

import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import pcdyn as pc
from pcdyn.evoked import averages, held_out
from pcdyn.evoked.candidates import candidates
from pcdyn.evoked.screening import screen, without_empty_channels
from pcdyn.evoked.subject import Subject

TIME = np.arange(-25, 100) / 250


def wave(time=TIME, seed=0):
    noise = np.random.default_rng(seed).normal(0, 0.05, len(time))
    return np.sin(30 * time) * np.exp(-(((time - 0.15) / 0.08) ** 2)) + noise


def subject(first=None, time=TIME, seed=0, **options):
    first = wave(time, seed) if first is None else first
    return pc.EvokedResponse(time, {"a": first, "b": wave(time, seed + 50)}, **options)


def changed(places, value):
    data = wave()
    data[places] = value
    return data


BAD = {
    "flat in a": lambda: subject(np.zeros(len(TIME))),
    "flat in a: 75 of 99": lambda: subject(changed(slice(50, None), 1.5)),
    "flat: its range": lambda: pc.EvokedResponse(TIME, dict.fromkeys("ab", wave() / 100)),
    "too short in a": lambda: subject(np.full(len(TIME), np.nan)),
    "and it has 0": lambda: subject(time=TIME[:1]),
    "and it has 9": lambda: subject(time=TIME[:35]),
    "0.196 s of data": lambda: subject(time=TIME[:75]),
    "0.2 s of data": lambda: subject(time=TIME[75:]),
    "infinite": lambda: subject(changed(40, np.inf)),
    "its range is": lambda: subject(wave() + 30 * np.exp(-(((TIME - 0.2) / 0.05) ** 2))),
    "artefacts: its range": lambda: subject(wave()[25:] + 200, time=TIME[25:]),
    "steeply": lambda: subject(changed(60, 5)),
    "has the conditions ['a']": lambda: pc.EvokedResponse(TIME, {"a": wave()}),
    "its unit is 'V'": lambda: subject(unit="V"),
    "its stimulus": lambda: subject(stimulus=pc.Step(on=0.02)),
    "none of the others' channels": lambda: subject(channels=["Oz"]),
    "times are in seconds": lambda: subject(wave(), time=1000 * TIME),
}


@pytest.mark.parametrize("reason", BAD)
def test_a_bad_subject_is_named_with_its_reason(reason):
    subjects = {"bad": BAD[reason]()} | {f"good {n}": subject(seed=n) for n in range(3)}
    reasons = screen(subjects).left_out
    assert list(reasons) == ["bad"]
    assert reason in reasons["bad"]


@given(sizes=st.lists(st.floats(0.5, 2), min_size=2, max_size=6), unit=st.sampled_from([1e-13, 1]))
def test_healthy_subjects_of_different_sizes_are_all_kept(sizes, unit):
    subjects = {
        str(n): pc.EvokedResponse(TIME, unit * size * wave(seed=n)) for n, size in enumerate(sizes)
    }
    assert screen(subjects).left_out == {}


def test_a_dead_channel_is_dropped_and_its_subject_kept():
    data = np.c_[wave(), np.zeros(len(TIME)), np.full(len(TIME), np.nan)]
    kept = without_empty_channels(pc.EvokedResponse(TIME, data, channels=["Fz", "Cz", "Pz"]))
    assert kept.channels == ("Fz",)
    assert_allclose(kept.conditions["response"][0, :, 0], wave())


def test_trials_are_averaged_in_bins_less_their_baseline():
    time = np.arange(-200, 800) / 1000
    trials = np.stack([7 + np.maximum(time, 0), 9 + 3 * np.maximum(time, 0)])[..., None]
    falling = pc.Step(on=0.0, off=0.5, amplitude=-40.0)
    ready = averages.prepared(pc.EvokedResponse(time, trials, stimulus=falling, lowpass=200))
    assert_allclose(ready.time, np.arange(-198.5, 800, 4) / 1000)
    assert_allclose(ready.conditions["response"].ravel(), 2 * ready.time.clip(0), atol=1e-12)
    assert_allclose(ready.changes["response"], [[0, 0.5], [1, -1]])
    assert ready.lowpass is None


def test_no_subject_crops_the_grand_mean_or_leaves_a_step_in_it():
    fine = np.arange(-50, 150) / 500
    with_gap = np.delete(TIME, range(40, 60))
    subjects = [
        pc.EvokedResponse(with_gap, np.c_[with_gap + 300, with_gap], channels=["Fz", "Pz"]),
        pc.EvokedResponse(fine, np.c_[2 * fine, fine], channels=["Cz", "Fz"]),
        pc.EvokedResponse(TIME, np.c_[TIME, 2 * TIME], channels=["Fz", "Cz"]),
        pc.EvokedResponse(TIME, TIME, channels=["Fz"]),
    ]
    mean = averages.grand_mean(subjects)
    assert mean.channels == ("Fz", "Cz")
    assert_allclose(mean.time, TIME)
    # A sample just beyond the end of the finer subject takes its last value.
    assert_allclose(mean.conditions["response"][0], np.c_[TIME + 75, 2 * TIME], atol=0.003)


def test_trigger_codes_are_no_sizes():
    codes = {name: pc.Step(off=0.01, amplitude=code) for name, code in [("a", 11), ("b", 22)]}
    changes = averages.prepared(subject(stimulus=codes)).changes
    assert changes["a"].sizes.tolist() == changes["b"].sizes.tolist() == [1, -1]


def test_a_subject_whose_fit_fails_is_named_and_leaves_the_grand_mean(monkeypatch):
    class Unfitted(Subject):
        def to_dict(self):
            return {}

    def fit_unless_loud(data, *_):
        if np.ptp(data.conditions["response"]) > 2.5 * np.ptp(wave()):
            raise pc.SimulationError("It did not converge.")
        return Unfitted(data, {}, {})

    monkeypatch.setattr("pcdyn.evoked.workers.fit_subject", fit_unless_loud)
    monkeypatch.setattr("pcdyn.evoked.fit.EvokedAnalysis", lambda *parts: parts)
    group = {size: pc.EvokedResponse(TIME[25:], size * wave()[25:]) for size in (1, 4, 2)}
    fits, mean, left_out, _ = pc.fit_evoked(group, held_out=False)
    assert (list(fits), left_out) == (["1", "2"], {"4": "its fit failed: It did not converge"})
    assert_allclose(mean.data.conditions["response"].ravel(), 1.5 * wave()[25:])


def test_the_band_ends_with_the_data_or_at_25_hz():
    slow = pc.LowPass(8, order=8).at_rate(250)(np.random.default_rng(0).normal(size=1000))
    assert 8 < averages.max_frequency(pc.EvokedResponse(np.arange(1000) / 250, slow)) < 12
    assert averages.max_frequency(subject()) == 25


def folds_of(*subjects):
    return held_out.folds_of([averages.prepared(one) for one in subjects], subjects[0])


def test_no_half_holds_data_of_the_other():
    def level(data, name="a"):
        return data.conditions[name][0, -1, 0]

    def steps(*heights):
        return np.multiply.outer(heights, TIME > 0)[..., None]

    group = [pc.EvokedResponse(TIME, {"a": steps(height)}) for height in (1, 10, 3, 30)]
    trials = pc.EvokedResponse(TIME, {"a": steps(1, 10, 3, 30)})
    for subjects, expected in (group, "subjects"), ([trials], "trials"):
        kind, (fold, swapped) = folds_of(*subjects)
        assert (kind, level(fold.training), level(fold.test)) == (expected, 2, 20)
        assert (level(swapped.training), level(swapped.test)) == (20, 2)

    kind, folds = folds_of(subject())
    assert (kind, *map(list, (x.conditions for x in folds[0]))) == ("conditions", ["a"], ["b"])
    assert folds_of(pc.EvokedResponse(TIME, wave())) is None


def test_the_baseline_is_the_r2_of_the_training_average():
    first, second = wave(seed=1), wave(seed=2)
    group = [pc.EvokedResponse(TIME[25:], x[25:]) for x in (first, second)]
    folds = folds_of(*group)
    error = np.mean((first - second)[25:] ** 2)
    expected = np.mean([1 - error / x[25:].var() for x in (first, second)])
    summary = held_out.summarised(folds, [{"m": 0.2}, {"m": 0.4}])
    assert (summary.baseline, summary.models["m"]) == pytest.approx((expected, 0.3))


def test_priors_replace_the_defaults_and_free_what_had_none():
    heavy, light, gain = dist.LogNormal(-5, 1), dist.LogNormal(-9, 1), dist.Normal(1, 1)
    own = pc.Hierarchy(v1=pc.Massive(1e-3), mt=pc.Massless(predict=0.5))
    models = {"plain": own, "free": (own, {"*.theta": gain, "v1.mass": light})}
    found = candidates(2, 0.5, {"*.mass": heavy}, models)
    assert found["massive"].priors["u2.mass"] is found["plain"].priors["v1.mass"] is heavy
    assert found["free"].priors["v1.mass"] is light
    assert found["free"].priors.keys() - found["plain"].priors.keys() == {"mt.predict.theta"}

    broad = candidates(2, 0.5, {"u1.*": heavy}, None)["massive"].priors
    assert [path for path in broad if broad[path] is heavy] == ["u1.friction", "u1.mass"]


@pytest.mark.parametrize("layers", [1, 3, 6])
def test_the_bumps_have_about_as_many_parameters_as_a_hierarchy(layers):
    def count(one):
        shared = [x for path, x in one.priors.items() if "factor" not in path]
        return sum(int(np.prod(x.batch_shape)) for x in shared)

    counts = {name: count(one) for name, one in candidates(layers, 0.5, None, None).items()}
    assert counts["massless"] <= counts["bumps"] <= counts["massive"] + 1


REFUSED = {
    "layers= must be": {"layers": 0},
    "starts must be": {"starts": 0},
    "Did you mean 'u1.mass'": {"priors": {"u1.mas": dist.LogNormal()}},
    "must be one of numpyro": {"priors": {"*.mass": (0, 1)}},
    "built-in model is called": {"models": {"massive": pc.Hierarchy(u=pc.Massless())}},
    "must be a Hierarchy": {"models": {"mine": pc.Massless()}},
    "by= is no option here": {"by": "subject"},
    "cannot be fitted, since it is flat": {"data": subject(np.zeros(len(TIME)))},
    "must hold an EvokedResponse": {"data": {"S01": wave()}},
    "priors are for a cortical one": {"data": subject(wave(), time=TIME / 40)},
    "13 conditions": {"data": pc.EvokedResponse(TIME, {n: wave(seed=n) for n in range(13)})},
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_arguments_are_refused_before_any_fit(message):
    with pytest.raises(pc.InputError, match=message):
        pc.fit_evoked(**{"data": subject()} | REFUSED[message])
