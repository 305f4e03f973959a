"""How a linearised model answers each frequency: its gain, and the spectrum of its noise."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Complex, Float

from pcdyn.analysis.linear import Linear, drive_of, trace_hash_of
from pcdyn.analysis.poles import growth_faults
from pcdyn.core.continuous.equilibrium import input_level
from pcdyn.core.continuous.structure import with_inertia
from pcdyn.core.errors import InputError, unknown
from pcdyn.core.faults import Diagnosis, Fault, diagnose
from pcdyn.core.inputs import AbstractInput, Constant
from pcdyn.core.model import AbstractModel, State
from pcdyn.core.noise import Noise
from pcdyn.core.parameters import as_floats
from pcdyn.core.paths import listed, select
from pcdyn.predictive.layers import broadcasts_to
from pcdyn.spiking.neurons import AbstractNeuron

Gains = dict[str, Complex[Array, "..."]]


def frequency_response(
    model: AbstractModel | AbstractNeuron,
    frequencies: ArrayLike | list[float],
    inputs: Any = 0.0,
    *,
    state: State | None = None,
    direction: Any = 1.0,
    record: str | Iterable[str] = "*",
) -> dict[str, Complex[Array, "frequencies *units"]]:
    """The complex gain from a small sinusoid in the input to each observable. It is differentiable.

    Args:
        model: A hierarchy, a population of neurons, or your own model.
        frequencies: In cycles per unit time, so in kHz for a neuron.
        inputs: The constant input at whose equilibrium to linearise.
        state: Linearise at this state instead. `inputs` may then vary in time.
        direction: The sinusoid's amplitude in each channel of the input. For named inputs, a
            dictionary gives it to some of them.
        record: The observables wanted, such as "*.state".

    Returns:
        By path, an array whose modulus is the gain and whose angle is the phase lead.
    """
    level = input_level(drive_of(model, inputs), state)
    if isinstance(level, Mapping):
        given = direction if isinstance(direction, Mapping) else dict.fromkeys(level, direction)
        for name in given.keys() - level.keys():
            raise unknown("input", name, level)
        direction = {name: as_floats(given.get(name, 0.0), "direction") for name in level}
    else:
        direction = as_floats(direction, "direction")
    arguments = (
        _as_frequencies(frequencies),
        state,
        tuple(listed(record)),
        trace_hash_of(model, level),
    )
    response, diagnosis = _response(model, level, direction, *arguments)
    return diagnosis.enforce(response)


def predicted_spectrum(
    model: AbstractModel,
    frequencies: ArrayLike | list[float],
    inputs: Any = 0.0,
    *,
    state: State | None = None,
    record: str | Iterable[str] = "*",
) -> dict[str, Float[Array, "frequencies *units"]]:
    """The power spectrum that a temperature and any `Noise` in the inputs give each observable.

    It is one-sided, as `measured_spectrum` is, so its integral over the positive frequencies is
    the variance. It is exact for a linear model, and differentiable. An unstable one is refused.

    Args:
        model: A hierarchy, or your own model.
        frequencies: In cycles per unit time.
        inputs: Constants and `Noise`. The model is linearised at the equilibrium for their mean.
        state: Linearise at this state instead. `inputs` may then vary in time.
        record: The observables wanted, such as "*.state".
    """
    drive = drive_of(model, inputs)
    if not (drive.is_random or getattr(model, "is_stochastic", False)):
        raise InputError("There is no noise. Give a layer a temperature, or add Noise to an input.")
    level = input_level(_with_means(drive, [x.mean for x in _noises(drive)]), state)
    arguments = (
        _as_frequencies(frequencies),
        state,
        tuple(listed(record)),
        trace_hash_of(model, level),
    )
    spectrum, diagnosis = _spectrum(model, drive, *arguments)
    return diagnosis.enforce(spectrum)


def _as_frequencies(given: Any) -> Float[Array, " frequencies"]:
    if (frequencies := jnp.atleast_1d(as_floats(given, "frequencies"))).ndim != 1:
        raise InputError(f"frequencies must be a list, but has shape {frequencies.shape}.")
    return frequencies


@eqx.filter_jit
def _response(
    model: Any, level: Any, direction: Any, frequencies: Array, state: Any, record: Any, _: Hashable
) -> tuple[Gains, Diagnosis]:
    def shape(level: Array, direction: Array) -> tuple[int, ...]:
        if not (broadcasts_to(direction.shape, level.shape) or level.ndim == 0):
            raise InputError(f"direction has shape {direction.shape}, but the input {level.shape}.")
        return jnp.broadcast_shapes(level.shape, direction.shape)

    level = jax.tree.map(lambda x, dx: jnp.broadcast_to(x, shape(x, dx)), level, direction)
    direction = jax.tree.map(lambda x, dx: jnp.broadcast_to(dx, x.shape), level, direction)
    gains = _gains(linear := Linear(model, level, state), record)
    response = jax.lax.map(lambda f: gains(f, direction, 0.0), frequencies)
    return response, diagnose([*linear.faults, _unbounded(response)])


@eqx.filter_jit
def _spectrum(
    model: Any, drive: AbstractInput, frequencies: Array, state: Any, record: Any, _: Hashable
) -> tuple[dict[str, Array], Diagnosis]:
    noises = _noises(drive)
    means, as_means = ravel_pytree([jnp.broadcast_to(x.mean, x.shape) for x in noises])
    time = jnp.asarray(0 if state is None else state.time, float)
    level, change = jax.linearize(
        lambda x: _with_means(drive, as_means(x))(time), means.astype(float)
    )
    gains = _gains(linear := Linear(model, level, state), record)
    heat = jnp.zeros((0, linear.flat.y.size))
    if getattr(model, "is_stochastic", False):
        heat = jnp.diag(_random_forces(linear))
    # Each independent source of noise is a row: first those in the input, then the temperature's.
    directions = jax.vmap(change)(jnp.eye(means.size + len(heat), means.size))
    pushes = jnp.pad(heat, [(means.size, 0), (0, 0)])

    def power(frequency: Array) -> dict[str, Array]:
        sources = ravel_pytree([[x.power(frequency) for x in noises], jnp.full(len(heat), 2.0)])[0]
        each = jax.vmap(gains, (None, 0, 0))(frequency, directions, pushes)
        return {path: jnp.tensordot(sources, x.real**2 + x.imag**2, 1) for path, x in each.items()}

    spectrum = jax.lax.map(power, frequencies)
    unstable = growth_faults(linear.jacobians, linear.times, "it has no spectrum")
    return spectrum, diagnose([*linear.faults, *unstable, _unbounded(spectrum)])


def _random_forces(linear: Linear) -> Float[Array, " variables"]:
    """The size of the noise that is added to f, in M ẏ = f."""
    sizes, _ = with_inertia(linear.model.diffusion)

    # A mass divides both the noise and the slope. Its two derivatives cancel exactly only if they
    # are added up on their own, which a call of jit ensures.
    @jax.jit
    def ratios() -> Array:
        _, inertia = linear.inertial_slope(*linear.point)
        _, divisors = with_inertia(linear.model.diffusion)
        divisors = jax.tree.map(lambda x, size: jnp.broadcast_to(x, size.shape), divisors, sizes)
        return inertia / ravel_pytree(divisors)[0]

    return ravel_pytree(sizes)[0] * ratios()


def _gains(linear: Linear, record: tuple[str, ...]) -> Callable[[Array, Any, Any], Gains]:
    """The observables' sinusoids, from one in the input and one that is added to f in M ẏ = f."""

    def observe(ys: Array, levels: Any) -> dict[str, Array]:
        seen = linear.observables(ys, levels)
        return {path: seen[path] for path in select(record, seen, "observable")}

    _, respond, inertia = jax.linearize(linear.inertial_slope, *linear.point, has_aux=True)
    jacobians, _ = jax.jacfwd(linear.inertial_slope, has_aux=True)(*linear.point)
    move = _on_complex(respond)
    read = _on_complex(jax.linearize(observe, *linear.point)[1])

    def gains(frequency: Array, direction: Any, push: Any) -> Gains:
        phases, still = jnp.exp(-2j * jnp.pi * frequency * linear.times), 0j * linear.point[0]
        levels = jax.tree.map(lambda x: jnp.tensordot(phases, x, 0), direction)
        matrix = 2j * jnp.pi * frequency * jnp.diag(inertia) - jnp.tensordot(
            jacobians, phases, (1, 0)
        )
        motion = jnp.linalg.solve(matrix, move(still, levels) + push)
        return read(jnp.outer(phases, motion), levels)

    return gains


def _on_complex(linear: Callable[..., Any]) -> Callable[..., Any]:
    def extended(*args: Any) -> Any:
        parts = (linear(*jax.tree.map(part, args)) for part in (jnp.real, jnp.imag))
        return jax.tree.map(jax.lax.complex, *parts)

    return extended


def _unbounded(values: Any) -> Fault:
    return Fault(
        ~jnp.isfinite(ravel_pytree(values)[0]),
        "The response is not finite at one of the frequencies",
        "Give finite frequencies, and leave out any that lies on a pole of the model.",
    )


def _is_noise(node: Any) -> bool:
    return isinstance(node, Noise)


def _noises(drive: AbstractInput) -> list[Noise]:
    return list(filter(_is_noise, jax.tree.leaves(drive, is_leaf=_is_noise)))


def _with_means(drive: AbstractInput, means: list[Array]) -> AbstractInput:
    each = iter(means)
    return jax.tree.map(
        lambda x: Constant(next(each)) if _is_noise(x) else x, drive, is_leaf=_is_noise
    )
