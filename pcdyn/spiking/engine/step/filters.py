"""The variables of a projection that decay between spikes: traces, and its synapse's filter.

A filter is linear, so it is integrated exactly (Rotter and Diesmann 1999). The neuron gets its mean
over the step, and so takes the exact charge of each spike, whatever the step is. Gates need not be
linear, and take a step of second order.

Decays and filters are pytrees, so that a stage can read their arrays at its place.
"""

import abc
from collections import OrderedDict
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from pcdyn.core.errors import InputError, returned_dict
from pcdyn.core.faults import Fault
from pcdyn.spiking.engine.step.relaxation import relaxed_change
from pcdyn.spiking.neurons import Flow
from pcdyn.spiking.rounding import Dither, dithered, is_slow, where_needed
from pcdyn.spiking.synapses import AbstractSynapse

_MAX_SERIES_EXPONENT = 1e-3  # Below this, five terms of a series are exact even in float64.


class Decay(eqx.Module):
    """One step of an exponential decay, by the factor exp(−exponent)."""

    tau: Array
    exponent: Array
    factor: Array
    dt: float = eqx.field(static=True)

    def __init__(self, tau: ArrayLike, dt: float) -> None:
        self.tau = jnp.asarray(tau, float)
        self.dt = dt
        self.exponent = dt / self.tau
        self.factor = jnp.exp(-self.exponent)

    def __call__(self, value: Array, dither: Dither | None) -> Array:
        plain = value * self.factor
        if dither is None:
            return plain
        slowly = _decayed_slowly(value, plain, self.dt / self.tau, dither.noise)
        return jnp.where(dither.is_needed, slowly, plain)


@jax.jit
def _decayed_slowly(value: Array, plain: Array, exponent: Array, noise: Array) -> Array:
    """A step of a decay whose factor may be too near 1 to be rounded."""
    # Two terms of the series of exp(−exponent) − 1, which is all that counts where it is slow.
    change = -exponent * (1 - exponent / 2) * value
    return jnp.where(is_slow(exponent), value + dithered(change, value, noise), plain)


class AbstractFilter(eqx.Module):
    """A kind of synapse, prepared for steps of one size.

    Attributes:
        decays: The decay of each variable, in order. A spike adds to the first.
        mean: The coefficients with which `averaged` gives the variables' means over a step.
        leaky_mean: The same, with each moment weighed by how much of its charge the target's leak
            leaves at the end of the step. They may differ between targets.
    """

    kind: AbstractSynapse
    dt: float = eqx.field(static=True)
    decays: OrderedDict[str, Decay]  # JAX would sort the keys of a plain dict.
    mean: Any = None
    leaky_mean: Any = None

    def __init__(self, kind: AbstractSynapse, dt: float) -> None:
        self.kind = kind
        self.dt = dt
        taus = returned_dict(kind.time_constants)
        self.decays = OrderedDict((name, Decay(tau, dt)) for name, tau in taus.items())

    @abc.abstractmethod
    def stepped(self, flow: Flow, dither: Dither | None) -> Flow:
        """The variables one step later."""

    @abc.abstractmethod
    def averaged(self, flow: Flow, coefficients: Any) -> Flow:
        """A mean of the variables over the step that starts from `flow`."""

    def faults(self) -> list[Fault]:
        """Whether the coupling has a constant term, which a trace does not show."""
        at_rest = returned_dict(self.kind.coupling, dict.fromkeys(self.decays, jnp.zeros(())))
        cause = f"{type(self.kind).__name__}.coupling is not linear, since it is not 0 at rest"
        remedy = "Give a tonic current as an input, or as a term of `current`."
        return [
            Fault(jnp.asarray(x) != 0, cause, remedy, error=InputError) for x in at_rest.values()
        ]


class StepwiseFilter(AbstractFilter):
    """The variables keep their first values through a step, and couple by Euler's method."""

    def __init__(self, kind: AbstractSynapse, dt: float) -> None:
        super().__init__(kind, dt)

    def stepped(self, flow: Flow, dither: Dither | None) -> Flow:
        driven = returned_dict(self.kind.coupling, flow)
        moved = flow | {name: flow[name] + self.dt * rate for name, rate in driven.items()}
        return {name: self.decays[name](value, dither) for name, value in moved.items()}

    def averaged(self, flow: Flow, coefficients: Any) -> Flow:
        return flow


