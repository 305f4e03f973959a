"""Small motions about an equilibrium: their poles and damping ratios."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Complex, Float, PyTree

from pcdyn.analysis.linear import Linear, drive_of, trace_hash_of
from pcdyn.analysis.poles import poles_of
from pcdyn.core.continuous.equilibrium import input_level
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
            infinitely many, and these are those up to at least 19 over the longest lag in size,
            and any faster ones that grow.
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
    jacobians, times, flow, diagnosis = _linearised(
        model, level, state, trace_hash_of(model, level)
    )
    jacobians, point = np.asarray(diagnosis.enforce(jacobians)), state or State(flow)
    poles = poles_of(jacobians, times)
    found = None if np.any(times) else _oscillators(model, flow, jacobians.sum(axis=0))
    if found is None:
        return Modes(poles, point)
    decay, squared = found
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
        return decay, _squared_frequencies(-jacobian[fast][:, ~fast], rounding / 2)
    if sum(sizes) == 2 or (isinstance(model, AbstractNeuron) and len(sizes) == 2):
        (a, b), (c, d) = np.einsum("injn->ijn", jacobian.reshape(2, sum(sizes) // 2, 2, -1))
        squared = a * d - b * c
        return -(a + d), np.where(abs(squared) < rounding * abs(a * d), 0, squared)
    return None


def _squared_frequencies(stiffness: Float[np.ndarray, "n n"], rounding: float) -> PerMode:
    """The eigenvalues of the stiffness per unit mass, highest first.

    A direction in which the energy is flat comes out a little either side of 0, and is set to 0.
    """
    squared, shapes = np.linalg.eig(stiffness)
    doubts = np.full(len(squared), rounding * abs(squared).max())
    if (abs(squared) < doubts).any():
        # Rounding moves a mode only through the entries that it meets, so a light unit's large
        # ones must not hide a slow mode of the others.
        met = (abs(np.linalg.pinv(shapes)) @ abs(stiffness) * abs(shapes).T).sum(axis=1)
        doubts = np.minimum(doubts, rounding * met)
    return np.sort(np.where(abs(squared) < doubts, 0, np.real(squared)))[::-1]
