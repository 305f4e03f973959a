"""Projections: as users describe them. `wired` has what they become in a circuit."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from pcdyn.core.errors import InputError, unknown
from pcdyn.core.faults import is_traced
from pcdyn.core.parameters import as_floats
from pcdyn.core.slices import population_of, units_of
from pcdyn.spiking.connectivity import (
    AbstractConnectivity,
    AllToAll,
    Edges,
    Mask,
    Shape,
    SliceShape,
    first_unit,
    is_sparse,
    slice_offset,
)
from pcdyn.spiking.neuron_checks import check_time
from pcdyn.spiking.neurons import AbstractNeuron, AbstractPopulation
from pcdyn.spiking.per_synapse import (
    Delays,
    delays_per_synapse,
    drawn,
    refuse_diagonal,
    same_both_ways,
    weights_per_synapse,
)
from pcdyn.spiking.placement import array_parameters, over_whole_populations
from pcdyn.spiking.random_connectivity import Random
from pcdyn.spiking.rules import AbstractRule
from pcdyn.spiking.synapses import (
    AbstractShortTerm,
    AbstractSynapse,
    Conductance,
    Current,
    Stepwise,
)
from pcdyn.spiking.wired import SignedSynapses, Synapses
from pcdyn.spiking.wiring import Wiring

SynapseName = Literal["current", "conductance", "jump", "gap", "graded"]

_DEFAULT_TAU_MS = 2.0
_CONTINUOUS = ("gap", "graded")
_KINDS = ("current", "conductance", "jump", *_CONTINUOUS)


@dataclass(frozen=True, eq=False)
class Projection:
    """Synapses from one population to another.

    Args:
        source: The name of the presynaptic population, or a slice such as "cells[:800]".
        target: The same for the postsynaptic population.
        weight: The first weights, as magnitudes: one number, a [target, source] matrix, one value
            per synapse, or a function from the number of weights to that many values. A SciPy
            sparse matrix is also the default connectivity.
        sign: 1 to excite, or -1 to inhibit. With None, weights have their own signs.
        connectivity: `AllToAll`, `OneToOne`, `Edges`, `Random`, `FixedInDegree`, `FixedTotal`,
            `ReceptiveField`, or a [target, source] mask, Boolean or sparse.
        synapse: "current" adds weight × a decaying trace of the spikes to the target's current.
            "conductance" adds g (reversal − v), where a spike adds its weight to g. "jump" moves
            the potential at once. "gap" adds weight × (v_source − v_target), and "graded" adds
            weight × the source's `output`. Or give your own `AbstractSynapse`, or a `Stepwise`
            kind. By default, jumps onto `LIF` cells and currents onto others.
        port: Where it enters a target that has `ports`. By default, at the first.
        tau: The time constant of a current or a conductance, in ms. By default 2. One
            number, or one for each target.
        reversal: The reversal potential of a conductance, in the same forms.
        delay: Extra time that spikes travel, in ms and in whole steps, in any form that `weight`
            takes. Without it, a neuron's spike acts in the next step. The rule sees a spike when
            it arrives.
        short_term: Short-term plasticity, such as `TsodyksMarkram`. It goes on under `freeze`.
        rule: The plasticity rule, if any.
        modulator: The name of a modulator that scales the rule's changes.
        plasticity: A constant factor on the rule's changes, in any form that its parameters take.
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
    synapse: SynapseName | AbstractSynapse | Stepwise | None = None
    port: str | None = None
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
        if self._kind in _CONTINUOUS:
            self._check_continuous()

    def _check_continuous(self) -> None:
        if self._kind == "gap" and self.sign != 1:
            raise InputError("A gap junction is a conductance, and has no sign.")
        has_delay = callable(self.delay) or np.ndim(self.delay) > 0 or self.delay != 0
        if has_delay or self.short_term is not None or self.tau is not None:
            raise InputError(
                f'A "{self._kind}" synapse carries no spikes, and acts at once. It takes no delay, '
                "tau or short_term."
            )

    def _check_learning(self) -> None:
        if not isinstance(self.rule, AbstractRule | None):
            raise InputError(f"rule must be a rule, such as PCL(...), not {self.rule!r}.")
        if is_sparse(self.plasticity):
            raise InputError("plasticity cannot be a sparse matrix. Give a value for each synapse.")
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
        kind = self._kind or target.synapse
        dynamics = self._dynamics(kind)

        sizes = (source.size, target.size)
        is_sliced = any(isinstance(shape, SliceShape) for shape in shapes)
        if is_sliced:
            widen = partial(over_whole_populations, wiring=wiring, slices=shapes, sizes=sizes)
            dynamics = dynamics.widened(widen)

        # So far, neurons count from the start of their slices, as in the user's arrays.
        with jax.ensure_compile_time_eval():
            delays = delays_per_synapse(self.delay, wiring, source.size)
            has_several_delays = delays.of_synapse is not None
            if has_several_delays or is_sliced:
                wiring = _rewired(wiring, shapes, sizes, delays)

        # Grouping by delay has shuffled the synapses. The user needs their old order only to match
        # a list of pairs, of delays or of a rule's parameters.
        has_lists = isinstance(self._recipe, Edges) or bool(array_parameters(dynamics))
        if has_several_delays and callable(self.delay) and not has_lists:
            wiring, weight = wiring.in_stored_order(weight)

        synapses_class = SignedSynapses if self.sign is None else Synapses
        synapses = synapses_class(
            source=population_of(self.source),
            target=population_of(self.target),
            sign=None if self.sign is None else int(self.sign),
            delay=delays.distinct if has_several_delays else delays.distinct[0],
            modulator=self.modulator,
            frozen=False,
            wiring=wiring,
            weight=weight,
            incoming_total=as_floats(self._incoming_total(wiring)),
            outgoing_total=self.outgoing_total,
            stepwise=isinstance(self.synapse, Stepwise),
            continuous=kind if isinstance(kind, str) and kind in _CONTINUOUS else None,
            port=self.port,
            **dynamics._asdict(),
        )
        return synapses.indexed()

    def _dynamics(self, kind: str | AbstractSynapse) -> "_Dynamics":
        return _Dynamics(
            tau=as_floats(self._time_constant(kind)),
            reversal=as_floats(self.reversal),
            synapse=kind if isinstance(kind, AbstractSynapse) else None,
            short_term=self.short_term,
            rule=self.rule,
            plasticity=None if self.rule is None else as_floats(self.plasticity),
        )

    @property
    def _recipe(self) -> AbstractConnectivity:
        if is_sparse(self.weight) and isinstance(self.connectivity, AllToAll):
            return Mask(self.weight)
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
        is_symmetric = isinstance(self._recipe, Random) and self._recipe.symmetric
        if is_symmetric and callable(self.weight):
            weight = same_both_ways(weights_per_synapse(weight, wiring), wiring)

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


class _Dynamics(NamedTuple):
    """The fields of `Synapses` whose parameters may have an entry for each source or target."""

    tau: Any
    reversal: Any
    synapse: AbstractSynapse | None
    short_term: AbstractShortTerm | None
    rule: AbstractRule | None
    plasticity: Any

    def widened(self, widen: Callable[[Any], Any]) -> "_Dynamics":
        """A copy in which each has passed through `over_whole_populations`."""
        return _Dynamics(
            # A number alone does not show that it belongs to the targets, but its kind does.
            tau=None if self.tau is None else widen(Current(self.tau)).tau,
            reversal=None
            if self.reversal is None
            else widen(Conductance(1, self.reversal)).reversal,
            synapse=widen(self.synapse),
            short_term=widen(self.short_term),
            rule=widen(self.rule),
            plasticity=widen(self.plasticity),
        )


def _shape_of(name: str, population: AbstractPopulation) -> Shape:
    """The shape of the population, or of the slice of it that `name` has, as "cells[:800]" does."""
    units = units_of(name, population.size)
    return population.shape if units is None else SliceShape.of(units, population.shape)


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
