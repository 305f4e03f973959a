"""Small motions about an equilibrium: poles, damping ratios and the frequency response."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Complex, Float, PyTree

from pcdyn.core.compiling import stamp
from pcdyn.core.continuous.equilibrium import check_linearisable, equilibrium, input_level
from pcdyn.core.continuous.flat import flatten, starting_flow
from pcdyn.core.errors import InputError
from pcdyn.core.faults import Diagnosis, Fault, diagnose, is_traced
from pcdyn.core.model import AbstractModel, State
from pcdyn.core.parameters import as_floats, parameters
from pcdyn.core.paths import leaves_by_path, listed, select
from pcdyn.predictive.hierarchy import Hierarchy
from pcdyn.predictive.layers import fits
from pcdyn.spiking.neurons import AbstractNeuron

PerMode = Float[np.ndarray, " modes"]


@dataclass(frozen=True, repr=False)
class Modes:
    """The linearised motions of a model.

    Where they split into oscillators m ẍ + γ ẋ + x = 0, each has a natural frequency, a damping
    ratio, and that mass and friction. Otherwise those four are None, and the poles tell all.

    Attributes:
        poles: The eigenvalues of the Jacobian, slowest to decay first.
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
    level = input_level(inputs, state)
    jacobian, flow, diagnosis = _jacobian(model, level, state, _stamp(model, level))
    jacobian = np.asarray(diagnosis.enforce(jacobian))
    poles = np.sort_complex(np.linalg.eigvals(jacobian.astype(float)))[::-1]
    point = state or State(flow)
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


def frequency_response(
    model: AbstractModel | AbstractNeuron,
    frequencies: ArrayLike | list[float],
    inputs: Any = 0.0,
    *,
    state: State | None = None,
    direction: ArrayLike | list[float] = 1.0,
    record: str | Iterable[str] = "*",
) -> dict[str, Complex[Array, "frequencies *units"]]:
    """The complex gain from a small sinusoid in the input to each observable. It is differentiable.

    Args:
        model: A hierarchy, a population of neurons, or your own model.
        frequencies: In cycles per unit time, so in kHz for a neuron.
        inputs: The constant input at whose equilibrium to linearise.
        state: Linearise at this state instead. `inputs` may then vary in time.
        direction: The sinusoid's amplitude in each channel of the input.
        record: The observables wanted, such as "*.state".

    Returns:
        By path, an array whose modulus is the gain and whose angle is the phase lead.
    """
    frequencies = jnp.atleast_1d(as_floats(frequencies))
    if frequencies.ndim != 1:
        raise InputError(f"frequencies must be a list, but has shape {frequencies.shape}.")
    patterns = tuple(listed(record))
    level = input_level(inputs, state)
    response, diagnosis = _response(
        model, frequencies, level, state, as_floats(direction), patterns, _stamp(model, level)
    )
    return diagnosis.enforce(response)


def _stamp(model: Any, level: Array) -> Hashable:
    if not isinstance(model, AbstractModel | AbstractNeuron):
        raise InputError(
            f"Cannot linearise a {type(model).__name__}. Give a Hierarchy, or one population."
        )
    if isinstance(model, AbstractNeuron):
        return stamp(type(model).probe, model)
    return stamp(type(model).probe, model, level)


def _linearise(model: Any, level: Array, state: State | None) -> tuple[Any, Array, list[Fault]]:
    flow, faults = starting_flow(model, state), []
    if isinstance(model, AbstractNeuron):
        shape = jnp.broadcast_shapes(level.shape, *(x.shape for x in parameters(model).values()))
        flow = jax.tree.map(lambda x: jnp.broadcast_to(x, shape), flow)
    check_linearisable(ravel_pytree(flow)[0].size, "Analyse a smaller model.")
    if state is None:
        flow, unsettled = equilibrium(model, flow, level)
        faults.append(unsettled)
    y, _, slope = flatten(model, flow)
    jacobian = jax.jacfwd(slope)(y, level)
    kink = Fault(
        ~jnp.isfinite(jacobian),
        "The model has no finite derivative at this point",
        "Linearise at another input or state.",
    )
    return flow, jacobian, [*faults, kink]


@eqx.filter_jit
def _jacobian(
    model: Any, level: Array, state: State | None, code: Hashable
) -> tuple[Array, Any, Diagnosis]:
    flow, jacobian, faults = _linearise(model, level, state)
    return jacobian, flow, diagnose(faults)


def _oscillators(
    model: Any, flow: PyTree[Array], jacobian: np.ndarray
) -> tuple[PerMode, PerMode] | None:
    """γ/m and ω² of each mode, if the motion splits into oscillators."""
    sizes = [leaf.size for leaf in jax.tree.leaves(flow)]
    rounding, jacobian = 16 * np.finfo(jacobian.dtype).eps, jacobian.astype(float)
    if isinstance(model, Hierarchy):
        fast = np.repeat([path.endswith(".velocity") for path in leaves_by_path(flow)], sizes)
        decay = -np.diag(jacobian)[fast]
        if 2 * decay.size != fast.size or np.ptp(decay) > rounding * decay.max():
            return None
        return decay, np.sort(np.linalg.eigvals(-jacobian[fast][:, ~fast]).real)[::-1]
    if sum(sizes) == 2 or (isinstance(model, AbstractNeuron) and len(sizes) == 2):
        (a, b), (c, d) = np.einsum("injn->ijn", jacobian.reshape(2, sum(sizes) // 2, 2, -1))
        return -(a + d), a * d - b * c
    return None


@eqx.filter_jit
def _response(
    model: Any,
    frequencies: Array,
    level: Array,
    state: State | None,
    direction: Array,
    record: Any,
    code: Hashable,
) -> tuple[dict[str, Array], Diagnosis]:
    if not (fits(direction.shape, level.shape) or level.ndim == 0):
        raise InputError(f"direction has shape {direction.shape}, but the input {level.shape}.")
    level, direction = jnp.broadcast_arrays(level, direction)
    flow, jacobian, faults = _linearise(model, level, state)
    y, unravel, slope = flatten(model, flow)

    def observe(y: Array, level: Array) -> dict[str, Array]:
        flow = unravel(y)
        seen = model.observables(flow, level) if isinstance(model, AbstractModel) else flow
        return {path: seen[path] for path in select(record, seen, "observable")}

    _, push = jax.jvp(lambda level: slope(y, level), (level,), (direction,))
    _, read = jax.linearize(observe, y, level)

    def at(frequency: Array) -> dict[str, Array]:
        motion = jnp.linalg.solve(2j * jnp.pi * frequency * jnp.eye(y.size) - jacobian, push + 0j)
        parts = read(motion.real, direction), read(motion.imag, jnp.zeros_like(direction))
        return jax.tree.map(jax.lax.complex, *parts)

    response = jax.lax.map(at, frequencies)
    unbounded = Fault(
        ~jnp.isfinite(ravel_pytree(response)[0]),
        "The response is not finite at one of the frequencies",
        "Give finite frequencies, and leave out any that lies on a pole of the model.",
    )
    return response, diagnose([*faults, unbounded])
