"""How a linearised model answers each frequency: its gain, and the spectrum of its noise."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Complex, Float

from pcdyn.analysis.linear import Level, Linear, Linearisable, checked_input, trace_hash_of
from pcdyn.analysis.poles import instability_faults
from pcdyn.core.continuous.equilibrium import input_level
from pcdyn.core.continuous.structure import with_inertia
from pcdyn.core.errors import InputError, unknown
from pcdyn.core.faults import Diagnosis, Fault, diagnose
from pcdyn.core.inputs import AbstractInput, Constant
from pcdyn.core.jets import Jet, values_of
from pcdyn.core.model import AbstractModel, State
from pcdyn.core.noise import Noise
from pcdyn.core.parameters import as_floats
from pcdyn.core.paths import listed, select
from pcdyn.predictive.layers import broadcasts_to
from pcdyn.spiking.neurons import AbstractNeuron

Frequencies = Float[Array, " frequencies"]
Amplitudes = dict[str, Complex[Array, "..."]]
"""The complex amplitude of a sinusoid in each observable, by path."""

# The one-sided power spectral density of unit white noise: 1 at each of f and −f.
_WHITE_NOISE_POWER = 2.0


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
    level = input_level(checked_input(model, inputs), state)
    response, diagnosis = _response(
        model,
        level,
        _as_direction(direction, level, model),
        _as_frequencies(frequencies),
        state,
        record=tuple(listed(record)),
        code_hash=trace_hash_of(model, level),
    )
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
    drive = checked_input(model, inputs)
    if not (drive.is_random or _has_temperature(model)):
        raise InputError("There is no noise. Give a layer a temperature, or add Noise to an input.")

    means = [noise.mean for noise in _noise_terms(drive)]
    level = input_level(_with_constants_for_noise(drive, means), state)
    spectrum, diagnosis = _spectrum(
        model,
        drive,
        _as_frequencies(frequencies),
        state,
        record=tuple(listed(record)),
        code_hash=trace_hash_of(model, level),
    )
    return diagnosis.enforce(spectrum)


def _as_frequencies(given: ArrayLike | list[float]) -> Frequencies:
    frequencies = jnp.atleast_1d(as_floats(given, "frequencies"))
    if frequencies.ndim != 1:
        raise InputError(f"frequencies must be a list, but has shape {frequencies.shape}.")
    return frequencies


def _as_direction(given: Any, level: Level, model: Linearisable) -> Level:
    """The user's `direction` for each value in `level`. Named inputs that it leaves out get 0."""
    if not isinstance(level, Mapping):
        return as_floats(given, "direction")

    by_name = given
    if not isinstance(given, Mapping):
        own = model.own_inputs() if isinstance(model, AbstractModel) else {}
        by_name = {name: given for name in level if name not in own}
    for name in by_name:
        if name not in level:
            raise unknown("input", name, level)
    return {name: as_floats(by_name.get(name, 0.0), "direction") for name in level}


@eqx.filter_jit
def _response(
    model: Linearisable,
    level: Level,
    direction: Level,
    frequencies: Frequencies,
    state: State | None,
    record: tuple[str, ...],
    code_hash: Hashable,
) -> tuple[Amplitudes, Diagnosis]:
    """The compiled part of `frequency_response`. `code_hash` is only a key in its cache."""
    level = jax.tree.map(_broadcast_level, direction, level)
    direction = jax.tree.map(
        lambda x, dx: jnp.broadcast_to(dx, x.shape), values_of(level), direction
    )

    linear = Linear(model, level, state)
    transfer = _transfer_function(linear, record)
    no_force = 0.0
    response = jax.lax.map(lambda frequency: transfer(frequency, direction, no_force), frequencies)
    return response, diagnose([*linear.faults, _not_finite_fault(response)])


def _broadcast_level(direction: Array, level: Array | Jet) -> Any:
    """One input's level, with a value for each channel that `direction` tells apart."""
    if isinstance(level, Jet):
        return Jet(tuple(_broadcast_level(direction, term) for term in level.terms))
    if level.ndim > 0 and not broadcasts_to(direction.shape, level.shape):
        raise InputError(f"direction has shape {direction.shape}, but the input {level.shape}.")
    return jnp.broadcast_to(level, jnp.broadcast_shapes(level.shape, direction.shape))


