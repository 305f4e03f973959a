import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

import pcdyn as pc
from pcdyn.core.hashing import largest_count, poisson, poisson_tails


@jax.jit
def twenty_steps(source, first):
    return source.sampler(0.1)(first, 20)


@given(st.lists(st.tuples(st.integers(0, 399), st.integers(0, 2)), min_size=9, max_size=16))
def test_events_are_counted_in_their_steps_and_pulses_do_not_add(pairs):
    ticks, channels = np.array(pairs).T
    counts = np.zeros((50, 3))
    np.add.at(counts, (ticks // 10, channels), 1)
    events = pc.Events(ticks / 100, channels, 3)
    np.testing.assert_array_equal(twenty_steps(events, 10), counts[10:30])
    on = counts[10:30] + counts[9:29] + counts[8:28] > 0
    np.testing.assert_array_equal(twenty_steps(pc.Pulses(events, 0.3, 2.0), 10), 2 * on)


@pytest.mark.parametrize("mean", [0.002, 3.0])
def test_poisson_counts_have_the_poisson_distribution(mean):
    counts = np.ravel(twenty_steps(pc.Poisson(mean * 10_000, size=20_000), 0)).astype(int)
    expected = scipy.stats.poisson.pmf(np.arange(6), mean) * counts.size
    assert (abs(np.bincount(counts, minlength=6)[:6] - expected) <= 4 * np.sqrt(expected) + 1).all()


@pytest.mark.parametrize("draw", [2.0**-32, 2.0**-23])
def test_the_rarest_draws_give_no_burst(draw):
    """Each of these comes in any long run."""
    means = np.geomspace(1e-4, 50, 200)
    counts = jax.jit(lambda x: poisson(np.float32(draw), poisson_tails(x, largest_count(50))))(
        means
    )
    assert (counts <= scipy.stats.poisson.isf(draw / 10, means)).all()
    assert (counts >= scipy.stats.poisson.isf(1e-4, means)).all()


def test_the_padding_of_an_event_list_never_comes_due():
    assert pc.Events([1.0, 2.0, 4.0]).steps(2.0).tolist() == [0, 1, 2, 2**31 - 1]


def test_poisson_events_have_their_rates():
    events = pc.Events.poisson([10.0, 40.0], size=2, until=100_000.0)
    channels = np.asarray(events.channels)[np.isfinite(events.times())]
    np.testing.assert_allclose(np.bincount(channels), [1000, 4000], rtol=0.1)


def test_a_sampled_trace_matches_numpy_and_declares_only_its_changes():
    ts, values, at = [0.0, 1.0, 3.0, 4.0], [1.0, 1.0, 5.0, 5.0], np.linspace(-1, 5, 13)
    linear, held = pc.Sampled(ts, values, "linear"), pc.Sampled(ts, values)
    np.testing.assert_allclose(jax.vmap(linear)(at), np.interp(at, ts, values))
    np.testing.assert_array_equal(jax.vmap(held)(at), np.where(at < 3, 1, 5))
    assert set(held.edges().tolist()) == {3.0, np.inf}
    assert set(linear.edges().tolist()) == {1.0, 3.0, np.inf}


def test_pulses_in_continuous_time():
    pulses = pc.Pulses([1.0, 1.5], width=1.0, amplitude=3.0)
    np.testing.assert_array_equal(jax.vmap(pulses)(jnp.array([0.9, 1, 1.7, 2.5])), [0, 3, 3, 0])
    assert sorted(pulses.edges().tolist()) == [1, 1.5, 2, 2.5]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: pc.Step(2.0, 1.0), "before it starts"),
        (lambda: pc.Step(amplitude=np.inf), "must be finite"),
        (lambda: pc.Sampled([0, 2, 1], [0, 0, 0]), "sample 2"),
        (lambda: pc.Sampled([0, 1], [0, 0, 0]), "shapes"),
        (lambda: pc.Events([1.6e12]), "from the start of the run"),
        (lambda: pc.Events([np.nan]), "one is nan"),
        (lambda: pc.Events([1.0], [4], size=4), "outside 0 to 3"),
        (lambda: pc.Events([1.0], [0.5]), "integers"),
        (lambda: pc.Poisson([1.0, 2.0], size=3), "2 rates"),
        (lambda: pc.Poisson(1.0, seed=-1), "seed"),
        (lambda: pc.Poisson(1.0, seed=np.array(1.5)), "seed"),
        (lambda: pc.Poisson(1.0, size=np.array(2.5)), "whole number"),
        (lambda: pc.Events([1.0], [np.nan]), "integers"),
        (lambda: pc.Events([1.0], [2**40]), "size must be .* to 50,000,000"),
        (lambda: pc.Events.poisson([1, 2, 3], size=2, until=10.0), "3 rates"),
        (lambda: pc.Events.poisson(1.0, size=2, until=None), "until must be"),
        (lambda: pc.Events.poisson(1e9, size=2, until=1e6), "over 1e9 events"),
        (lambda: pc.Step(["a"] * 10_000), r"'a', \.\.\.\]"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(pc.InputError, match=message):
        build()


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 2)), min_size=5, max_size=8))
def test_pulses_on_several_units_match_their_definition(pairs):
    (onsets, channels), at = np.array(pairs).T, np.arange(-1, 45, 0.5)
    is_on = (at[:, None] >= onsets) & (at[:, None] < onsets + 3)
    expected = np.stack([is_on[:, channels == unit].any(1) for unit in range(3)], axis=1)
    pulses = pc.Pulses(pc.Events(onsets, channels, 3), width=3.0)
    np.testing.assert_array_equal(values_at(pulses, at), expected)


