"""Projections: as users describe them, and wired into a circuit."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from pcdyn.core.arrays import as_numbers
from pcdyn.core.errors import InputError, unknown
from pcdyn.core.faults import Fault, diagnose, is_traced
from pcdyn.core.parameters import Component, Numbers, as_floats, parameter
from pcdyn.core.slices import population_of, units_of
from pcdyn.spiking.connectivity import AbstractConnectivity, AllToAll, Edges, Mask, Span, offset
from pcdyn.spiking.neurons import AbstractNeuron, AbstractPopulation, check_time
from pcdyn.spiking.rules import AbstractRule
from pcdyn.spiking.synapses import (
    AbstractShortTerm,
    AbstractSynapse,
    Conductance,
    Current,
    Stepwise,
)
from pcdyn.spiking.wiring import Rows, Wiring

_USUAL_TAU = 2.0
_KINDS = ("current", "conductance", "jump")
_MAX_DELAYS = 4096
_MAX_GROUPS = 250_000_000


@dataclass(frozen=True, eq=False)
class Projection:
    """Synapses from one population to another.

    Args:
        source: The name of the presynaptic population, or a slice such as "cells[:800]".
        target: The same for the postsynaptic population.
        weight: The first weights, as magnitudes: one number, a dense [target, source] matrix,
            one value per synapse, or a function from the number of weights to that many values.
        sign: 1 to excite, or -1 to inhibit. With None, weights have their own signs.
        connectivity: `AllToAll`, `OneToOne`, `Edges`, `Random`, `FixedInDegree`, `FixedTotal`,
            `ReceptiveField`, or a Boolean [target, source] mask.
        synapse: "current" adds weight × a decaying trace of the spikes to the target's current.
            "conductance" adds g (reversal − v), where a spike adds its weight to g. "jump" moves
            the potential at once. Or give your own `AbstractSynapse`, or a `Stepwise` kind. By
            default, jumps onto `LIF` cells and currents onto others.
        tau: The time constant of a current or a conductance, in ms. By default 2.
        reversal: The reversal potential of a conductance.
        delay: Extra time that spikes travel, in ms and in whole steps, in any form that `weight`
            takes. Without it, a neuron's spike acts in the next step. The rule sees a spike when
            it arrives.
        short_term: Short-term plasticity, such as `TsodyksMarkram`. It goes on under `freeze`.
        rule: The plasticity rule, if any.
        modulator: The name of a modulator that scales the rule's changes.
        plasticity: A constant factor on the rule's changes.
        incoming_total: With a rule, a target's weights are rescaled to this sum when it spikes.
            One number, or one per target. `Circuit.normalised` rescales the first weights too.
        incoming_mean: The same, given as the mean weight.
        outgoing_total: When a target spikes, the weights of each of its sources are rescaled to
            this sum. One number, or one per source.
    """

    source: str
    target: str
    _: KW_ONLY
    weight: Any
    sign: int | None = 1
    connectivity: Any = field(default_factory=AllToAll)
    synapse: Literal["current", "conductance", "jump"] | AbstractSynapse | Stepwise | None = None
    tau: ArrayLike | None = None
    reversal: ArrayLike | None = None
    delay: Any = 0.0
    short_term: AbstractShortTerm | None = None
    rule: AbstractRule | None = None
    modulator: str | None = None
    plasticity: ArrayLike = 1.0
    incoming_total: Any = None
    incoming_mean: ArrayLike | None = None
    outgoing_total: Any = None

    def __post_init__(self) -> None:
        if not (isinstance(self.source, str) and isinstance(self.target, str)):
            raise InputError("A projection's source and target are the names of populations.")
        if not isinstance(self.sign, int | float | np.number | None) or self.sign not in (
            1,
            -1,
            None,
        ):
            raise InputError(f"A projection's sign must be 1, -1 or None, not {self.sign!r}.")
        if not isinstance(self._kind, AbstractSynapse | None) and self._kind not in _KINDS:
            raise unknown("synapse", self._kind, _KINDS)
        if (self._kind == "conductance") != (self.reversal is not None):
            raise InputError('Give synapse="conductance" and reversal=... together.')
        if self.reversal is not None and self.sign != 1:
            raise InputError("A conductance has no sign. It inhibits through a low reversal.")
        if not isinstance(self.short_term, AbstractShortTerm | None):
            raise InputError(
                f"short_term must be like TsodyksMarkram(...), not {self.short_term!r}."
            )
        if not isinstance(self.rule, AbstractRule | None):
            raise InputError(f"rule must be a rule, such as PCL(...), not {self.rule!r}.")
        is_scaled = is_traced(self.plasticity) or self.plasticity != 1
        if self.rule is None and (self.modulator is not None or np.any(is_scaled)):
            raise InputError("modulator and plasticity scale a rule, but this projection has none.")
        totals = self.incoming_total, self.incoming_mean, self.outgoing_total
        if sum(total is not None for total in totals) > 1:
            raise InputError("Give only one of incoming_total, incoming_mean and outgoing_total.")
        if self.plasticity is None:
            raise InputError("A projection's plasticity must be a number, not None.")
        if self.sign is None and any(total is not None for total in totals):
            raise InputError("Weights of both signs have no total to restore. Give a sign.")
        if not callable(self.delay) and not np.ndim(self.delay):
            check_time(self.delay, "delay")

    @property
    def _kind(self) -> str | AbstractSynapse | None:
        return self.synapse.kind if isinstance(self.synapse, Stepwise) else self.synapse

    def connect(self, name: str, source: AbstractPopulation, target: AbstractNeuron) -> "Synapses":
        """Wire it between its two populations."""
        recipe = self.connectivity
        if not isinstance(recipe, AbstractConnectivity):
            recipe = Mask(recipe)
        names = population_of(self.source), population_of(self.target)
        shapes = _sliced(self.source, source), _sliced(self.target, target)
        with jax.ensure_compile_time_eval():
            wiring = recipe.wire(*shapes, names[0] == names[1], name)
        weight = self.weight(wiring.weights.size) if callable(self.weight) else self.weight
        weight = as_floats(weight, "weight")
        if recipe == AllToAll() and names[0] == names[1] and np.ndim(weight) == 2:
            weight = _without_diagonal(weight, offset(*shapes))
        if self.sign is not None and not is_traced(weight) and np.any(np.asarray(weight) < 0):
            raise InputError("weight must be at least 0. Inhibit with sign=-1, or give sign=None.")
        weight = _per_synapse(weight, wiring, "weight")
        with jax.ensure_compile_time_eval():
            delays, lag = _delays(self.delay, wiring, source.size)
            if lag is not None or Span in map(type, shapes):
                wiring = _rewired(wiring, shapes, (source.size, target.size), len(delays), lag)
        if callable(self.delay) and lag is not None and not isinstance(recipe, Edges):
            wiring, weight = wiring.in_stored_order(weight)  # Nobody has seen another order.
        incoming_total = self.incoming_total
        if self.incoming_mean is not None:
            with jax.ensure_compile_time_eval():
                mean = as_floats(self.incoming_mean)
            if mean.ndim:
                raise InputError("incoming_mean must be one number. Use incoming_total for more.")
            incoming_total = (mean if is_traced(mean) else float(mean)) * wiring.fan_in()
        kind, tau = self._kind or target.synapse, self.tau
        if kind in ("current", "conductance"):
            tau = _USUAL_TAU if tau is None else tau
        elif tau is not None and kind == "jump":
            raise InputError('Voltage jumps have no tau. Add synapse="current", or leave tau out.')
        elif tau is not None:
            raise InputError(f"{type(kind).__name__} has its own time constants. Leave tau out.")
        return (SignedSynapses if self.sign is None else Synapses)(
            source=names[0],
            target=names[1],
            sign=self.sign and int(self.sign),
            delay=delays[0] if lag is None else delays,
            modulator=self.modulator,
            frozen=False,
            wiring=wiring if self.rule is None else indexed(wiring),
            rule=self.rule,
            weight=weight,
            tau=as_floats(tau),
            plasticity=as_floats(self.plasticity if self.rule else None),
            incoming_total=as_floats(incoming_total),
            outgoing_total=self.outgoing_total,
            reversal=as_floats(self.reversal),
            synapse=kind if isinstance(kind, AbstractSynapse) else None,
            short_term=self.short_term,
            stepwise=isinstance(self.synapse, Stepwise),
        )


class Synapses(Component):
    """A projection inside a circuit, with one weight per synapse or per entry of a shared kernel.

    `Projection` describes the fields. With several delays, `delay` lists them in order.
    """

    source: str = eqx.field(static=True)
    target: str = eqx.field(static=True)
    sign: int | None = eqx.field(static=True)
    delay: float | tuple[float, ...] = eqx.field(static=True)
    modulator: str | None = eqx.field(static=True)
    frozen: bool = eqx.field(static=True)
    wiring: Wiring = eqx.field(repr=False)
    rule: AbstractRule | None
    weight: Float[Numbers, " weights"] = parameter(at_least=0)
    tau: Float[Numbers, ""] | None = parameter(above=0)
    plasticity: Float[Numbers, ""] | None = parameter()
    incoming_total: Float[Numbers, "#targets"] | None = parameter(at_least=0)
    outgoing_total: Float[Numbers, "#sources"] | None = parameter(at_least=0)
    reversal: Float[Numbers, ""] | None = parameter(None)
    synapse: AbstractSynapse | None = None
    short_term: AbstractShortTerm | None = None
    stepwise: bool = eqx.field(static=True, default=False)

    def check(self) -> None:
        wiring = self.wiring
        shared = wiring.kernels is not None
        if shared and self.outgoing_total is not None:
            raise InputError("Shared kernels have no outgoing total. Use incoming_total.")
        if wiring.lags > 1 and self.outgoing_total is not None:
            raise InputError("With several delays there is no outgoing total. Use incoming_total.")
        allowed = {
            "tau": [()],
            "reversal": [()],
            "plasticity": [()],
            "incoming_total": [(), (wiring.width if shared else wiring.n_targets,)],
            "outgoing_total": [(), (wiring.n_sources,)],
        }
        for name, shapes in allowed.items():
            if (value := getattr(self, name)) is not None and value.shape not in shapes:
                choices = " or ".join(map(str, shapes))
                raise InputError(f"{name} must have shape {choices}, not {value.shape}.")

    @property
    def active_rule(self) -> AbstractRule | None:
        """The rule, unless the projection is frozen."""
        return None if self.frozen else self.rule

    @property
    def delays(self) -> tuple[float, ...]:
        return self.delay if isinstance(self.delay, tuple) else (self.delay,)

    @property
    def filter(self) -> AbstractSynapse | None:
        """What makes a current of its spikes, or None for voltage jumps."""
        if self.tau is None:
            return self.synapse
        return Current(self.tau) if self.reversal is None else Conductance(self.tau, self.reversal)

    def normalised(self) -> Float[Array, " weights"]:
        """The weights, rescaled to their incoming or outgoing totals."""
        rows, layout = Rows(self.wiring), self.wiring.weights
        weight = layout.pack(jnp.asarray(self.weight)).reshape(layout.shape)
        if self.incoming_total is not None and self.wiring.kernels is not None:
            weight *= scale_to(self.incoming_total, weight.sum(0))
        elif self.incoming_total is not None:
            weight *= rows.from_targets(scale_to(self.incoming_total, rows.sum_to_targets(weight)))
        elif self.outgoing_total is not None:
            weight *= rows.from_sources(scale_to(self.outgoing_total, rows.sum_to_sources(weight)))
        return layout.unpack(weight.ravel())


class SignedSynapses(Synapses):
    """Synapses whose weights have their own signs."""

    weight: Float[Numbers, " weights"] = parameter()


def scale_to(total: ArrayLike, present_sum: Float[Array, "..."]) -> Float[Array, "..."]:
    """The factor that brings weights to a total. Weights that are all 0 stay so."""
    usable = present_sum > 0
    return jnp.where(usable, total / jnp.where(usable, present_sum, 1), 1)


def indexed(wiring: Wiring) -> Wiring:
    with jax.ensure_compile_time_eval():
        return wiring.indexed()


def _sliced(name: str, population: AbstractPopulation) -> tuple[int, ...]:
    if (units := units_of(name, population.size)) is None:
        return population.shape
    span = Span((len(units),))
    span.first = units.start
    return span


def _delays(given: Any, wiring: Wiring, n_sources: int) -> tuple[tuple[float, ...], Any]:
    """The different delays in order and, if there are several, the index of each synapse's."""
    given = given(wiring.weights.size) if callable(given) else given
    if is_traced(given):
        raise InputError("Delays are whole steps, so they cannot be traced. Pass plain numbers.")
    if not np.ndim(given):
        check_time(given, "delay")
        return (float(given),), None
    if wiring.kernels is not None:
        raise InputError("Shared kernels take one delay.")
    each = np.asarray(_per_synapse(np.asarray(as_numbers(given, "delay", "ms")), wiring, "delay"))
    if not 0 <= each.min() <= each.max() < np.inf:
        raise InputError("Each delay must be a finite number of ms, at least 0.")
    import pandas as pd

    # Hashing finds the few different values without sorting them all.
    which, values = pd.factorize(each)
    delays, merged = np.unique(
        [round(float(str(x)), 6) for x in values[: 8 * _MAX_DELAYS]], return_inverse=True
    )
    if len(delays) > min(_MAX_DELAYS, _MAX_GROUPS // n_sources) or len(values) > len(merged):
        raise InputError(
            f"It has {len(values):,} different delays. The most is {_MAX_DELAYS:,}, and "
            f"{_MAX_GROUPS:,} over the number of sources. Round them to whole steps of dt."
        )
    return tuple(delays.tolist()), merged.astype("uint16")[which] if len(delays) > 1 else None


def _rewired(wiring: Wiring, shapes: Any, sizes: tuple[int, int], lags: int, lag: Any) -> Wiring:
    """The same synapses, between the whole populations and grouped by their delays."""
    sources, targets = wiring.pairs(np)
    sources += getattr(shapes[0], "first", 0)
    targets += getattr(shapes[1], "first", 0)
    if lag is not None:
        sources *= lags
        sources += lag
    return Wiring.of_pairs(sources, targets, sizes, lags)


def _without_diagonal(weight: Float[Array, "_ _"], offset: int) -> Float[Array, "_ _"]:
    dropped = Fault(
        (jnp if is_traced(weight) else np).diagonal(weight, -offset) != 0,
        "The weight matrix has a diagonal, but no neuron connects to itself",
        "Keep it with connectivity=AllToAll(self_connections=True), or set it to 0.",
        error=InputError,
    )
    return diagnose([dropped]).enforce(weight)


def _per_synapse(weight: Any, wiring: Wiring, name: str) -> Float[Array, " weights"]:
    count, dense = wiring.weights.size, (wiring.n_targets, wiring.n_sources)
    if wiring.kernels is not None:
        dense = (wiring.width, *(wiring.kernel_shape or ()))
    if weight is None or weight.shape not in ((), (count,), dense):
        raise InputError(
            f"Its {name} must be one number, {count} values, or an array of shape {dense}, "
            f"but has shape {getattr(weight, 'shape', None)}."
        )
    if weight.shape == dense:
        return weight[wiring.pairs(np)[::-1]] if name == "delay" else _from_dense(weight, wiring)
    return (jnp if is_traced(weight) else np).broadcast_to(weight, count)  # pyright: ignore[reportReturnType]


@jax.jit
def _from_dense(weight: Array, wiring: Wiring) -> Float[Array, " weights"]:
    if wiring.kernels is not None:
        return wiring.kernels.unpack(weight.reshape(wiring.width, -1).T.ravel())
    sources, targets = wiring.pairs()
    return weight[targets, sources]