@eqx.filter_jit
def _spectrum(
    model: AbstractModel,
    drive: AbstractInput,
    frequencies: Frequencies,
    state: State | None,
    record: tuple[str, ...],
    code_hash: Hashable,
) -> tuple[dict[str, Array], Diagnosis]:
    """The compiled part of `predicted_spectrum`. `code_hash` is only a key in its cache.

    The sources of noise are independent, so their contributions add up: each one's power, times
    the squared gain from it to the observable.
    """
    noises = _noise_terms(drive)
    means, unravel = ravel_pytree([jnp.broadcast_to(noise.mean, noise.shape) for noise in noises])
    time = jnp.asarray(0 if state is None else state.time, float)

    def level_given(noise_values: Float[Array, " channels"]) -> Level:
        return _with_constants_for_noise(drive, unravel(noise_values))(time)

    level, change_in_level = jax.linearize(level_given, means.astype(float))
    linear = Linear(model, level, state)
    transfer = _transfer_function(linear, record)

    if _has_temperature(model):
        thermal_forces = jnp.diag(thermal_force_sizes(linear))
    else:
        thermal_forces = jnp.zeros((0, linear.flat.y.size))

    # Each source is a row. First come the channels of the noise terms, which move the input and
    # exert no force. Then comes a thermal force on each variable, which leaves the input alone.
    channels = means.size
    sources = channels + len(thermal_forces)
    directions = values_of(jax.vmap(change_in_level)(jnp.eye(sources, channels)))
    forces = jnp.pad(thermal_forces, [(channels, 0), (0, 0)])
    transfer_from_each = jax.vmap(transfer, in_axes=(None, 0, 0))

    def power_at(frequency: Array) -> dict[str, Array]:
        input_power = [noise.power(frequency) for noise in noises]
        thermal_power = jnp.full(len(thermal_forces), _WHITE_NOISE_POWER)
        source_power, _ = ravel_pytree([input_power, thermal_power])
        gains = transfer_from_each(frequency, directions, forces)
        return {
            path: jnp.tensordot(source_power, gain.real**2 + gain.imag**2, 1)
            for path, gain in gains.items()
        }

    spectrum = jax.lax.map(power_at, frequencies)
    unstable = instability_faults(linear.jacobians, linear.times, "it has no spectrum")
    return spectrum, diagnose([*linear.faults, *unstable, _not_finite_fault(spectrum)])


def _has_temperature(model: Linearisable) -> bool:
    """Whether the model makes noise of its own. A population of neurons never does."""
    return getattr(model, "is_stochastic", False)


def thermal_force_sizes(linear: Linear) -> Float[Array, " variables"]:
    """For each variable, the size of the unit white noise that is added to f in M ẏ = f.

    That is M times the model's diffusion. `with_inertia` splits the diffusion too, into a size and
    a divisor that carries the derivative by a mass.
    """
    model = linear.model
    assert isinstance(model, AbstractModel)
    sizes, _ = with_inertia(model.diffusion)

    # This quotient is 1, since M and the divisors are. It is here only for its derivative, which
    # `sizes` lacks. A mass divides both the slope and the noise, so M and the noise's divisor each
    # have the derivative 1 / mass, and in the quotient those two cancel. For a tiny mass both are
    # huge. Reverse mode would add them to the gradient one at a time, and the rest of that would be
    # lost in rounding. Inside a call of jit they are added to each other first, and give exactly 0.
    @jax.jit
    def inertia_over_divisors() -> Array:
        _, inertia = linear.inertial_slope(*linear.point)
        _, divisors = with_inertia(model.diffusion)
        divisors = jax.tree.map(lambda x, size: jnp.broadcast_to(x, size.shape), divisors, sizes)
        flat_divisors, _ = ravel_pytree(divisors)
        return inertia / flat_divisors

    flat_sizes, _ = ravel_pytree(sizes)
    return flat_sizes * inertia_over_divisors()


