"""Every solver, controller and adjoint of diffrax is right, or refused by name."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import expm

import pcdyn as pc

pytestmark = pytest.mark.usefixtures("x64")

TS = np.linspace(0, 6, 13)
ON, OFF = 1.03, 3.52
WRONG = {"LeapfrogMidpoint", "ReversibleHeun"}


def exact(mass=0.5, on=ON):
    """The state of a massive layer under a massless one."""
    matrix, rest = np.array([[0, 1, 0], [-2 / mass, -0.4 / mass, 1 / mass], [1, 0, -1]]), [1, 0, 1]
    rise = lambda t: (rest - expm(matrix * max(t, 0)) @ rest)[0]  # noqa: E731
    return np.array([rise(t - on) - rise(t - OFF) for t in TS])


def respond(mass=0.5, on=ON, **options):
    model = pc.Hierarchy(u=pc.Massive(mass, 0.4), top=pc.Massless())
    return pc.simulate(model, pc.Step(on, OFF), ts=TS, record="u.state", **options)["u.state"]


@pytest.mark.slow
def test_a_solver_is_right_or_refused_by_name(diffrax_solver):
    name = type(diffrax_solver).__name__
    adapts = isinstance(diffrax_solver, diffrax.AbstractAdaptiveSolver)
    options = {"rtol": 1e-8} if adapts else {"dt": 1e-4}
    try:
        found = respond(solver=diffrax_solver, **options)
    except pc.InputError as error:
        assert name in str(error)
        assert name in WRONG or "noise" in str(error)
    else:
        assert name not in WRONG
        np.testing.assert_allclose(
            found, exact(), atol=1e-3 if diffrax_solver.order(None) < 2 else 1e-5
        )


@pytest.mark.parametrize(
    ("solver", "order"), [(diffrax.SemiImplicitEuler(), 1), (diffrax.KenCarp3(), 3)]
)
def test_split_solvers_have_their_order_and_their_limit(solver, order):
    coarse, fine = (abs(respond(solver=solver, dt=dt) - exact()).max() for dt in (0.02, 0.01))
    assert np.log2(coarse / fine) == pytest.approx(order, abs=0.2)
    with pytest.raises(pc.SimulationError, match="unstable"):
        respond(solver=solver, dt=3.0)


def test_an_imex_solver_steps_over_a_tiny_mass():
    np.testing.assert_allclose(
        respond(1e-6, solver=diffrax.KenCarp3(), dt=0.01), exact(1e-6), atol=1e-4
    )


def test_semi_implicit_euler_keeps_the_energy_of_an_undamped_layer():
    model, solver = pc.Hierarchy(u=pc.Massive(1.0, 0.0)), diffrax.SemiImplicitEuler()
    energy = pc.simulate(model, 1.0, until=1000.0, dt=0.1, solver=solver)["total_energy"]
    np.testing.assert_allclose(energy, 0.5, rtol=0.06)


@pytest.mark.parametrize(
    ("controller", "options"),
    [
        (diffrax.PIDController(1e-8, 1e-8, pcoeff=0.3, icoeff=0.3), {}),
        (diffrax.PIDController(1e-8, 1e-8, jump_ts=jnp.array([0.7]), step_ts=TS), {"dt": 0.1}),
        (diffrax.ConstantStepSize(), {"dt": 0.05}),
        (diffrax.StepTo(6 * np.linspace(0, 1, 200) ** 1.3), {}),
    ],
)
def test_a_controller_still_lands_on_the_edges(controller, options):
    found = respond(stepsize_controller=controller, **options)
    np.testing.assert_allclose(found, exact(), atol=2e-7)


def test_a_controllers_own_limit_is_obeyed():
    controller = diffrax.PIDController(1e-3, 1e-3, dtmax=0.01)
    model = pc.Hierarchy(u=pc.Massless())
    assert pc.simulate(model, 1.0, until=6.0, stepsize_controller=controller).stats["steps"] >= 600


@pytest.mark.parametrize(
    ("adjoint", "derivative"),
    [
        (diffrax.RecursiveCheckpointAdjoint(), jax.grad),
        (diffrax.ForwardMode(), jax.jacfwd),
        pytest.param(diffrax.DirectAdjoint(), jax.grad, marks=pytest.mark.slow),
    ],
)
def test_an_adjoint_sees_mass_and_onset(adjoint, derivative):
    point, shifts = np.array([0.5, ON]), 1e-5 * np.eye(2)
    expected = [(exact(*point + h) - exact(*point - h)).sum() / 2e-5 for h in shifts]
    options = {"adjoint": adjoint, "solver": diffrax.Tsit5()}
    found = derivative(lambda x: respond(*x, **options).sum())(point)
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"adjoint": diffrax.BacksolveAdjoint()}, "BacksolveAdjoint"),
        ({"adjoint": diffrax.ImplicitAdjoint()}, "ImplicitAdjoint"),
        ({"adjoint": diffrax.RecursiveCheckpointAdjoint(), "mode": "forward"}, "one of the two"),
        ({"stepsize_controller": diffrax.PIDController(1, 1), "rtol": 1}, "Leave out rtol"),
        ({"stepsize_controller": diffrax.ConstantStepSize()}, "Give dt"),
        ({"stepsize_controller": "PID"}, "must be adaptive"),
        ({"dt": 0.1, "rtol": 1e-3}, "no tolerance"),
    ],
)
def test_arguments_that_conflict_are_named(options, message):
    with pytest.raises(pc.InputError, match=message):
        respond(**options)


@pytest.mark.parametrize(
    ("drive", "point", "slopes"),
    [
        (pc.Step, [1.0, 1.0], [-1 / np.e, -3 / np.e]),
        (pc.Step, [0.0, 0.0], [-1 / np.e**2, -3 / np.e**2]),
        (lambda x: pc.Step(x[0], x[1]), [1.0, 1.0], [-4 / np.e, 4 / np.e]),
        # The first unit's pulse ends just as the second's begins.
        (
            lambda x: pc.Pulses(pc.Events([0.5, 1.0], [0, 1]), x[0]),
            [0.5],
            [1 / np.e + 3 / np.e**0.5],
        ),
    ],
)
def test_tied_edges_have_a_derivative_each(drive, point, slopes):
    def final(point):
        options = {"until": 2.0, "mode": "forward", "solver": diffrax.Tsit5()}
        run = pc.simulate(pc.Hierarchy(u=pc.Massless(size=2)), drive(point), **options)
        return run.state["u.state"] @ jnp.array([1.0, 3.0])

    np.testing.assert_allclose(jax.jacfwd(final)(jnp.array(point)), slopes, rtol=1e-4)