@jax.jit
def values_at(source, times):
    return jax.vmap(source)(times)


ON_FROM_1_TO_2 = {
    "Step": lambda: pc.Step(1.0, 2.0),
    "Sampled": lambda: pc.Sampled([0.0, 1.0, 2.0], [0.0, 1.0, 0.0]),
    "Function": lambda: pc.Function(lambda t: (t >= 1) & (t < 2), edges=[1.0, 2.0]),
}


@pytest.mark.parametrize("kind", ON_FROM_1_TO_2)
@pytest.mark.slow
def test_an_input_and_times_that_a_jit_has_closed_over_serve_in_the_other_precision(kind):
    given = ON_FROM_1_TO_2[kind]()
    ts = np.array([1.0, 2.0, 3.0])

    def response(friction):
        model = pc.Hierarchy(u=pc.Massless(friction=friction))
        return pc.simulate(model, given, ts=ts)["u.state"], given(1.5 * friction), given.edges()

    # JAX keeps its copies of the arrays for as long as this function lives.
    traced_in_float64 = jax.jit(response)
    with jax.enable_x64():
        traced_in_float64.trace(1.0)

    states, level, _ = response(jnp.array(1.0))
    peak = 1 - np.exp(-1)
    np.testing.assert_allclose(states, [0, peak, peak / np.e], atol=1e-4)
    assert level == 1


def times_t(parent):
    """A subclass whose value is its parent's times t."""

    class Ramp(parent):
        def __call__(self, t):
            return super().__call__(t) * t

    return Ramp


RAMPS = {
    "Step": lambda: times_t(pc.Step)(0.0),
    "Sampled": lambda: times_t(pc.Sampled)([0.0], [1.0]),
    "Pulses": lambda: times_t(pc.Pulses)([0.0], width=10.0),
    "Noise": lambda: times_t(pc.Noise)(1.0, 0.0, interval=10.0),
}


def currents(given):
    circuit = pc.Circuit(c=pc.LIF(1))
    run = pc.simulate(circuit, given, until=1.0, dt=0.5, record="c.current", engine="masked")
    return run["c.current"].ravel()


@pytest.mark.parametrize("parent", RAMPS)
@pytest.mark.slow
def test_a_subclass_of_a_built_in_input_is_run_with_its_own_values(parent):
    run = pc.simulate(pc.Hierarchy(u=pc.Massless()), RAMPS[parent](), until=2.0)
    np.testing.assert_allclose(run.state["u.state"], 1 + np.exp(-2), rtol=1e-3)
    np.testing.assert_allclose(currents(RAMPS[parent]()), [0.25, 0.75])


def test_changed_noise_has_no_known_spectrum_and_still_needs_whole_steps():
    with pytest.raises(pc.InputError, match="Ramp changes the values of Noise"):
        pc.predicted_spectrum(pc.Hierarchy(u=pc.Massless()), [1.0], RAMPS["Noise"]())
    with pytest.raises(pc.InputError, match="not a whole number of steps"):
        currents(times_t(pc.Noise)(interval=0.1))


@pytest.mark.slow
def test_a_users_sampler_is_run_as_it_is_at_each_call():
    settings = {}

    class Own(pc.Step):
        def sampler(self, dt):
            return lambda first, count: jnp.full(count, settings["level"])

    for level in 2.0, 3.0:
        settings["level"] = level
        np.testing.assert_array_equal(currents(Own()), [level, level])