def _transfer_function(
    linear: Linear, record: tuple[str, ...]
) -> Callable[[Array, Level, ArrayLike], Amplitudes]:
    """The function ``transfer(frequency, direction, force)`` of a linearised model.

    It gives the amplitudes of the observables in `record`, under two sinusoids of one frequency:
    one in the input with amplitude `direction`, and one added to f in M ẏ = f with amplitude
    `force`. With s = 2πi frequency, the amplitude Y of the variables solves

        (s M − Σ J_k exp(−s times[k])) Y = (the change in f that the input causes) + force
    """

    def observe(ys: Array, levels: Level) -> dict[str, Array]:
        observables = linear.observables(ys, levels)
        return {path: observables[path] for path in select(record, observables, "observable")}

    _, slope_jvp, inertia = jax.linearize(linear.inertial_slope, *linear.point, has_aux=True)
    # The J_k, as [variables, times, variables].
    jacobians, _ = jax.jacfwd(linear.inertial_slope, has_aux=True)(*linear.point)
    _, observe_jvp = jax.linearize(observe, *linear.point)
    change_in_slope = _extended_to_complex(slope_jvp)
    change_in_observables = _extended_to_complex(observe_jvp)

    def transfer(frequency: Array, direction: Level, force: ArrayLike) -> Amplitudes:
        # A lag only turns the phase of a sinusoid.
        phase_factors = jnp.exp(-2j * jnp.pi * frequency * linear.times)
        amplitudes = _with_derivatives(direction, 2j * jnp.pi * frequency, like=linear.point.levels)
        input_history = jax.tree.map(lambda x: jnp.tensordot(phase_factors, x, 0), amplitudes)
        no_motion = 0j * linear.point.ys
        forcing = change_in_slope(no_motion, input_history) + force

        inertial_term = 2j * jnp.pi * frequency * jnp.diag(inertia)
        feedback_term = jnp.tensordot(jacobians, phase_factors, (1, 0))
        motion = jnp.linalg.solve(inertial_term - feedback_term, forcing)
        return change_in_observables(jnp.outer(phase_factors, motion), input_history)

    return transfer


def _with_derivatives(amplitudes: Level, s: Array, like: Level) -> Level:
    """The amplitudes of exp(s t) in each input, as a `Jet` wherever `like` has one."""

    def as_signal(amplitude: Array, signal: Array | Jet) -> Array | Jet:
        if not isinstance(signal, Jet):
            return amplitude
        return Jet(tuple(amplitude * s**order for order in range(len(signal.terms))))

    return jax.tree.map(as_signal, amplitudes, like)


def _extended_to_complex(linear_map: Callable[..., Any]) -> Callable[..., Any]:
    """A real linear map on trees of arrays, extended by L(a + i b) = L(a) + i L(b)."""

    def extended(*args: Any) -> Any:
        real = linear_map(*jax.tree.map(jnp.real, args))
        imaginary = linear_map(*jax.tree.map(jnp.imag, args))
        return jax.tree.map(jax.lax.complex, real, imaginary)

    return extended


def _not_finite_fault(values_by_path: dict[str, Array]) -> Fault:
    values, _ = ravel_pytree(values_by_path)
    return Fault(
        ~jnp.isfinite(values),
        "The response is not finite at one of the frequencies",
        "Give finite frequencies, and leave out any that lies on a pole of the model.",
    )


def _is_noise(node: object) -> bool:
    return isinstance(node, Noise)


def _noise_terms(drive: AbstractInput) -> list[Noise]:
    """Every `Noise` within an input."""
    return [node for node in jax.tree.leaves(drive, is_leaf=_is_noise) if _is_noise(node)]


def _with_constants_for_noise(drive: AbstractInput, values: list[Array]) -> AbstractInput:
    """The input, with its `_noise_terms` replaced in order by constants of these values."""
    remaining = iter(values)

    def replace(node: object) -> object:
        return Constant(next(remaining)) if _is_noise(node) else node

    return jax.tree.map(replace, drive, is_leaf=_is_noise)
