"""Projections: as users describe them (`Projection`), and wired into a circuit (`Synapses`)."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from pcdyn.core.errors import InputError, unknown
from pcdyn.core.faults import is_traced
from pcdyn.core.parameters import Component, Numbers, as_floats, parameter
from pcdyn.core.slices import population_of, units_of
from pcdyn.spiking.connectivity import (
    AbstractConnectivity,
    AllToAll,
    Edges,
    Mask,
    Shape,
    SliceShape,
    first_unit,
    slice_offset,
)
from pcdyn.spiking.neurons import AbstractNeuron, AbstractPopulation, check_time
from pcdyn.spiking.per_synapse import (
    Delays,
    delays_per_synapse,
    drawn,
    refuse_diagonal,
    weights_per_synapse,
)
from pcdyn.spiking.rules import AbstractRule
from pcdyn.spiking.synapses import (
    AbstractShortTerm,
    AbstractSynapse,
    Conductance,
    Current,
    Stepwise,
)
from pcdyn.spiking.wiring import Rows, Wiring

_DEFAULT_TAU_MS = 2.0
_KINDS = ("current", "conductance", "jump")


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
        self._check_synapse()
        self._check_learning()
        if not callable(self.delay) and np.ndim(self.delay) == 0:
            check_time(self.delay, "delay")

    def _check_synapse(self) -> None:
        # The type is tested first, since an array cannot be compared with each choice.
        is_scalar = isinstance(self.sign, int | float | np.number | None)
        if not (is_scalar and self.sign in (1, -1, None)):
            raise InputError(f"A projection's sign must be 1, -1 or None, not {self.sign!r}.")
        if not isinstance(self._kind, AbstractSynapse | None) and self._kind not in _KINDS:
            raise unknown("synapse", self._kind, _KINDS)

        is_conductance = self._kind == "conductance"
        has_reversal = self.reversal is not None
        if is_conductance != has_reversal:
            raise InputError('Give synapse="conductance" and reversal=... together.')
        if is_conductance and self.sign != 1:
            raise InputError("A conductance has no sign. It inhibits through a low reversal.")

        if not isinstance(self.short_term, AbstractShortTerm | None):
            raise InputError(
                f"short_term must be like TsodyksMarkram(...), not {self.short_term!r}."
            )

    def _check_learning(self) -> None:
        if not isinstance(self.rule, AbstractRule | None):
            raise InputError(f"rule must be a rule, such as PCL(...), not {self.rule!r}.")
        is_scaled = is_traced(self.plasticity) or np.any(self.plasticity != 1)
        if self.rule is None and (self.modulator is not None or is_scaled):
            raise InputError("modulator and plasticity scale a rule, but this projection has none.")

        choices = (self.incoming_total, self.incoming_mean, self.outgoing_total)
        totals = [total for total in choices if total is not None]
        if len(totals) > 1:
            raise InputError("Give only one of incoming_total, incoming_mean and outgoing_total.")
        if self.plasticity is None:
            raise InputError("A projection's plasticity must be a number, not None.")
        if self.sign is None and totals:
            raise InputError("Weights of both signs have no total to restore. Give a sign.")

    @property
    def _kind(self) -> str | AbstractSynapse | None:
        """The kind of synapse, whether or not it is wrapped in `Stepwise`."""
        return self.synapse.kind if isinstance(self.synapse, Stepwise) else self.synapse

    def connect(self, name: str, source: AbstractPopulation, target: AbstractNeuron) -> "Synapses":
        """Wire it between its two populations."""
        shapes = (_shape_of(self.source, source), _shape_of(self.target, target))

        # A circuit may be built under `jit`, with traced weights. Which synapses exist is worked
        # out in NumPy all the same, so its arrays must stay concrete.
        with jax.ensure_compile_time_eval():
            wiring = self._recipe.wire(*shapes, self._is_recurrent, name)
        weight = self._first_weights(wiring, shapes)

        # So far, neurons count from the start of their slices, as in the user's arrays.
        with jax.ensure_compile_time_eval():
            delays = delays_per_synapse(self.delay, wiring, source.size)
            has_several_delays = delays.of_synapse is not None
            if has_several_delays or any(isinstance(shape, SliceShape) for shape in shapes):
                wiring = _rewired(wiring, shapes, (source.size, target.size), delays)

        # Grouping by delay has shuffled the synapses. The user needs their old order only to match
        # a list of pairs or of delays.
        if has_several_delays and callable(self.delay) and not isinstance(self._recipe, Edges):
            wiring, weight = wiring.in_stored_order(weight)

        incoming_total = self._incoming_total(wiring)
        kind = self._kind or target.synapse
        tau = self._time_constant(kind)
        if self.rule is not None:
            with jax.ensure_compile_time_eval():
                wiring = wiring.indexed()

        synapses_class = SignedSynapses if self.sign is None else Synapses
        return synapses_class(
            source=population_of(self.source),
            target=population_of(self.target),
            sign=None if self.sign is None else int(self.sign),
            delay=delays.distinct if has_several_delays else delays.distinct[0],
            modulator=self.modulator,
            frozen=False,
            wiring=wiring,
            rule=self.rule,
            weight=weight,
            tau=as_floats(tau),
            plasticity=None if self.rule is None else as_floats(self.plasticity),
            incoming_total=as_floats(incoming_total),
            outgoing_total=self.outgoing_total,
            reversal=as_floats(self.reversal),
            synapse=kind if isinstance(kind, AbstractSynapse) else None,
            short_term=self.short_term,
            stepwise=isinstance(self.synapse, Stepwise),
        )

    @property
    def _recipe(self) -> AbstractConnectivity:
        if isinstance(self.connectivity, AbstractConnectivity):
            return self.connectivity
        return Mask(self.connectivity)

    @property
    def _is_recurrent(self) -> bool:
        return population_of(self.source) == population_of(self.target)

    def _first_weights(
        self, wiring: Wiring, shapes: tuple[Shape, Shape]
    ) -> Float[Array, " weights"]:
        weight = as_floats(drawn(self.weight, wiring), "weight")

        drops_diagonal = self._is_recurrent and self._recipe == AllToAll(self_connections=False)
        if drops_diagonal and np.ndim(weight) == 2:
            weight = refuse_diagonal(weight, slice_offset(*shapes))
        if self.sign is not None and not is_traced(weight) and np.any(np.asarray(weight) < 0):
            raise InputError("weight must be at least 0. Inhibit with sign=-1, or give sign=None.")
        return weights_per_synapse(weight, wiring)

    def _incoming_total(self, wiring: Wiring) -> ArrayLike | None:
        """`incoming_total`, or the total for each target that `incoming_mean` amounts to."""
        if self.incoming_mean is None:
            return self.incoming_total

        with jax.ensure_compile_time_eval():
            mean = as_floats(self.incoming_mean)
        if mean.ndim:
            raise InputError("incoming_mean must be one number. Use incoming_total for more.")
        if not is_traced(mean):
            mean = float(mean)
        return mean * wiring.fan_in()

    def _time_constant(self, kind: str | AbstractSynapse) -> ArrayLike | None:
        """The `tau` of a current or a conductance. Other kinds of synapse take none."""
        if kind in ("current", "conductance"):
            return _DEFAULT_TAU_MS if self.tau is None else self.tau
        if self.tau is None:
            return None
        if kind == "jump":
            raise InputError('Voltage jumps have no tau. Add synapse="current", or leave tau out.')
        raise InputError(f"{type(kind).__name__} has its own time constants. Leave tau out.")


def _shape_of(name: str, population: AbstractPopulation) -> Shape:
    """The shape of the population, or of the slice of it that `name` has, as "cells[:800]" does."""
    units = units_of(name, population.size)
    return population.shape if units is None else SliceShape.of(units)


def _rewired(
    wiring: Wiring, shapes: tuple[Shape, Shape], sizes: tuple[int, int], delays: Delays
) -> Wiring:
    """The same synapses, between the whole populations of these `sizes`, and grouped by delay."""
    # The arrays are changed in place, since they may take gigabytes.
    sources, targets = wiring.pairs(np)
    sources += first_unit(shapes[0])
    targets += first_unit(shapes[1])

    lags = len(delays.distinct)
    if delays.of_synapse is not None:  # Each source becomes its group, as `Wiring` numbers them.
        sources *= lags
        sources += delays.of_synapse
    return Wiring.of_pairs(sources, targets, sizes, lags)


class Synapses(Component):
    """A projection inside a circuit, with one weight per synapse or per entry of a shared kernel.

    `Projection` describes the fields. With several delays, `delay` lists them in order. The kind of
    synapse is a user's own if there is a `synapse`, a conductance if there is a `reversal`, a
    current if there is only a `tau`, and otherwise a voltage jump.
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
        is_shared = wiring.kernels is not None
        if is_shared and self.outgoing_total is not None:
            raise InputError("Shared kernels have no outgoing total. Use incoming_total.")
        if wiring.lags > 1 and self.outgoing_total is not None:
            raise InputError("With several delays there is no outgoing total. Use incoming_total.")

        n_incoming_totals = wiring.width if is_shared else wiring.n_targets
        allowed_shapes = {
            "tau": [()],
            "reversal": [()],
            "plasticity": [()],
            "incoming_total": [(), (n_incoming_totals,)],
            "outgoing_total": [(), (wiring.n_sources,)],
        }
        for name, shapes in allowed_shapes.items():
            value = getattr(self, name)
            if value is not None and value.shape not in shapes:
                choices = " or ".join(map(str, shapes))
                raise InputError(f"{name} must have shape {choices}, not {value.shape}.")

    @property
    def active_rule(self) -> AbstractRule | None:
        """The rule, unless the projection is frozen."""
        return None if self.frozen else self.rule

    @property
    def delays(self) -> tuple[float, ...]:
        """The different delays in ms, from the shortest, even if there is only one."""
        return self.delay if isinstance(self.delay, tuple) else (self.delay,)

    @property
    def filter(self) -> AbstractSynapse | None:
        """What makes a current of its spikes, or None for voltage jumps."""
        if self.tau is None:
            return self.synapse
        if self.reversal is None:
            return Current(self.tau)
        return Conductance(self.tau, self.reversal)

    def normalised(self) -> Float[Array, " weights"]:
        """The weights, rescaled to their incoming or outgoing totals."""
        rows = Rows(self.wiring)
        layout = self.wiring.weights
        weight = layout.pack(jnp.asarray(self.weight)).reshape(layout.shape)

        if self.incoming_total is not None and self.wiring.kernels is not None:
            weight *= scale_to(self.incoming_total, weight.sum(axis=0))  # A column is a kernel.
        elif self.incoming_total is not None:
            factors = scale_to(self.incoming_total, rows.sum_to_targets(weight))
            weight *= rows.from_targets(factors)
        elif self.outgoing_total is not None:
            factors = scale_to(self.outgoing_total, rows.sum_to_sources(weight))
            weight *= rows.from_sources(factors)
        return layout.unpack(weight.ravel())


class SignedSynapses(Synapses):
    """Synapses whose weights have their own signs, and so may be below 0."""

    weight: Float[Numbers, " weights"] = parameter()


def scale_to(total: ArrayLike, present_sum: Float[Array, "..."]) -> Float[Array, "..."]:
    """The factor that brings weights to a total. Weights that are all 0 stay so."""
    is_positive = present_sum > 0
    divisor = jnp.where(is_positive, present_sum, 1)  # Dividing by 0 would make the gradient NaN.
    return jnp.where(is_positive, total / divisor, 1)