class ExponentialFilter(AbstractFilter):
    """Variables that only decay. `leak` is dt over the targets' membrane time constants, or 0."""

    def __init__(self, kind: AbstractSynapse, dt: float, leak: Array) -> None:
        super().__init__(kind, dt)
        self.mean = {}
        self.leaky_mean = {}
        for name, decay in self.decays.items():
            self.mean[name] = mean_decay(decay.exponent)
            # The integral of exp(−a s) exp(−b (1 − s)) is symmetric in a and b. With the slower of
            # them taken out, nothing can overflow.
            is_slower = decay.exponent < leak
            slower = jnp.where(is_slower, decay.exponent, leak)
            faster = jnp.where(is_slower, leak, decay.exponent)
            overlap = jnp.exp(-slower) * mean_decay(faster - slower)
            self.leaky_mean[name] = overlap / mean_decay(leak)

    def stepped(self, flow: Flow, dither: Dither | None) -> Flow:
        return {name: self.decays[name](value, dither) for name, value in flow.items()}

    def averaged(self, flow: Flow, coefficients: Any) -> Flow:
        return {name: coefficients[name] * value for name, value in flow.items()}


class CoupledFilter(AbstractFilter):
    """Variables that drive each other, as in an alpha function. See `ExponentialFilter`."""

    change: Any = None

    def __init__(self, kind: AbstractSynapse, dt: float, leak: Array) -> None:
        super().__init__(kind, dt)
        # The variables x obey dx/ds = generator @ x, where s counts steps.
        generator = self._generator()
        size = len(self.decays)
        targets = jnp.broadcast_shapes(generator.shape[:-2], leak.shape)
        plain = generator.reshape(-1, size, size)
        leaky = jnp.broadcast_to(generator, (*targets, size, size)).reshape(-1, size, size)

        # The first of these have no leak. One call gives them all, so that it is compiled once.
        leaks = jnp.append(jnp.zeros(len(plain)), jnp.broadcast_to(leak, targets))
        means = jax.vmap(_leaky_mean)(jnp.concatenate([plain, leaky]), leaks)
        mean = means[: len(plain)].reshape(generator.shape)
        self.mean = _entries(mean)
        self.leaky_mean = _entries(means[len(plain) :].reshape(*targets, size, size))
        # This is exp(generator) − 1, without the subtraction that would lose a slow decay.
        self.change = _entries(jnp.matmul(generator, mean, precision="highest"))

    def stepped(self, flow: Flow, dither: Dither | None) -> Flow:
        moved = {}
        for name, change in self.averaged(flow, self.change).items():
            moved[name] = flow[name] + where_needed(dither, change, flow[name])
        return moved

    def averaged(self, flow: Flow, coefficients: Any) -> Flow:
        found = {}
        for name, row in zip(self.decays, coefficients, strict=True):
            terms = [entry * flow[other] for other, entry in zip(self.decays, row, strict=True)]
            found[name] = sum(terms[1:], terms[0])
        return found

    def _generator(self) -> Float[Array, "*targets n n"]:
        """The matrix of the variables' equations, per step."""
        rest = dict.fromkeys(self.decays, jnp.zeros(()))
        entries = {}
        for column, decay in self.decays.items():
            # The coupling is linear, so its column is what it gives for a unit vector.
            driven = returned_dict(self.kind.coupling, rest | {column: jnp.ones(())})
            entries |= {(row, column): self.dt * driven.get(row, 0.0) for row in self.decays}
            entries[column, column] -= decay.exponent

        by_row = [entries[row, column] for row in self.decays for column in self.decays]
        flat = jnp.stack(jnp.broadcast_arrays(*by_row), axis=-1)
        return flat.reshape(*flat.shape[:-1], len(self.decays), len(self.decays))


