"""The evaluator that needs no solver, against `simulate` and closed forms."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import linalg, signal, stats

import pcdyn as pc
from pcdyn.core.model import Lag, State
from pcdyn.core.parameters import parameters
from pcdyn.fitting.family import Family, Slot
from pcdyn.fitting.poles.evaluator import poles_evaluator
from pcdyn.fitting.poles.fourier import fourier_evaluator

pytestmark = pytest.mark.usefixtures("x64")

EVEN = np.linspace(0, 6, 241)
UNEVEN = np.sort(np.random.default_rng(0).uniform(-0.5, 6, 90))


def freed(model, inputs, free, state=None):
    """The family in which these parameters are free, and their present values."""
    known = parameters(model) | parameters({"inputs": inputs})
    slots = tuple(Slot((path,), np.shape(known[path])) for path in free)
    values = np.concatenate([np.zeros(0), *(np.ravel(known[path]) for path in free)])
    return Family(model, state, slots), values


def evaluator_of(model, inputs, free, paths, ts=EVEN, state=None, **options):
    family, values = freed(model, inputs, free, state)
    return poles_evaluator(family, values, inputs, ts, paths, **options), values


def simulated(family, values, inputs, ts, paths):
    model, inputs, state = family.realise(jnp.asarray(values), inputs)
    run = pc.simulate(model, inputs, ts=ts, state=state, record=paths, rtol=1e-11, atol=1e-12)
    return np.concatenate([np.reshape(run[path], (len(ts), -1)).T for path in paths])


def errors(model, inputs, free, paths, ts=EVEN, state=None, finer=0, by_fourier=False):
    """The relative errors of the values, and of the derivatives against central differences."""
    family, values = freed(model, inputs, free, state)
    evaluator = poles_evaluator(family, values, inputs, ts, paths)
    for _ in range(finer):
        evaluator = evaluator.finer()
    if by_fourier:
        evaluator = fourier_evaluator(evaluator, values)
    response = evaluator(values)
    assert response.effort == 0
    found = np.concatenate([response.signals[path] for path in paths], axis=1)

    expected = simulated(family, values, inputs, ts, paths)
    size = abs(expected).max()
    worst = 0.0
    for tangent, direction, value in zip(found[1:], np.eye(values.size), values, strict=True):
        step = 1e-5 * (abs(value) or 1)
        above = simulated(family, values + step * direction, inputs, ts, paths)
        below = simulated(family, values - step * direction, inputs, ts, paths)
        difference = (above - below) / (2 * step)
        worst = max(worst, abs(tangent - difference).max() / max(abs(difference).max(), size))
    return abs(found[0] - expected).max() / size, worst


def mixed(**options):
    return pc.Hierarchy(
        u1=pc.Massive(0.3, friction=0.7, **options),
        u2=pc.Massless(friction=1.5, sigma=1.2),
        u3=pc.Massive(0.1, predict=0.8, prior=pc.Gaussian(0.3, 2.0)),
    )


def delayed(layer, delay):
    return pc.Hierarchy(u1=layer, u2=pc.Massive(0.2, delay=delay, prior=pc.Gaussian(0.0, 1.0)))


class Plant(pc.AbstractModel):
    """ẋ = A x + b u."""

    a: jax.Array = pc.parameter()
    b: jax.Array = pc.parameter()

    def initial_flow(self):
        return {"x": jnp.zeros(self.b.shape)}

    def vector_field(self, flow, drive):
        return {"x": self.a @ flow["x"] + self.b * drive}


class Leak(pc.AbstractModel):
    """ẋ = u − rate · shape(x)."""

    rate: jax.Array = pc.parameter()
    shape: object = eqx.field(static=True)

    def initial_flow(self):
        return {"x": jnp.zeros(2)}

    def vector_field(self, flow, drive):
        return {"x": drive - self.rate * self.shape(flow["x"])}


class DelayedLeak(pc.AbstractModel):
    """ẋ = u − x(t − delay), from x = 1."""

    delay: jax.Array = pc.parameter()

    def initial_flow(self):
        return {"x": jnp.ones(())}

    def lags(self):
        return {"earlier": Lag(self.delay, ("x",))}

    def vector_field(self, flow, drive):
        variables, _ = drive.past["earlier"]
        return {"x": drive.now - variables["x"]}


def pulse():
    return pc.Step(on=0.513, off=3.007, amplitude=1.5, baseline=0.2)


def trace(interpolation):
    rng = np.random.default_rng(1)
    return pc.Sampled(np.sort(rng.uniform(-1, 7, 60)), rng.normal(size=60), interpolation)


def loop(source):
    return pc.System(
        brain=pc.Hierarchy(u=pc.Massive(0.2, friction=0.9)),
        arm=pc.Hierarchy(x=pc.Massless()),
        connect={
            "brain": pc.Output("goal") - pc.Output(source, delay=0.213),
            "arm": pc.Output("brain.u.state", gain=0.8),
        },
    )


STEP_VALUES = ["inputs.on", "inputs.off", "inputs.amplitude", "inputs.baseline"]
MOTION = ["u1.state", "u1.velocity", "u1.error", "u2.velocity"]

# Each gives the arguments of `errors`.
EXACT = {
    "mixed": lambda: (mixed(), pulse(), ["u1.mass", "u2.sigma", *STEP_VALUES], MOTION),
    "uneven": lambda: (mixed(), pulse(), ["u1.friction", "inputs.on"], MOTION, UNEVEN),
    "held trace": lambda: (mixed(), trace("hold"), ["u1.mass"], MOTION),
    "joined trace": lambda: (mixed(), trace("linear"), ["u1.mass"], MOTION, UNEVEN),
    "pulses and a step": lambda: (
        mixed(),
        pc.Pulses([0.31, 2.01, 4.11], width=0.333) + pulse(),
        ["inputs.0.width", "inputs.1.on"],
        MOTION,
    ),
    "a step on a sample of a trace": lambda: (
        mixed(),
        pc.Step(on=1.0) + pc.Sampled(np.arange(12) / 2, np.cos(np.arange(12))),
        ["inputs.0.on", "inputs.1.values"],
        MOTION,
        UNEVEN,
    ),
    "generalised with a trace": lambda: (
        pc.Hierarchy(u1=pc.Generalised(order=2)),
        trace("hold"),
        ["u1.sigma"],
        MOTION[:3],
    ),
    "given state": lambda: (
        mixed(),
        pulse(),
        ["u1.mass", "inputs.amplitude"],
        MOTION,
        EVEN + 1,
        State(jax.tree.map(lambda x: x + 0.7, mixed().initial_flow()), clock=jnp.array(0.9)),
    ),
    "critical damping": lambda: (
        pc.Hierarchy(u1=pc.Massive(0.25)),
        pulse(),
        ["u1.mass", "u1.friction"],
        MOTION[:3],
    ),
    "no friction": lambda: (
        pc.Hierarchy(u1=pc.Massive(0.02, 0.0)),
        pulse(),
        ["u1.mass"],
        MOTION[:3],
    ),
    "equal units": lambda: (
        pc.Hierarchy(u1=pc.Massive(jnp.full(3, 0.25), size=3), u2=pc.Massive(0.25, size=3)),
        pc.Step(on=jnp.array([0.51, 0.51, 1.01]), amplitude=jnp.array([1.0, 2, -1])),
        ["u1.mass", "u2.friction", "inputs.on"],
        MOTION,
    ),
    "error neurons": lambda: (mixed(error_time=0.1), pulse(), ["u1.error_time"], MOTION),
    "generalised": lambda: (
        pc.Hierarchy(u1=pc.Generalised(order=3)),
        pulse(),
        ["u1.sigma", *STEP_VALUES],
        MOTION[:3],
    ),
    "kick at the start": lambda: (
        pc.Hierarchy(u1=pc.Generalised(order=2)),
        pc.Step(on=0.0, baseline=0.5),
        ["u1.sigma"],
        MOTION[:3],
    ),
    "free mass": lambda: (
        Plant(jnp.array([[0.0, 1], [0, 0]]), jnp.array([0.0, 1])),
        trace("linear"),
        ["a", "b"],
        ["x"],
    ),
    "delayed input": lambda: (
        pc.System(
            brain=mixed(), connect={"brain": pc.Output("x", delay=0.713) + pc.Output("y", gain=2.0)}
        ),
        {"x": trace("hold"), "y": pulse()},
        ["connect.brain.0.delay", "brain.u1.mass"],
        ["brain.u1.state", "brain.u1.error"],
    ),
}

APPROXIMATE = {
    "delay above": lambda: (
        delayed(pc.Massive(0.3), 0.213),
        pulse(),
        ["u2.delay", "u1.mass", "inputs.on"],
        ["u1.state", "u2.state", "u2.error"],
    ),
    "delay at the input": lambda: (
        mixed(delay=0.213),
        pc.Step(on=-0.1, off=2.013, baseline=0.3),
        ["u1.delay", "u1.mass", "inputs.on"],
        ["u1.state", "u1.error"],
    ),
    "massless delay": lambda: (
        delayed(pc.Massless(), 0.413),
        pulse(),
        ["u2.delay"],
        ["u1.state", "u2.state"],
    ),
    "own delay": lambda: (DelayedLeak(jnp.array(0.613)), pulse(), ["delay"], ["x"]),
    "loop": lambda: (
        loop("arm.x.state"),
        {"goal": pulse()},
        ["connect.brain.1.delay", "brain.u.mass"],
        ["arm.x.state", "brain.u.error"],
    ),
    "loop through an observable": lambda: (
        loop("arm.x.velocity"),
        {"goal": pulse()},
        ["connect.brain.1.delay", "brain.u.mass"],
        ["arm.x.state", "brain.u.error"],
    ),
    "equal units with a delay": lambda: (
        pc.Hierarchy(
            u1=pc.Massive(0.25, size=2), u2=pc.Massive(jnp.full(2, 0.25), size=2, delay=0.113)
        ),
        pc.Step(on=0.513, amplitude=jnp.array([1.0, -2])),
        ["u2.delay", "u2.mass"],
        ["u1.state", "u2.state"],
    ),
    "delay in a chain": lambda: (
        pc.System(
            first=pc.Hierarchy(u=pc.Massive(0.2)),
            second=pc.Hierarchy(u=pc.Massive(0.2)),
            connect={"second": pc.Output("first.u.state", delay=0.713)},
        ),
        {"first": pulse()},
        ["connect.second.delay", "first.u.mass"],
        ["second.u.state"],
    ),
    "generalised with a delay": lambda: (
        pc.Hierarchy(u1=pc.Generalised(order=2, delay=0.113)),
        pulse(),
        ["u1.sigma"],
        ["u1.state"],
    ),
    "smooth": lambda: (
        mixed(),
        pc.Function(lambda t: jnp.sin(3 * t)) * pulse(),
        ["u1.mass", "inputs.1.on", "inputs.1.amplitude"],
        MOTION,
    ),
    "undefined before the start": lambda: (
        mixed(delay=0.213),
        pc.Function(jnp.sqrt),
        ["u1.mass"],
        ["u1.state"],
    ),
    "smooth and delayed": lambda: (
        mixed(delay=0.213),
        pc.Function(lambda t: jnp.cos(2 * t)),
        ["u1.mass"],
        ["u1.state", "u2.state"],
    ),
}


@pytest.mark.parametrize("case", EXACT)
@pytest.mark.slow
def test_exact_cases_match_the_solver(case):
    value_error, tangent_error = errors(*EXACT[case]())
    assert value_error < 1e-8
    assert tangent_error < 1e-5


@pytest.mark.parametrize("case", APPROXIMATE)
@pytest.mark.slow
def test_delays_and_smooth_inputs_converge_on_the_solver(case):
    arguments = APPROXIMATE[case]()
    coarse, _ = errors(*arguments)
    fine, tangent_error = errors(*arguments, finer=1)
    assert fine < coarse < 1e-3
    assert tangent_error < 2e-2


@pytest.mark.parametrize("stages", [2, 3, 4, 6])
def test_a_chain_of_equal_stages_gives_the_gamma_distribution(stages):
    chain = Plant(jnp.eye(stages, k=-1) - jnp.eye(stages), jnp.eye(stages)[0])
    evaluator, values = evaluator_of(chain, pc.Step(), ["a"], ["x"])
    rows = evaluator(values).signals["x"][:, -1]
    np.testing.assert_allclose(rows[0], stats.gamma.cdf(EVEN, stages), atol=1e-8)
    # Less leak in the first stage acts as one more stage would.
    np.testing.assert_allclose(rows[1], stats.gamma.cdf(EVEN, stages + 1), atol=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_random_plants_match_the_matrix_exponential(seed):
    rng = np.random.default_rng(seed)
    size = 4
    ts = np.sort(rng.uniform(0, 3, 12))
    evaluator, _ = evaluator_of(
        Plant(jnp.eye(size), jnp.ones(size)), pc.Step(), ["a", "b"], ["x"], ts
    )
    for _ in range(30):
        # Sparse matrices of small whole numbers often have equal poles, and poles at 0.
        a = rng.integers(-2, 2, (size, size)) * (rng.random((size, size)) < 0.5)
        b = rng.normal(size=size)
        direction = rng.normal(size=size * size + size)
        response = evaluator(np.append(a, b))
        assert response.effort == 0

        def augmented(numbers):
            return np.pad(
                np.column_stack([numbers[:-size].reshape(size, size), numbers[-size:]]),
                [(0, 1), (0, 0)],
            )

        pairs = [
            linalg.expm_frechet(augmented(np.append(a, b)) * t, augmented(direction) * t)
            for t in ts
        ]
        expected, change = np.array(pairs)[:, :, :size, -1].transpose(1, 2, 0)
        rows = response.signals["x"]
        assert abs(rows[0] - expected).max() < 1e-6 * abs(expected).max()
        assert abs(np.tensordot(direction, rows[1:], 1) - change).max() < 1e-4 * abs(change).max()


@pytest.mark.parametrize("mass", [1e-7, 1e-10, 1e-13, 1e-18])
def test_a_tiny_mass_has_the_massless_response_and_its_first_correction(mass):
    model = pc.Hierarchy(u=pc.Massive(mass))
    ts = EVEN[1:]
    evaluator, values = evaluator_of(model, pc.Step(), ["u.mass"], ["u.state"], ts)
    value, by_mass = evaluator(values).signals["u.state"][:, 0]
    np.testing.assert_allclose(value, 1 - np.exp(-ts), atol=1e-6)
    np.testing.assert_allclose(by_mass, (ts - 1) * np.exp(-ts), atol=1e-5)


@pytest.mark.parametrize("delay", [0.0, 1e-9, 1e-5])
def test_a_tiny_delay_has_its_first_correction(delay):
    evaluator, values = evaluator_of(DelayedLeak(jnp.array(delay)), 0.0, ["delay"], ["x"], EVEN[1:])
    value, by_delay = evaluator(values).signals["x"][:, 0]
    np.testing.assert_allclose(value, np.exp(-EVEN[1:]), atol=1e-5)
    np.testing.assert_allclose(by_delay, -EVEN[1:] * np.exp(-EVEN[1:]), atol=1e-3)


@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_the_unit_of_time_changes_nothing(scale):
    def response(unit):
        layer = pc.Massive(0.25 * unit**2, friction=unit)
        model = pc.Hierarchy(u1=layer, u2=pc.Massive(0.25 * unit**2, unit, delay=0.2 * unit))
        evaluator, values = evaluator_of(
            model, pc.Step(), ["u1.mass", "u2.delay"], ["u1.state"], EVEN * unit
        )
        return evaluator(values).signals["u1.state"][:, 0] * np.append(1, values)[:, None]

    np.testing.assert_allclose(response(scale), response(1.0), atol=1e-6)


@pytest.mark.parametrize("interpolation", ["hold", "linear"])
def test_a_blur_is_the_mean_over_a_window(interpolation):
    arguments = (
        mixed(delay=0.213),
        trace(interpolation) + pulse(),
        ["u1.delay", "inputs.1.on"],
        MOTION,
    )
    width = 0.1
    ts = np.arange(0.05, 6, width)
    blurred, values = evaluator_of(*arguments, ts, blur=width)
    points = 2000
    dense, _ = evaluator_of(*arguments, (np.arange(ts.size * points) + 0.5) * width / points)

    def means(values, path):
        return dense(values).signals[path][0, 0].reshape(-1, points).mean(axis=1)

    for path in MOTION:
        rows = blurred(values).signals[path][:, 0]
        np.testing.assert_allclose(rows[0], means(values, path), atol=2e-3)
        for tangent, step in zip(rows[1:], 1e-6 * np.eye(2), strict=True):
            change = (
                blurred(values + step).signals[path][0, 0]
                - blurred(values - step).signals[path][0, 0]
            )
            np.testing.assert_allclose(tangent, change / 2e-6, atol=1e-4)


def test_a_long_trace_matches_a_recursive_filter():
    ts = np.arange(300_000) * 0.01
    levels = np.random.default_rng(0).normal(size=ts.size)
    model = pc.Hierarchy(u=pc.Massless(friction=0.5))
    evaluator, values = evaluator_of(model, pc.Sampled(ts, levels), ["u.friction"], ["u.state"], ts)
    decay = np.exp(-0.01 / 0.5)
    expected = signal.lfilter([0, 1 - decay], [1, -decay], levels)
    np.testing.assert_allclose(evaluator(values).signals["u.state"][0, 0], expected, atol=1e-9)


@pytest.mark.parametrize(
    "shape",
    [
        jnp.tanh,
        jax.nn.relu,
        jnp.abs,
        lambda x: x * x[::-1],
        lambda x: jnp.where(x > 1, 0, x),
        lambda x: x / (1 + x.sum()),
        lambda x: x.astype(int),
        lambda x: x[x.argmax()],
        jax.lax.stop_gradient,
    ],
)
def test_nonlinear_equations_have_no_evaluator(shape):
    evaluator, _ = evaluator_of(Leak(jnp.array(1.0), shape), pc.Step(), ["rate"], ["x"])
    assert evaluator is None


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape",
    [
        lambda x: jnp.where(np.array([True, False]), x, 2 * x),
        lambda x: jnp.cumsum(x) + jnp.roll(x, 1) / 3 + 1,
        lambda x: x.at[0].add(x.mean()),
        lambda x: jnp.tanh(jnp.eye(2)) @ jnp.stack([x[1], x[0]]),
    ],
)
def test_linear_equations_are_recognised_however_they_are_written(shape):
    value_error, tangent_error = errors(Leak(jnp.array(0.8), shape), pulse(), ["rate"], ["x"])
    assert value_error < 1e-8
    assert tangent_error < 1e-5


UNSUITABLE = {
    "nonlinear prediction": lambda: (
        pc.Hierarchy(u1=pc.Massless(predict=jnp.tanh)),
        pulse(),
        [],
        ["u1.state"],
    ),
    "nonlinear recording": lambda: (mixed(), pulse(), [], ["free_energy"]),
    "unknown recording": lambda: (mixed(), pulse(), [], ["u9.state"]),
    "random input": lambda: (mixed(), pc.Noise(interval=0.1), [], ["u1.state"]),
    "many variables": lambda: (
        pc.Hierarchy(u1=pc.Massive(0.1, size=60)),
        pulse(),
        [],
        ["u1.state"],
    ),
    "smooth jets": lambda: (
        pc.Hierarchy(u1=pc.Generalised(order=2)),
        pc.Function(jnp.sin),
        [],
        ["u1.state"],
    ),
    "history": lambda: (
        mixed(delay=0.2),
        pulse(),
        [],
        ["u1.state"],
        EVEN + 1,
        pc.simulate(mixed(delay=0.2), pulse(), until=1.0).state,
    ),
}


@pytest.mark.parametrize("case", UNSUITABLE)
def test_what_poles_cannot_give_has_no_evaluator(case):
    evaluator, _ = evaluator_of(*UNSUITABLE[case]())
    assert evaluator is None


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "values",
    [
        (np.nan, 0.2, 1),
        (0, 0.2, 1),
        (0.3, -0.2, 1),
        (0.3, np.inf, 1),
        (-1e-3, 0.2, 1),
        (0.3, 0.2, np.nan),
    ],
)
def test_bad_values_fail_quietly(values):
    evaluator, _ = evaluator_of(
        mixed(delay=0.2), pulse(), ["u1.mass", "u1.delay", "inputs.on"], MOTION
    )
    assert evaluator(np.array(values)).effort == np.inf


def test_only_an_approximation_has_a_finer_one_and_that_ends():
    exact, _ = evaluator_of(mixed(), trace("linear"), [], MOTION)
    assert exact.finer() is None
    approximate, _ = evaluator_of(mixed(delay=0.2), pulse(), [], MOTION)
    assert approximate.finer().finer().finer() is None


def test_conditions_share_compiled_code_and_survive_pickling(compilations):
    first, values = evaluator_of(mixed(delay=0.2), pulse(), ["u1.mass"], MOTION)
    expected = first(values).signals["u1.state"]
    other_input = pc.Step(on=1.0, off=2.0, amplitude=3.0, baseline=0.1)
    family, _ = freed(mixed(delay=0.3), other_input, ["u1.mass"])
    compilations.clear()

    second = poles_evaluator(family, values, other_input, UNEVEN, MOTION)
    assert second(values).signals["u1.state"].shape == (2, 1, UNEVEN.size)
    copy = pickle.loads(pickle.dumps(first))
    np.testing.assert_array_equal(copy(values).signals["u1.state"], expected)
    assert copy.shapes == dict.fromkeys(MOTION, ())
    assert not compilations


class Bump(pc.AbstractInput):
    at: jax.Array = pc.parameter(2.0)
    width: jax.Array = pc.parameter(0.2)

    def __call__(self, t):
        return jnp.exp(-(((t - self.at) / self.width) ** 2) / 2)


SMOOTH_FROM_REST = {
    "masses": lambda: (
        pc.Hierarchy(u1=pc.Massive(0.3, friction=0.7), u2=pc.Massless(friction=1.5, sigma=1.2)),
        Bump(),
        ["u1.mass", "u2.sigma", "inputs.at", "inputs.width"],
        ["u1.error", "u1.velocity", "u2.state"],
        UNEVEN,
    ),
    "a growing swing under a lasting input": lambda: (
        Plant(jnp.array([[3.0, 9], [-9, 3]]), jnp.array([0.0, 1])),
        pc.Function(lambda t: jax.scipy.special.ndtr((t - 4) / 0.2)),
        ["b"],
        ["x"],
    ),
    "a delayed loop through an observable": lambda: (
        loop("arm.x.velocity"),
        {"goal": Bump()},
        ["connect.brain.1.delay"],
        ["arm.x.state", "brain.u.error"],
    ),
}


@pytest.mark.parametrize("case", SMOOTH_FROM_REST)
@pytest.mark.slow
def test_the_fourier_series_matches_the_solver(case):
    value_error, tangent_error = errors(*SMOOTH_FROM_REST[case](), by_fourier=True)
    assert value_error < 1e-5
    assert tangent_error < 1e-4


def test_only_an_input_that_rises_smoothly_from_rest_has_a_fourier_series():
    model = pc.Hierarchy(u=pc.Massless())
    poles, values = evaluator_of(model, Bump(), ["inputs.at", "inputs.width"], ["u.state"])
    series = fourier_evaluator(poles, values)
    # A Gaussian through one leak is the exponentially modified Gaussian.
    expected = 0.2 * np.sqrt(2 * np.pi) * stats.exponnorm.pdf(EVEN, 5, loc=2, scale=0.2)
    assert abs(series(values).signals["u.state"][0, 0] - expected).max() < 1e-6

    cut_by_the_start = np.array([0.5, 0.2])
    assert fourier_evaluator(poles, cut_by_the_start) is None
    too_narrow = np.array([2.0, 0.004])
    assert series(too_narrow).effort == np.inf
    between_two_points = Bump() + pc.Step(on=1.0001, off=1.0002)
    assert fourier_evaluator(*evaluator_of(model, between_two_points, [], ["u.state"])) is None
