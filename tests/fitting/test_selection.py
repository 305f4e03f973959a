"""`compare_fits`, against quadrature and against refits with SciPy."""

import functools
import inspect
import pickle
import re
import textwrap

import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import optimize, special, stats

import pcdyn as pc

TS = np.arange(120) * 0.05
OFFS = 1.5, 2.5, 4.0
STEPS = [pc.Step(on=1.0, off=off) for off in OFFS]
NOISE = 0.05
PRIOR = dist.LogNormal(0.0, 1.0)


def response(friction, off=OFFS[-1], leak=0.0):
    """That of one massless layer, with a prior of precision `leak`."""
    rate = (1 + leak) / friction
    rise, fall = (1 - np.exp(-rate * np.maximum(TS - edge, 0)) for edge in (1.0, off))
    return (rise - fall) / (1 + leak)


def noisy(clean, seed=0):
    return clean + np.random.default_rng(seed).normal(0, NOISE, np.shape(clean))


def fitted(data, leak=0.0, inputs=STEPS[-1], ts=TS, name="u.state", **options):
    prior = pc.Gaussian(0.0, leak**-0.5) if leak else None
    model = pc.Hierarchy(u=pc.Massless(0.7, prior=prior))
    observed = [{name: each} for each in data] if isinstance(inputs, list) else {name: data}
    return pc.fit(model, inputs, ts, observed, **{"free": "u.friction"} | options)


def with_prior(data, leak=0.0, **options):
    return fitted(data, leak, priors={"u.friction": PRIOR}, **options)


def pair(data, fit=fitted, **options):
    return {"plain": fit(data, **options), "leaky": fit(data, 0.5, **options)}


def words(selection):
    return " ".join(repr(selection).split())


def test_probabilities_are_those_of_quadrature():
    data = noisy(response(0.5, leak=0.01))
    leaks = {"plain": 0.0, "leaky": 0.01}
    logs = np.linspace(-2, 1, 3001)

    def log_evidence(leak):
        residuals = data - np.array([response(x, leak=leak) for x in np.exp(logs)])
        density = stats.norm.logpdf(residuals, scale=NOISE).sum(axis=1) + stats.norm.logpdf(logs)
        return special.logsumexp(density) + np.log(logs[1] - logs[0])

    expected = [log_evidence(leak) for leak in leaks.values()]
    selection = pc.compare_fits({x: with_prior(data, leaks[x], noise=NOISE) for x in leaks})
    table = selection.to_pandas()
    assert list(table) == ["log_evidence", "probability"]
    np.testing.assert_allclose(table["log_evidence"], expected, atol=0.05)
    np.testing.assert_allclose(table["probability"], special.softmax(expected), atol=0.01)
    assert 0.05 < max(special.softmax(expected)) < 0.95
    assert "The data do not decide" in words(selection)


def test_a_clear_winner_is_named_and_the_result_can_be_pickled():
    selection = pc.compare_fits(pair(noisy(response(0.5, leak=0.5)), with_prior))
    assert selection.best == "leaky"
    assert "the data favour leaky, with a probability above 0.999" in words(selection)
    assert repr(pickle.loads(pickle.dumps(selection))) == repr(selection)


def test_a_group_of_certain_subjects_is_counted():
    leaks = [0.0, 0.0, 0.5, 0.0, 0.0]
    data = noisy([response(0.5, leak=leak) for leak in leaks])
    selection = pc.compare_fits(pair(data, with_prior, batch=True, noise=NOISE))

    exceedance = stats.beta(5, 2).sf(0.5)
    risk = 0.5**5 / (0.5**5 + special.beta(5, 2))
    assert selection.frequencies["plain"] == pytest.approx(5 / 7)
    assert selection.exceedance["plain"] == pytest.approx(exceedance)
    assert selection.omnibus_risk == pytest.approx(risk)
    protected = selection.to_pandas()["protected_exceedance"]["plain"]
    assert protected == pytest.approx((1 - risk) * exceedance + risk / 2)
    np.testing.assert_allclose(selection.subjects["leaky"], [0, 0, 1, 0, 0], atol=1e-9)
    assert "does not show which" in words(selection)
    assert "in 4 of 5 subjects" in words(selection)


def r2(data, predicted):
    """`data` is [conditions, trials, times, channels]."""
    means = np.nanmean(data, axis=(1, 2), keepdims=True)
    return 1 - np.nansum((data - predicted) ** 2) / np.nansum((data - means) ** 2)


def refitted_prediction(data, leak, left_out):
    """For one condition, by least squares on the others, with a gain and an offset a channel."""
    kept = [number for number in range(len(OFFS)) if number != left_out]
    target = data[kept].reshape(-1, data.shape[-1])
    is_seen = ~np.isnan(target).any(axis=1)

    def terms(friction, numbers):
        states = [np.tile(response(friction, OFFS[n], leak), data.shape[1]) for n in numbers]
        return np.c_[np.concatenate(states), np.ones(len(numbers) * len(states[0]))]

    def solved(friction):
        return np.linalg.lstsq(terms(friction, kept)[is_seen], target[is_seen])

    best = optimize.minimize_scalar(lambda x: solved(x)[1].sum(), bounds=(0.1, 3)).x
    return (terms(best, [left_out]) @ solved(best)[0]).reshape(data.shape[1:])


