"""Small motions about an equilibrium: their poles and damping ratios."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Complex, Float, PyTree
from scipy.interpolate import BarycentricInterpolator

from pcdyn.analysis.linear import Linear, drive_of, stamp_of
from pcdyn.core.continuous.equilibrium import check_linearisable, input_level
from pcdyn.core.errors import InputError
from pcdyn.core.faults import diagnose, is_traced
from pcdyn.core.model import AbstractModel, State
from pcdyn.core.paths import leaves_by_path
from pcdyn.predictive.hierarchy import Hierarchy
from pcdyn.spiking.neurons import AbstractNeuron

if TYPE_CHECKING:
    import pandas as pd

PerMode = Float[np.ndarray, " modes"]


@dataclass(frozen=True, repr=False)
class Modes:
    """The linearised motions of a model.

    Where they split into oscillators m ẍ + γ ẋ + x = 0, each has a natural frequency, a damping
    ratio, and that mass and friction. Otherwise those four are None, and the poles tell all.

    Attributes:
        poles: The eigenvalues of the Jacobian, slowest to decay first. With delays there are
            infinitely many, and these are those up to at least 19 over the longest lag in size.
        state: Where the model was linearised.
        natural_frequencies: ω, in radians per unit time. A hierarchy's come highest first, and
            a population's by neuron.
        damping_ratios: ζ.
        mass: 1 / ω².
        friction: 2ζ / ω.
    """

    poles: Complex[np.ndarray, " variables"]
    state: State
    natural_frequencies: PerMode | None = None
    damping_ratios: PerMode | None = None
    mass: PerMode | None = None
    friction: PerMode | None = None

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each oscillator or, where the motions do not split into those, each pole."""
        import pandas as pd

        names = ("natural_frequencies", "damping_ratios", "mass", "friction")
        shown = ("poles",) if self.mass is None else names
        return pd.DataFrame({name: getattr(self, name) for name in shown})

    def __repr__(self) -> str:
        names = ("poles", "natural_frequencies", "damping_ratios", "mass", "friction")
        with np.printoptions(precision=4, threshold=8, linewidth=200):
            return "\n".join(["Modes", *(f"  {name}: {getattr(self, name)}" for name in names)])


def modes(
    model: AbstractModel | AbstractNeuron, inputs: Any = 0.0, *, state: State | None = None
) -> Modes:
    """The poles of a model, and its modal damping ratios where they exist.

    They exist for a hierarchy whose units all have mass and share γ/m, and for a neuron or a
    model with two variables. ``modes(Izhikevich(1))`` gives a cell's effective mass and friction.

    Args:
        model: A hierarchy, a population of neurons, or your own model.
        inputs: The constant input at whose equilibrium to linearise.
        state: Linearise at this state instead. `inputs` may then vary in time.
    """
    if is_traced(model, inputs, state):
        raise InputError(
            "modes cannot be traced, since what it returns depends on the values. "
            "Under jit or grad, use damping_ratios or frequency_response."
        )
    level = input_level(drive_of(model, inputs), state)
    jacobians, times, flow, diagnosis = _linearised(model, level, state, stamp_of(model, level))
    jacobians, point = np.asarray(diagnosis.enforce(jacobians)), state or State(flow)
    if np.any(times):
        return Modes(_delayed_poles(jacobians.astype(float), np.asarray(times, float)), point)
    jacobian = jacobians.sum(axis=0)
    poles = np.sort_complex(np.linalg.eigvals(jacobian.astype(float)))[::-1]
    if (found := _oscillators(model, flow, jacobian)) is None:
        return Modes(poles, point)
    decay, squared = found
    # A direction in which the energy is flat comes out a little either side of 0.
    squared[abs(squared) < 8 * np.finfo(jacobian.dtype).eps * squared.max()] = 0
    if (squared < 0).any():
        return Modes(poles, point)
    with np.errstate(divide="ignore"):
        mass, omega = 1 / squared, np.sqrt(squared)
    friction, zeta = np.zeros_like(mass), np.zeros_like(mass)
    damped = decay != 0
    friction[damped] = decay[damped] * mass[damped]
    zeta[damped] = decay[damped] * np.sqrt(mass[damped]) / 2
    return Modes(poles, point, omega, zeta, mass, friction)