class GateFilter(AbstractFilter):
    """Variables of one source, which may drive each other in any way.

    Those that only decay are exact. The others take the exponential midpoint step (Sundnes et al.
    2009), which is of second order, and keeps a gate between 0 and 1 however long the step is.
    """

    def __init__(self, kind: AbstractSynapse, dt: float) -> None:
        super().__init__(kind, dt)
        self.mean = {name: mean_decay(decay.exponent) for name, decay in self.decays.items()}

    def stepped(self, flow: Flow, dither: Dither | None) -> Flow:
        middle = self.averaged(flow, self.mean)
        end = {name: self.decays[name](value, dither) for name, value in flow.items()}
        for name in returned_dict(self.kind.coupling, flow):
            change = relaxed_change(partial(self._rate, middle, name), flow[name], self.dt)
            end[name] = flow[name] + where_needed(dither, change, flow[name])
        return end

    def averaged(self, flow: Flow, coefficients: Any) -> Flow:
        driven = returned_dict(self.kind.coupling, flow)
        others = flow | {x: coefficients[x] * flow[x] for x in flow if x not in driven}
        middle = dict(others)
        for name in driven:
            middle[name] += relaxed_change(
                partial(self._rate, others, name), flow[name], self.dt / 2
            )
        return middle

    def _rate(self, others: Flow, name: str, value: Array) -> Array:
        """A variable's rate if it had this value."""
        driven = self.kind.coupling(others | {name: value})[name]
        return driven - value * (1 / self.decays[name].tau)


def filter_for(kind: AbstractSynapse, is_stepwise: bool, dt: float, leak: Array) -> AbstractFilter:
    """The filter for a kind of synapse, which must be linear unless it has gates."""
    if kind.per_source:
        return StepwiseFilter(kind, dt) if is_stepwise else GateFilter(kind, dt)
    rest = dict.fromkeys(returned_dict(kind.time_constants), jnp.zeros(()))
    is_coupled = bool(returned_dict(kind.coupling, rest))
    if is_coupled:
        _require_linear(kind, rest)
    if is_stepwise:
        return StepwiseFilter(kind, dt)
    return CoupledFilter(kind, dt, leak) if is_coupled else ExponentialFilter(kind, dt, leak)


@jax.jit
def mean_decay(exponent: Array) -> Array:
    """The mean of exp(−exponent × s) for s from 0 to 1."""
    # The series keeps the derivative accurate, where the quotient's would cancel.
    is_small = abs(exponent) < _MAX_SERIES_EXPONENT
    # Each branch gets a harmless value where it is not taken, or its derivative would be NaN.
    small = jnp.where(is_small, exponent, 0)
    large = jnp.where(is_small, 1, exponent)
    series = 1 - small * (1 / 2 - small * (1 / 6 - small * (1 / 24 - small / 120)))
    return jnp.where(is_small, series, -jnp.expm1(-large) / large)


def _leaky_mean(generator: Float[Array, "n n"], leak: Float[Array, ""]) -> Float[Array, "n n"]:
    """The mean of exp(generator × s) for s from 0 to 1, weighed by exp(−leak (1 − s)).

    The integral is a block of a larger matrix's exponential (Van Loan 1978).
    """
    size = len(generator)
    identity = jnp.eye(size)
    joint = jnp.block([[generator, 0 * identity], [identity, -leak * identity]])
    return jax.scipy.linalg.expm(joint)[size:, :size] / mean_decay(leak)


def _entries(matrix: Float[Array, "*targets n n"]) -> list[list[Float[Array, "*targets"]]]:
    """A matrix as rows of separate entries, each of which a stage can read at its target."""
    size = matrix.shape[-1]
    return [[matrix[..., row, column] for column in range(size)] for row in range(size)]


def _require_linear(kind: AbstractSynapse, rest: Flow) -> None:
    """Refuse a coupling that is not linear. JAX can transpose a function only if it is."""

    def coupling(flow: Flow) -> Flow:
        return {name: jnp.asarray(rate, float) for name, rate in kind.coupling(flow).items()}

    rates = coupling(rest)
    try:
        jax.linear_transpose(coupling, rest)(rates)
    except Exception:  # Each operation that cannot be transposed fails in its own way.
        raise InputError(
            f"{type(kind).__name__}.coupling must be linear in its variables. They are summed over "
            "all the synapses onto a target, which would then saturate as one. To saturate each "
            "source on its own, set per_source = True."
        ) from None