@pytest.mark.parametrize("channels", [1, 3])
def test_held_out_conditions_are_predicted_as_by_refits_with_scipy(channels):
    # The conditions differ in their friction, so a refit that saw all of them would score higher.
    clean = np.array([response(x, off) for x, off in zip([0.3, 0.5, 1.0], OFFS, strict=True)])
    weights = np.array([2.0, -1.0, 0.5])[:channels]
    data = noisy(np.repeat(clean[:, None, :, None] * weights + 0.3, 2, axis=1))
    data[1, 0, 30:40] = np.nan
    if channels == 1:
        fits = pair(data[..., 0], inputs=STEPS, free=["u.friction", "gain", "offset"])
    else:
        fits = pair(data, inputs=STEPS, name="eeg", readout=pc.Readout("u.state"))
    selection = pc.compare_fits(fits, held_out="conditions")

    predicted = np.array([refitted_prediction(data, 0.0, number) for number in range(3)])
    assert selection.held_out_r2["plain"] == pytest.approx(r2(data, predicted), abs=1e-3)
    assert selection.folds["plain"][2] == pytest.approx(r2(data[2:], predicted[2:]), abs=1e-3)
    means = np.nanmean(data, axis=1, keepdims=True)
    assert selection.baseline_r2 == pytest.approx(r2(data, (means.sum(axis=0) - means) / 2))
    assert not selection.probabilities
    assert "Give priors= or bounds= for u.friction" in words(selection)


def test_a_gain_by_label_comes_from_the_other_conditions_with_that_label():
    gains = np.array([1.0, 3.0, 1.0, 3.0])
    clean = gains[:, None] * [response(0.5, OFFS[n]) for n in (0, 0, 2, 2)]
    design = {"cap": list("abab")}
    inputs = [STEPS[n] for n in (0, 0, 2, 2)]
    fits = pair(clean, inputs=inputs, by={"gain": "cap"}, design=design)
    selection = pc.compare_fits(fits, held_out="conditions")
    assert selection.held_out_r2["plain"] == pytest.approx(1)
    assert selection.held_out_r2["leaky"] == pytest.approx(1)  # Its gain and friction make up.


@pytest.mark.parametrize(
    "options", [{"free": ["u.friction", "gain", "offset"]}, {"readout": pc.Readout("u.state")}]
)
def test_a_held_out_subject_takes_the_others_median_and_its_own_gain(options):
    frictions = np.array([0.2, 0.4, 0.7, 1.5])
    data = noisy(np.array([[1.0], [-2.0], [3.0], [0.5]]) * [response(x) for x in frictions])
    fits = pair(data, batch=True, **options)
    selection = pc.compare_fits(fits, held_out="subjects")

    estimates = [fit["u.friction"] for fit in fits["plain"]]
    expected, baseline = [], []
    for number, own in enumerate(data):
        predicted = response(np.median(np.delete(estimates, number)))
        expected.append(stats.linregress(predicted, own).rvalue ** 2)
        average = np.delete(data, number, axis=0).mean(axis=0)
        baseline.append(stats.linregress(average, own).rvalue ** 2)
    np.testing.assert_allclose(selection.folds["plain"], expected, rtol=1e-5)
    assert selection.held_out_r2["plain"] == pytest.approx(np.mean(expected), rel=1e-5)
    assert selection.baseline_r2 == pytest.approx(np.mean(baseline))


def test_the_summary_says_when_the_average_predicts_better():
    data = noisy([response(0.5)] * 3)
    selection = pc.compare_fits(pair(data, inputs=STEPS), held_out="conditions")
    assert "No model beats reusing the average of the other conditions" in words(selection)


def test_conditions_with_different_times_have_no_baseline():
    data = noisy([response(0.5, off) for off in OFFS])
    fits = pair([data[0, :90], *data[1:]], with_prior, inputs=STEPS, ts=[TS[:90], TS, TS])
    selection = pc.compare_fits(fits, held_out="conditions")
    assert np.isnan(selection.baseline_r2)
    assert selection.held_out_r2["plain"] > 0.9 > selection.held_out_r2["leaky"]
    assert selection.probabilities["plain"] > 0.99
    assert "no baseline" in words(selection)


def test_the_same_data_may_be_read_under_different_names():
    data = noisy(response(0.5))
    through_readout = with_prior(data[:, None], name="eeg", readout=pc.Readout("u.state"))
    selection = pc.compare_fits({"direct": with_prior(data), "readout": through_readout})
    assert selection.best == "direct"  # It has no weight to pay for.