@eqx.filter_jit
def _linearised(model: Any, level: Any, state: State | None, code: Hashable) -> Any:
    linear = Linear(model, level, state)
    return linear.jacobians, linear.times, linear.flow, diagnose(linear.faults)


def _delayed_poles(
    jacobians: Float[np.ndarray, "times n n"], times: Float[np.ndarray, " times"]
) -> Complex[np.ndarray, " poles"]:
    """The poles of a delay equation, with its past as a polynomial through Chebyshev's points.

    This is the method of Breda, Maset and Vermiglio (2005). There are infinitely many poles, and
    those that the polynomial cannot resolve are left out.
    """
    size, longest = jacobians.shape[1], times.max()
    recalled = np.flatnonzero(jacobians[times > 0].any(axis=(0, 1)))
    # No pole that grows is faster than the feedback, once the quick local motions have followed.
    present = jacobians[times == 0].sum(axis=0)
    loop = np.linalg.solve(np.eye(size) / longest - present, abs(jacobians[times > 0]).sum(axis=0))
    degree = int(np.clip(32 + 2 * abs(np.linalg.eigvals(loop)).max(), 0, 256))
    check_linearisable(size + degree * recalled.size, "Analyse a smaller model.")
    nodes = longest * (np.cos(np.linspace(0, np.pi, degree + 1)) - 1) / 2
    basis = BarycentricInterpolator(nodes, np.eye(degree + 1), wi=_chebyshev_weights(degree))
    weights, slopes, chosen = basis(-times), basis.derivative(nodes)[1:], np.eye(size)[recalled]
    earlier = np.einsum("kn,kij->inj", weights[:, 1:], jacobians[..., recalled]).reshape(size, -1)
    generator = np.block(
        [
            [np.tensordot(weights[:, 0], jacobians, 1), earlier],
            [np.kron(slopes[:, :1], chosen), np.kron(slopes[:, 1:], np.eye(recalled.size))],
        ]
    )
    poles = np.linalg.eigvals(generator)
    return np.sort_complex(poles[abs(poles) * longest < 0.6 * degree])[::-1]


def _chebyshev_weights(degree: int) -> Float[np.ndarray, " degree+1"]:
    return (-1.0) ** np.arange(degree + 1) * np.r_[0.5, np.ones(degree - 1), 0.5]


def _oscillators(
    model: Any, flow: PyTree[Array], jacobian: np.ndarray
) -> tuple[PerMode, PerMode] | None:
    """γ/m and ω² of each mode, if the motion splits into oscillators."""
    sizes = [leaf.size for leaf in jax.tree.leaves(flow)]
    rounding, jacobian = 16 * np.finfo(jacobian.dtype).eps, jacobian.astype(float)
    if isinstance(model, Hierarchy):
        fast = np.repeat([path.endswith(".velocity") for path in leaves_by_path(flow)], sizes)
        decay = -np.diag(jacobian)[fast]
        if (
            2 * decay.size != fast.size
            or len(flow) > len(model.parts)
            or np.ptp(decay) > rounding * decay.max()
        ):
            return None
        return decay, np.sort(np.linalg.eigvals(-jacobian[fast][:, ~fast]).real)[::-1]
    if sum(sizes) == 2 or (isinstance(model, AbstractNeuron) and len(sizes) == 2):
        (a, b), (c, d) = np.einsum("injn->ijn", jacobian.reshape(2, sum(sizes) // 2, 2, -1))
        return -(a + d), a * d - b * c
    return None
