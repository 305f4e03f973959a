"""Small motions about an equilibrium: their poles and damping ratios."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Bool, Complex, Float, PyTree

from pcdyn.analysis.linear import Level, Linear, Linearisable, checked_input, trace_hash_of
from pcdyn.analysis.poles import poles_of
from pcdyn.core.continuous.equilibrium import input_level
from pcdyn.core.continuous.flat import ravel
from pcdyn.core.errors import InputError
from pcdyn.core.faults import Diagnosis, diagnose, is_traced
from pcdyn.core.model import AbstractDampedModel, AbstractModel, State
from pcdyn.predictive.hierarchy import Hierarchy
from pcdyn.spiking.neurons import AbstractNeuron

if TYPE_CHECKING:
    import pandas as pd

PerMode = Float[np.ndarray, " modes"]

_OSCILLATOR_FIELDS = ("natural_frequencies", "damping_ratios", "mass", "friction")
# Entries of a Jacobian that agree within so many machine epsilons are taken to be equal.
_ROUNDING_UNITS = 16


@dataclass(frozen=True, repr=False)
class Modes:
    """The linearised motions of a model.

    Where they split into oscillators m ẍ + γ ẋ + x = 0, each has a natural frequency, a damping
    ratio, and that mass and friction. Otherwise those four are None, and the poles tell all.

    Attributes:
        poles: The eigenvalues of the Jacobian, slowest to decay first. A real part is a rate of
            growth per unit time, and an imaginary part is in radians per unit time. With delays
            there are infinitely many. These are then the poles whose modulus is up to at least
            19 / (the longest lag), and any faster ones that grow.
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

        shown = ("poles",) if self.mass is None else _OSCILLATOR_FIELDS
        return pd.DataFrame({name: getattr(self, name) for name in shown})

    def __repr__(self) -> str:
        lines = ["Modes"]
        with np.printoptions(precision=4, threshold=8, linewidth=200):
            for name in ("poles", *_OSCILLATOR_FIELDS):
                lines.append(f"  {name}: {getattr(self, name)}")
        return "\n".join(lines)


class _Linearisation(NamedTuple):
    """The arrays of a `Linear`, which compiled code can return, and the diagnosis of its faults."""

    jacobians: Float[Array, "times variables variables"]
    times: Float[Array, " times"]
    flow: PyTree[Array]
    diagnosis: Diagnosis


class _Oscillators(NamedTuple):
    """Independent motions ẍ + damping ẋ + squared_frequencies x = 0, so γ/m and ω² of each."""

    damping: PerMode
    squared_frequencies: PerMode


def modes(
    model: AbstractModel | AbstractNeuron, inputs: Any = 0.0, *, state: State | None = None
) -> Modes:
    """The poles of a model, and its modal damping ratios where they exist.

    They exist for hierarchies whose units all have mass and share γ/m, and for a neuron or a
    model with two variables. ``modes(Izhikevich(1))`` gives a cell's effective mass and friction.

    Args:
        model: A hierarchy, a system, a population of neurons, or your own model.
        inputs: The constant input at whose equilibrium to linearise.
        state: Linearise at this state instead. `inputs` may then vary in time.
    """
    if is_traced(model, inputs, state):
        raise InputError(
            "modes cannot be traced, since what it returns depends on the values. "
            "Under jit or grad, use damping_ratios or frequency_response."
        )
    level = input_level(checked_input(model, inputs), state)
    linear = _linearise(model, level, state, trace_hash_of(model, level))
    jacobians = np.asarray(linear.diagnosis.enforce(linear.jacobians))
    if state is None:
        state = State(linear.flow)
    poles = poles_of(jacobians, np.asarray(linear.times))

    has_delays = np.any(linear.times)
    if has_delays:
        return Modes(poles, state)
    oscillators = _as_oscillators(model, linear.flow, jacobians.sum(axis=0))
    # A negative ω² is a saddle, which has no natural frequency.
    if oscillators is None or (oscillators.squared_frequencies < 0).any():
        return Modes(poles, state)
    return _oscillating_modes(poles, state, oscillators)


@eqx.filter_jit
def _linearise(
    model: Linearisable, level: Level, state: State | None, code_hash: Hashable
) -> _Linearisation:
    """`Linear`, compiled. `code_hash` serves only as a key in the cache of compiled code."""
    linear = Linear(model, level, state)
    return _Linearisation(linear.jacobians, linear.times, linear.flow, diagnose(linear.faults))


