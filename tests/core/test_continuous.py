"""Continuous runs, against closed forms, finite differences and SciPy."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import solve_ivp
from scipy.linalg import expm
from scipy.signal import lfilter

import pcdyn as pc

TS = np.linspace(0, 6, 61)
PATHS = ("u1.state", "u2.state", "u1.velocity", "u2.velocity")
RAISED_UNDER_JIT = (jax.errors.JaxRuntimeError, eqx.EquinoxRuntimeError, ValueError)


def reference(mass=0.08, friction=1.0, size=()):
    return pc.Hierarchy(
        u1=pc.Massive(mass, friction, 1.0, size), u2=pc.Massive(mass, friction, 1.5, size)
    )


def exact(ts=TS, mass=0.08, friction=1.0, on=1.0, off=3.5):
    """Rows of (u1, u2, u̇1, u̇2), from the matrix exponential."""
    k = np.array([[1 + 1 / 1.5**2, -1 / 1.5**2], [-1 / 1.5**2, 1 / 1.5**2]])
    matrix = np.block([[0 * k, np.eye(2)], [-k / mass, -friction / mass * np.eye(2)]])
    rest = np.array([1.0, 1, 0, 0])

    def rise(t):
        return rest - expm(matrix * max(t, 0)) @ rest

    return np.array([rise(t - on) - rise(t - off) for t in np.asarray(ts, float)])


def variables(run):
    """The same rows from a run, for the last unit of each layer."""
    return np.stack([np.reshape(run[path], (run.ts.size, -1))[:, -1] for path in PATHS], axis=1)


def respond(mass=0.08, friction=1.0, on=1.0, off=3.5, ts=TS, size=(), amplitude=1.0, **options):
    return pc.simulate(
        reference(mass, friction, size), pc.Step(on, off, amplitude), ts=ts, **options
    )


def central_difference(function, point, step=1e-5):
    point = np.asarray(point)
    shifts = np.diag(step * np.abs(point))
    return np.array([(function(point + h) - function(point - h)) / (2 * h.sum()) for h in shifts])


class Growth(pc.AbstractModel):
    """ẏ = rate y^power + input."""

    rate: jax.Array = pc.parameter(1.0)
    power: jax.Array = pc.parameter(1.0)
    start: jax.Array = pc.parameter(1.0)

    def initial_flow(self):
        return {"y": self.start}

    def vector_field(self, flow, drive):
        return {"y": self.rate * flow["y"] ** self.power + drive}


@pytest.mark.usefixtures("x64")
class TestAccuracy:
    @pytest.mark.parametrize(
        ("mass", "friction"),
        [(0.08, 1), (0.5, 0.4), (0.08, 0.7185), (0.08, 0), (1e-3, 1), (1e-6, 1)],
    )
    def test_defaults_match_the_matrix_exponential(self, mass, friction):
        run = respond(mass, friction)
        tolerance = 1e-8 if friction else 1e-7
        np.testing.assert_allclose(
            variables(run), exact(TS, mass, friction), rtol=0, atol=tolerance
        )

    @given(st.floats(-6, 1), st.floats(0.2, 5), st.floats(0, 3), st.floats(1e-3, 4))
    def test_any_mass_friction_and_pulse(self, log_mass, friction, on, width):
        found = variables(respond(10**log_mass, friction, on, on + width))
        expected = exact(TS, 10**log_mass, friction, on, on + width)
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-7)

    @pytest.mark.parametrize("amplitude", [1e-12, 1e9])
    def test_the_input_may_be_in_any_unit(self, amplitude):
        found = variables(respond(amplitude=amplitude)) / amplitude
        np.testing.assert_allclose(found, exact(), rtol=0, atol=1e-8)

    def test_a_long_ringing_run_needs_no_settings(self):
        ts = TS * 500
        run = respond(0.5, 1e-3, ts=ts)
        assert run.stats["steps"] > 10 * 4096
        np.testing.assert_allclose(variables(run), exact(ts, 0.5, 1e-3), rtol=0, atol=1e-5)

    def test_a_split_run_equals_the_whole(self):
        pulses = pc.Pulses(np.random.default_rng(0).uniform(0, 6, 10), width=0.2)
        model = reference()
        whole = pc.simulate(model, pulses, duration=6.0, state=model.initial_state())
        first = pc.simulate(model, pulses, duration=2.4, state=model.initial_state())
        second = pc.simulate(model, pulses, duration=3.6, state=first.state)
        assert second.ts[0] == 2.4 and second.state.time == pytest.approx(6)
        assert abs(whole.state["u1.state"]) > 0.05
        for path in PATHS:
            assert abs(second.state[path] - whole.state[path]) < 1e-8


@pytest.mark.usefixtures("x64")
class TestInputs:
    @pytest.mark.parametrize(("on", "off"), [(5, 7.5), (5.001, 5.002), (0, 1), (-1, 20), (3, 3)])
    def test_no_pulse_is_stepped_over(self, on, off):
        ts = TS * 10 / 6
        expected = exact(ts, on=max(on, 0), off=off)
        np.testing.assert_allclose(variables(respond(on=on, off=off, ts=ts)), expected, atol=1e-8)

    def test_a_bare_function_is_not_stepped_over(self):
        run = pc.simulate(reference(), lambda t: (t > 5) & (t <= 5.02), ts=TS)
        np.testing.assert_allclose(variables(run), exact(on=5, off=5.02), atol=1e-6)

    def test_a_trace_with_many_edges(self):
        values, dt = np.random.default_rng(0).normal(size=100_000), 0.01
        trace = pc.Sampled(dt * np.arange(values.size), values)
        run = pc.simulate(pc.Hierarchy(u=pc.Massless()), trace, until=1000.0, every=10.0)
        decay = np.exp(-dt)
        expected = lfilter([1 - decay], [1, -decay], values)[999::1000]
        np.testing.assert_allclose(run["u.state"][1:], expected, atol=1e-9)
        np.testing.assert_allclose(run.ts, 10 * np.arange(101))


@pytest.mark.usefixtures("x64")
class TestNegativeTimes:
    @pytest.mark.parametrize(("on", "ts"), [(0, TS - 1), (-9, TS - 1), (-7, TS - 8)])
    def test_the_run_starts_at_the_first_sample(self, on, ts):
        expected = exact(ts, on=max(on, ts[0]))
        np.testing.assert_allclose(variables(respond(on=on, ts=ts)), expected, atol=1e-8)

    def test_each_member_of_a_batch_has_its_own_start(self):
        grids = np.stack([TS - 1, TS + 1])
        runs = jax.vmap(lambda ts: respond(on=-9, ts=ts, solver=diffrax.Tsit5()))(grids)
        expected = [exact(TS - 1, on=-1)[:, 0], exact(TS + 1, on=0)[:, 0]]
        np.testing.assert_allclose(runs["u1.state"], expected, atol=1e-8)

    def test_noise_is_drawn_before_time_zero(self):
        run = pc.simulate(pc.Hierarchy(u=pc.Massless()), pc.Noise(), ts=np.arange(-30.0, 3))
        decay = np.exp(-1)
        expected = lfilter([0, 1 - decay], [1, -decay], run["input"])
        assert np.std(run["input"]) > 0.5
        np.testing.assert_allclose(run["u.state"], expected, atol=1e-8)

    def test_a_state_keeps_its_own_time(self):
        with pytest.raises(pc.InputError, match="clock="):
            respond(ts=TS - 1, state=reference().initial_state())


class TestFloat32:
    @pytest.mark.parametrize("mass", [0.08, 1e-6, 1e-12])
    @pytest.mark.parametrize("amplitude", [1, 1e6])
    def test_default_accuracy(self, mass, amplitude):
        ts = TS + 0.05
        run = respond(mass, ts=ts, amplitude=amplitude)
        assert run["u1.state"].dtype == jnp.float32
        found = variables(run) / amplitude
        np.testing.assert_allclose(found, exact(ts, max(mass, 1e-8)), rtol=0, atol=3e-5)

    def test_a_transient_briefer_than_the_clock_can_resolve(self):
        ts = 100.05 + TS
        run = respond(1e-6, on=101, off=103.5, ts=ts)
        np.testing.assert_allclose(variables(run), exact(run.ts, 1e-6, 1, 101, 103.5), atol=1e-4)

    def test_a_pulse_at_the_very_end_of_a_long_run(self):
        run = respond(on=9999.9375, off=9999.96875, ts=np.linspace(0, 1e4, 61))
        np.testing.assert_allclose(
            variables(run)[-1], exact([2 / 32], on=0, off=1 / 32)[0], atol=1e-4
        )

    def test_a_clock_too_coarse_for_the_model_is_refused(self):
        with pytest.raises(pc.SimulationError, match=r"float32 clock.*float64"):
            respond(0.5, 0.01, on=1e7, off=2e7, ts=1e7 + 4 * np.arange(61))


@pytest.mark.usefixtures("x64")
class TestStiffness:
    @pytest.mark.slow
    def test_no_value_recompiles(self, compilations):
        def run(mass, until, rtol, on):
            model = pc.replace(reference(), {"*.mass": mass})
            return pc.simulate(
                model, pc.Step(on, 3.5), until=until, rtol=rtol, max_steps=until * 1e4
            )

        assert not run(0.08, 6.0, 1e-6, 1.0).stats["stiff"]
        assert run(1e-7, 6.0, 1e-6, 1.0).stats["stiff"]
        compilations.clear()
        assert not run(2.0, 7, np.float32(1e-8), 2).stats["stiff"]
        stiff = run(1e-6, 7, np.float32(1e-8), 2)
        assert not compilations
        assert stiff.stats["stiff"] and stiff.stats["steps"] < 1000

    def test_a_jit_may_close_over_a_stiff_model(self):
        model, step = reference(1e-6), pc.Step(1.0, 3.5)
        run = jax.jit(lambda: pc.simulate(model, step, ts=TS))()
        np.testing.assert_allclose(variables(run), exact(TS, 1e-6), rtol=0, atol=1e-8)

    def test_a_small_mass_tends_to_the_massless_twin(self):
        twin = pc.simulate(reference().massless(), pc.Step(1, 3.5), ts=TS)["u1.state"]
        gaps = [abs(respond(mass)["u1.state"] - twin).max() for mass in (1e-3, 1e-5, 1e-7)]
        np.testing.assert_allclose(np.divide(gaps[:-1], gaps[1:]), 100, rtol=0.05)

    @pytest.mark.parametrize("mass", [0.08, 1e-6])
    def test_wide_layers(self, mass):
        run = respond(mass, size=50)
        assert run.stats["stiff"] == (mass < 0.01) and run.stats["steps"] < 2000
        np.testing.assert_allclose(variables(run), exact(TS, mass), rtol=0, atol=1e-7)

    @pytest.mark.slow
    @pytest.mark.parametrize("size", [(), 50])
    def test_a_run_does_not_depend_on_its_batch(self, size):
        masses = jnp.array([0.08, 1e-6, 2.0])
        batch = jax.vmap(lambda mass: respond(mass, size=size))(masses)
        for index, mass in enumerate(masses):
            alone = respond(mass, size=size)
            assert batch.stats["steps"][index] == pytest.approx(alone.stats["steps"], abs=2)
            np.testing.assert_allclose(batch["u1.state"][index], alone["u1.state"], atol=1e-11)


@pytest.mark.usefixtures("x64")
class TestGradients:
    """The points are (mass, friction, onset, offset)."""

    @staticmethod
    def expected(point):
        return central_difference(lambda p: np.sum(exact(TS, *p)[:, 0] ** 2), point, 1e-4)

    @pytest.mark.parametrize("size", [(), pytest.param(50, marks=pytest.mark.slow)])
    @pytest.mark.parametrize("mode", ["reverse", "forward"])
    @pytest.mark.slow
    def test_against_finite_differences(self, size, mode):
        def loss(point):
            state = respond(*point, size=size, mode=mode, record="u1.state")["u1.state"]
            return jnp.sum(state**2) / state[0].size

        gradient = jax.jit({"reverse": jax.grad, "forward": jax.jacfwd}[mode](loss))
        for point in ([0.08, 1, 1.03, 3.52], [0.5, 0.4, 1.03, 3.52]):
            np.testing.assert_allclose(gradient(jnp.array(point)), self.expected(point), rtol=1e-6)
        # Differences cannot resolve so small a mass, but the gradient is continuous in it.
        stiff = gradient(jnp.array([1e-6, 1, 1.03, 3.52]))
        np.testing.assert_allclose(stiff, self.expected([1e-4, 1, 1.03, 3.52]), rtol=2e-3)

    @pytest.mark.slow
    def test_the_gradient_of_a_batch_whose_members_take_different_steps(self):
        def loss(mass):
            return jnp.sum(respond(mass, on=1.03, off=3.52, record="u1.state")["u1.state"] ** 2)

        found = jax.grad(lambda masses: jax.vmap(loss)(masses).sum())(jnp.array([0.08, 2, 1e-6]))
        expected = [self.expected([mass, 1, 1.03, 3.52])[0] for mass in (0.08, 2, 1e-4)]
        np.testing.assert_allclose(found, expected, rtol=2e-3)

    @pytest.mark.slow
    def test_a_tiny_mass_at_a_loose_tolerance(self):
        def loss(mass):
            return jnp.sum(
                respond(mass, on=1.03, off=3.52, rtol=1e-4, mode="forward")[PATHS[0]] ** 2
            )

        expected = self.expected([1e-4, 1, 1.03, 3.52])[0]
        assert jax.jacfwd(loss)(1e-6) == pytest.approx(expected, rel=2e-3)

    @pytest.mark.slow
    @pytest.mark.parametrize("transform", [jax.grad, jax.jacfwd])
    def test_damping_ratio(self, transform):
        mode = "forward" if transform is jax.jacfwd else "reverse"

        def loss(zeta):
            model = reference().with_damping(zeta)
            return pc.simulate(model, pc.Step(1, 3.5), ts=TS, mode=mode)["u1.state"][20]

        for zeta in (0.4, 1.0):
            expected = central_difference(lambda z: loss(z[0]), [zeta])[0]
            assert transform(loss)(zeta) == pytest.approx(expected, rel=1e-5)

    @pytest.mark.slow
    def test_an_input_of_zero_has_a_gradient(self):
        """The trajectory is flat, so its error cannot tell the solver how to step."""

        def final(drive):
            return pc.simulate(reference(0.5, 0.04), drive, ts=TS, record="u1.state")["u1.state"][
                -1
            ]

        found = jax.grad(lambda amplitude: final(pc.Step(1, 3.5, amplitude)))(0.0)
        assert float(found) == pytest.approx(exact([6], 0.5, 0.04)[0, 0], rel=1e-4)
        found = jax.grad(lambda values: final(pc.Sampled(np.arange(6), values)))(jnp.zeros(6))
        expected = [exact([6], 0.5, 0.04, on, on + 1)[0, 0] for on in range(6)]
        np.testing.assert_allclose(found, expected, atol=1e-4)

    @pytest.mark.slow
    def test_a_function_may_close_over_what_is_differentiated(self):
        def final(omega):
            run = pc.simulate(Growth(rate=0.0), lambda t: jnp.cos(omega * t), until=1.0)
            return run.state["y"]

        # y(1) = 1 + sin(ω) / ω
        assert jax.grad(final)(2.0) == pytest.approx(np.cos(2) / 2 - np.sin(2) / 4, abs=1e-8)

    @pytest.mark.slow
    def test_second_derivatives_and_the_end_time(self):
        def final(point, **options):
            return pc.simulate(Growth(rate=point[0]), ts=[point[1]], **options).state["y"]

        hessian = jax.jacfwd(jax.jacfwd(lambda rate: final((rate, 2.0), mode="forward")))(-0.5)
        assert hessian == pytest.approx(4 / np.e, rel=1e-7)
        assert jax.grad(lambda end: final((-0.5, end)))(2.0) == pytest.approx(-0.5 / np.e, rel=1e-7)


@pytest.mark.usefixtures("x64")
class TestFixedSteps:
    @pytest.mark.parametrize(
        ("solver", "order", "dt"),
        [
            (diffrax.Euler(), 1, 0.005),
            (diffrax.Heun(), 2, 0.005),
            (diffrax.Kvaerno3(), 3, 0.0125),
            (None, 5, 0.025),
            (diffrax.Dopri8(), 8, 0.5),
        ],
        ids=["Euler", "Heun", "Kvaerno3", "Tsit5", "Dopri8"],
    )
    def test_order_of_convergence(self, solver, order, dt):
        """With a constant input, with edges on the grid, and with edges between its points."""
        ts, options = np.arange(7.0), {"solver": solver, "rtol": 1e-13 if order == 3 else None}
        for on, off in ((-1, 9), (1, 3.5), (1.0017, 3.5021)):
            expected = exact(ts, 0.5, 0.4, max(on, 0), off)
            errors = [
                abs(variables(respond(0.5, 0.4, on, off, ts, dt=h, **options)) - expected).max()
                for h in (2 * dt, dt)
            ]
            # Tsit5 and Dopri8 are tuned to have a tiny leading error, so the next one shows too.
            assert (
                order - 0.15 < np.log2(errors[0] / errors[1]) < order + (0.15 if order < 5 else 1.2)
            )

    @pytest.mark.parametrize(
        ("mass", "friction", "dt"), [(0.08, 1, 0.2), (1e-6, 1, 0.01), (0.5, 0.0, 0.1)]
    )
    def test_an_unstable_step_raises_before_it_overflows(self, mass, friction, dt):
        with pytest.raises(pc.SimulationError, match=r"unstable.*smaller dt"):
            respond(mass, friction, ts=np.arange(7.0), dt=dt, solver=diffrax.Euler())

    def test_a_step_just_inside_the_stable_range_runs(self):
        # The fastest pole is at −12.2, so Euler's limit is 0.164.
        respond(ts=np.arange(7.0), dt=0.16, solver=diffrax.Euler())

    def test_one_unstable_unit_in_a_wide_layer(self):
        def run(smallest):
            masses = np.append(np.linspace(0.1, 1, 199), smallest)
            return respond(masses, size=200, dt=0.05, solver=diffrax.Euler())

        run(0.03)
        with pytest.raises(pc.SimulationError, match="unstable"):
            run(0.02)

    def test_the_gradient_is_that_of_the_steps_taken(self):
        def final(rate):
            options = {"dt": 0.125, "solver": diffrax.Heun(), "mode": "forward"}
            return pc.simulate(Growth(rate), ts=[1.0], **options)["y"][0]

        # y = (1 + z + z²/2)⁸, with z = rate dt
        assert float(jax.jacfwd(final)(-2.0)) == pytest.approx(0.75 * (0.75 + 1 / 32) ** 7)

    def test_true_growth_is_not_an_unstable_step(self):
        run = pc.simulate(Growth(rate=2.0), until=5.0, dt=0.01)
        assert run.state["y"] == pytest.approx(np.exp(10), rel=1e-8)


@pytest.mark.usefixtures("x64")
class TestOwnModels:
    class VanDerPol(pc.AbstractModel):
        mu: jax.Array = pc.parameter(above=0)

        def initial_flow(self):
            return {"x": 2.0, "v": 0.0}

        def vector_field(self, flow, drive):
            x, v = flow["x"], flow["v"]
            return {"x": v, "v": self.mu * (1 - x**2) * v - x}

    @pytest.mark.parametrize("mu", [1, 1000])
    def test_van_der_pol_against_scipy(self, mu):
        ts = np.linspace(0, 2 * mu, 11)
        run = pc.simulate(self.VanDerPol(mu), ts=ts)
        field = lambda t, y: [y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]]  # noqa: E731
        expected = solve_ivp(field, ts[[0, -1]], [2, 0], "LSODA", ts, rtol=1e-11, atol=1e-11)
        assert run.stats["stiff"] == (mu == 1000)
        np.testing.assert_allclose(run["x"], expected.y[0], atol=1e-5)


@pytest.mark.usefixtures("x64")
class TestFailures:
    def test_divergence(self):
        with pytest.raises(pc.SimulationError, match=r"infinity \(at t = 1,"):
            pc.simulate(Growth(power=2.0), until=2.0)

    def test_not_a_number(self):
        with pytest.raises(pc.SimulationError, match=r"NaN or infinity \(at t = 0,"):
            pc.simulate(Growth(power=0.5, start=-1.0), until=2.0)

    def test_a_vector_field_that_does_not_match_its_variables(self):
        class Misnamed(Growth):
            def vector_field(self, flow, drive):
                return {"x": -flow["y"]}

        with pytest.raises(pc.InputError, match="one derivative for each"):
            pc.simulate(Misnamed(), until=1.0)

    def test_too_many_steps(self):
        with pytest.raises(pc.SimulationError, match=r"ran out of steps.*max_steps"):
            pc.simulate(reference(), pc.Step(1, 3.5), until=6.0, rtol=1e-9, max_steps=10)

    def test_under_jit(self):
        run = jax.jit(lambda mass, dt: respond(mass, ts=np.arange(7.0), dt=dt)["u1.state"])
        run(0.08, 0.01).block_until_ready()
        for mass, dt, message in (
            (0.08, 0.5, "unstable"),
            (-1.0, 0.01, "u1.mass must be finite and above 0"),
            (np.nan, 0.01, "u1.mass must be finite"),
            (0.08, -0.01, "dt"),
        ):
            with pytest.raises(RAISED_UNDER_JIT, match=message):
                run(mass, dt).block_until_ready()

    @pytest.mark.parametrize(
        "ts", [TS[::-1], np.where(TS == 0, -np.inf, TS), np.where(TS == 3, np.nan, TS)]
    )
    def test_bad_sample_times(self, ts):
        with pytest.raises(pc.InputError, match="ts must increase"):
            respond(ts=ts)

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"until": np.inf}, "until must be finite"),
            ({"until": [1, 2]}, "one number"),
            ({"until": "6"}, "real number"),
            ({"duration": -1}, "at least 0"),
            ({"ts": []}, "list of times"),
            ({"until": 1, "every": 0}, "every must be above 0"),
            ({"until": 1, "mode": "forwards"}, "Did you mean 'forward'"),
            ({"until": 1, "solver": "Heun"}, "diffrax solver"),
            ({"until": 1, "solver": diffrax.Euler()}, "dt="),
            ({"until": 1, "record": "u1.stat"}, "Did you mean 'u1.state'"),
            ({"until": 1e6, "every": 1e-6}, "GiB.*Record less"),
            ({"until": 1, "inputs": [1.0, 2.0]}, r"input has shape \(2,\)"),
            ({"until": 1, "inputs": lambda t: 1 if t > 0 else 0}, "jnp.where"),
            ({"until": 1, "state": reference().massless().initial_state()}, "same model"),
        ],
    )
    def test_bad_arguments(self, options, message):
        with pytest.raises(pc.InputError, match=message):
            pc.simulate(reference(), **options)


def test_a_pure_integrator_runs():
    class Integrator(pc.AbstractModel):
        def initial_flow(self):
            return {"x": 0.0}

        def vector_field(self, flow, drive):
            return {"x": drive}

    run = pc.simulate(Integrator(), pc.Step(0.25, amplitude=2.0), until=1.0)
    assert run.state["x"] == pytest.approx(1.5)