@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [
        ({}, {"noise": NOISE}, "fitted in 'a' and known to be 0.05 in 'b'"),
        ({"noise": 0.1}, {"noise": NOISE}, "known to be 0.1 in 'a'"),
        (
            {"readout": pc.Readout("u.state")},
            {"readout": pc.Readout("u.state", lowpass=pc.LowPass(4.0, "butterworth"))},
            "no low-pass in 'a' and a low-pass cutoff of 4 in 'b'",
        ),
        ({}, {"free": ["u.friction", "u.sigma"]}, "'b' has no evidence.*u.sigma"),
    ],
)
def test_evidence_that_cannot_be_compared_is_refused(ours, theirs, message):
    data = noisy(response(0.2))
    with pytest.raises(pc.InputError, match=message):
        pc.compare_fits({"a": with_prior(data, **ours), "b": with_prior(data, **theirs)})


@functools.cache
def example_fit(seed=0):
    return with_prior(noisy(response(0.5), seed))


@pytest.mark.parametrize(
    ("fits", "held_out", "message"),
    [
        (lambda a, b: [a, a], None, "by name"),
        (lambda a, b: {"a": a}, None, "two or more models"),
        (lambda a, b: {"a": a, "b": 3.0}, None, "'b' must be what pcdyn.fit returned.*a float"),
        (lambda a, b: {"a": [], "b": []}, None, "holds nothing"),
        (lambda a, b: {"a": [a], "b": a}, None, "'a' has 1, 'b' has no list"),
        (lambda a, b: {"a": [a, b], "b": [a]}, None, "'a' has 2, 'b' has 1"),
        (lambda a, b: {"a": a, "b": b}, None, "'a' and 'b' were fitted to different data"),
        (lambda a, b: {"a": [a, b], "b": [b, a]}, "subjects", r"\(subject 0\) were fitted to diff"),
        (lambda a, b: {"a": a, "b": a}, "condition", "Did you mean 'conditions'"),
        (lambda a, b: {"a": a, "b": a}, "conditions", "two or more conditions"),
        (lambda a, b: {"a": a, "b": a}, "subjects", "a list of fits"),
    ],
)
def test_bad_input_is_named(fits, held_out, message):
    with pytest.raises(pc.InputError, match=message):
        pc.compare_fits(fits(example_fit(0), example_fit(1)), held_out=held_out)


def test_fits_without_priors_need_held_out_data():
    with pytest.raises(pc.InputError, match=r"'plain' has no evidence.*u\.friction"):
        pc.compare_fits(pair(noisy(response(0.5))))


def test_a_fit_that_did_not_converge_is_refused():
    data = noisy(response(0.05))
    fits = pair(data, with_prior, noise=NOISE, steps=1)
    with pytest.raises(pc.InputError, match=r"'plain' has no evidence\. Only a fit that converged"):
        pc.compare_fits(fits)


@pytest.mark.slow
def test_a_fit_by_the_spectrum_is_compared_only_with_its_like():
    data = noisy(response(0.5))
    model = pc.Hierarchy(u=pc.Massless(0.7, temperature=0.01))
    free = ["u.friction", "u.temperature"]
    warm = pc.fit(model, STEPS[-1], TS, {"u.state": data}, free=free, priors={"*": PRIOR})
    assert pc.compare_fits({"a": warm, "b": warm}).probabilities == {"a": 0.5, "b": 0.5}
    with pytest.raises(pc.InputError, match="'warm' was fitted by its spectrum, and 'cold' only"):
        pc.compare_fits({"cold": with_prior(data), "warm": warm})
    with pytest.raises(pc.InputError, match="scores only a response"):
        pc.compare_fits({"a": warm, "b": warm}, held_out="conditions")


def test_a_value_that_only_the_held_out_condition_has_is_refused():
    fits = pair(noisy([response(0.5, off) for off in OFFS]), inputs=STEPS, separate="gain")
    with pytest.raises(pc.InputError, match="gain has a value of its own in condition 0"):
        pc.compare_fits(fits, held_out="conditions")


def test_subjects_with_different_free_parameters_are_refused():
    data = noisy([response(0.5)] * 2)
    fits = [fitted(data[0]), fitted(data[1], free=["u.friction", "u.sigma"])]
    with pytest.raises(pc.InputError, match=r"do not fit u\.sigma alike"):
        pc.compare_fits({"a": fits, "b": fits}, held_out="subjects")


def test_the_example_in_the_docstring_finds_the_mass():
    code = re.findall(r"```python\n(.*?)```", inspect.getdoc(pc.compare_fits), re.DOTALL)[0]
    names = {}
    exec(textwrap.dedent(code), names)
    selection = names["selection"]
    assert selection.probabilities["massive"] > 0.999
    assert selection.held_out_r2["massive"] > max(0.98, selection.held_out_r2["massless"])