def _oscillating_modes(
    poles: Complex[np.ndarray, " variables"], state: State, oscillators: _Oscillators
) -> Modes:
    """The modes, with each oscillator rescaled to the form m ẍ + γ ẋ + x = 0."""
    damping, squared_frequencies = oscillators
    natural_frequencies = np.sqrt(squared_frequencies)
    with np.errstate(divide="ignore"):  # A mode with no restoring force has infinite mass.
        mass = 1 / squared_frequencies

    # Undamped modes are left at 0, since 0 times an infinite mass would be NaN.
    is_damped = damping != 0
    friction = np.zeros_like(mass)
    friction[is_damped] = damping[is_damped] * mass[is_damped]
    damping_ratios = np.zeros_like(mass)
    damping_ratios[is_damped] = damping[is_damped] * np.sqrt(mass[is_damped]) / 2
    return Modes(poles, state, natural_frequencies, damping_ratios, mass, friction)


def _as_oscillators(
    model: Linearisable, flow: PyTree[Array], jacobian: Float[np.ndarray, "n n"]
) -> _Oscillators | None:
    """The motion ẏ = jacobian y as independent oscillators, or None if it does not split so."""
    rounding = _ROUNDING_UNITS * np.finfo(jacobian.dtype).eps
    jacobian = jacobian.astype(float)
    if isinstance(model, AbstractDampedModel):
        is_position = np.asarray(ravel(model.positions())) > 0
        if is_position.any() or isinstance(model, Hierarchy):
            return _normal_modes(is_position, jacobian, rounding)

    is_one_pair = len(jacobian) == 2
    is_pair_per_neuron = isinstance(model, AbstractNeuron) and len(jax.tree.leaves(flow)) == 2
    if is_one_pair or is_pair_per_neuron:
        return _pairs_as_oscillators(jacobian, rounding)
    return None


def _normal_modes(
    is_position: Bool[np.ndarray, " n"], jacobian: Float[np.ndarray, "n n"], rounding: float
) -> _Oscillators | None:
    """The normal modes of positions and their velocities, if all have the same γ/m.

    The damping is then proportional to the mass, so the eigenvectors of the stiffness decouple
    the damped motion too.
    """
    units = is_position.sum()
    if 2 * units != is_position.size:  # Some variables have no mass.
        return None

    by_velocities = jacobian[~is_position][:, ~is_position]
    damping = -np.diag(by_velocities)
    excess = by_velocities + damping.max() * np.eye(units)
    if abs(excess).max() > rounding * damping.max():
        return None

    stiffness = -jacobian[~is_position][:, is_position]
    squared_frequencies = _squared_frequencies(stiffness, rounding / 2)
    return None if squared_frequencies is None else _Oscillators(damping, squared_frequencies)


def _pairs_as_oscillators(jacobian: Float[np.ndarray, "n n"], rounding: float) -> _Oscillators:
    """Uncoupled pairs of variables, such as each neuron's v and u, as one oscillator each.

    The rows of `jacobian` are the first variable of every pair, and then the second of every pair.
    A pair whose own Jacobian is J obeys ẍ − trace(J) ẋ + det(J) x = 0.
    """
    pairs = len(jacobian) // 2
    blocks = jacobian.reshape(2, pairs, 2, pairs)
    (a, b), (c, d) = np.einsum("injn->ijn", blocks)  # Each pair's J is [[a, b], [c, d]].

    trace = a + d
    determinant = a * d - b * c
    is_only_rounding = abs(determinant) < rounding * abs(a * d)
    return _Oscillators(-trace, np.where(is_only_rounding, 0, determinant))


def _squared_frequencies(stiffness: Float[np.ndarray, "n n"], rounding: float) -> PerMode | None:
    """The eigenvalues of the stiffness per unit mass, highest first, or None if any is complex.

    A direction in which the energy is flat comes out a little either side of 0, and is set to 0.

    Args:
        stiffness: Minus the derivative of the accelerations by the positions.
        rounding: The relative error that each of its entries may have.
    """
    eigenvalues, right_vectors = np.linalg.eig(stiffness)
    errors = np.full(len(eigenvalues), rounding * abs(eigenvalues).max())

    # The forces in a loop need not come from an energy. Rounding splits a double eigenvalue by the
    # square root of its own size.
    if (abs(np.imag(eigenvalues)) > np.sqrt(rounding) * abs(eigenvalues).max()).any():
        return None

    if (abs(eigenvalues) < errors).any():
        # That bound is set by the largest entries, so a light unit would hide a slow mode of the
        # others. First-order perturbation theory gives each mode its own bound, from its left and
        # right eigenvectors: rounding × |left| |stiffness| |right|.
        left_vectors = np.linalg.pinv(right_vectors)
        sensitivities = (abs(left_vectors) @ abs(stiffness) * abs(right_vectors).T).sum(axis=1)
        errors = np.minimum(errors, rounding * sensitivities)

    squared_frequencies = np.where(abs(eigenvalues) < errors, 0, np.real(eigenvalues))
    return np.sort(squared_frequencies)[::-1]
