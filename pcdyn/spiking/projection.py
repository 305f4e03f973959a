"""Projections: as users describe them, and wired into a circuit."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from pcdyn.core.errors import InputError, unknown
from pcdyn.core.faults import Fault, diagnose, is_traced
from pcdyn.core.parameters import Component, Numbers, as_floats, parameter
from pcdyn.spiking.connectivity import AbstractConnectivity, AllToAll, Mask
from pcdyn.spiking.neurons import AbstractNeuron, AbstractPopulation, check_time
from pcdyn.spiking.rules import AbstractRule
from pcdyn.spiking.wiring import Wiring

_USUAL_TAU = 2.0


@dataclass(frozen=True, eq=False)
class Projection:
    """Synapses from one population to another.

    Args:
        source: The name of the presynaptic population.
        target: The name of the postsynaptic population.
        weight: The first weights, as magnitudes: one number, a dense [target, source] matrix,
            one value per synapse, or a function from the number of weights to that many values.
        sign: 1 to excite, or -1 to inhibit.
        connectivity: `AllToAll`, `Edges`, `Random`, `ReceptiveField`, or a Boolean
            [target, source] mask.
        synapse: "current" adds weight × a decaying trace of the spikes to the target's current.
            "jump" moves its potential at once. By default, currents onto `Izhikevich` cells and
            jumps onto `LIF` cells.
        tau: The time constant of a current synapse, in ms. By default 2.
        delay: Extra time that spikes travel, in ms and in whole steps. Without it, a neuron's
            spike acts in the next step. The rule sees a spike when it arrives.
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
    sign: int = 1
    connectivity: Any = field(default_factory=AllToAll)
    synapse: Literal["current", "jump"] | None = None
    tau: ArrayLike | None = None
    delay: float = 0.0
    rule: AbstractRule | None = None
    modulator: str | None = None
    plasticity: ArrayLike = 1.0
    incoming_total: Any = None
    incoming_mean: ArrayLike | None = None
    outgoing_total: Any = None

    def __post_init__(self) -> None:
        if not (isinstance(self.source, str) and isinstance(self.target, str)):
            raise InputError("A projection's source and target are the names of populations.")
        if not isinstance(self.sign, int | float | np.number) or self.sign not in (1, -1):
            raise InputError(f"A projection's sign must be 1 or -1, not {self.sign!r}.")
        if self.synapse not in (None, "current", "jump"):
            raise unknown("synapse", self.synapse, ("current", "jump"))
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
        check_time(self.delay, "delay")

    def connect(self, name: str, source: AbstractPopulation, target: AbstractNeuron) -> "Synapses":
        """Wire it between its two populations."""
        recipe = self.connectivity
        if not isinstance(recipe, AbstractConnectivity):
            recipe = Mask(recipe)
        with jax.ensure_compile_time_eval():
            wiring = recipe.wire(source.shape, target.shape, self.source == self.target, name)
        weight = self.weight(wiring.weights.size) if callable(self.weight) else self.weight
        weight = as_floats(weight, "weight")
        if recipe == AllToAll() and self.source == self.target and np.ndim(weight) == 2:
            weight = _without_diagonal(weight)
        incoming_total = self.incoming_total
        if self.incoming_mean is not None:
            with jax.ensure_compile_time_eval():
                mean = as_floats(self.incoming_mean)
            if mean.ndim:
                raise InputError("incoming_mean must be one number. Use incoming_total for more.")
            incoming_total = (mean if is_traced(mean) else float(mean)) * wiring.fan_in()
        tau = self.tau
        if (self.synapse or target.synapse) == "current":
            tau = _USUAL_TAU if tau is None else tau
        elif tau is not None:
            raise InputError('Voltage jumps have no tau. Add synapse="current", or leave tau out.')
        return Synapses(
            source=self.source,
            target=self.target,
            sign=int(self.sign),
            delay=float(self.delay),
            modulator=self.modulator,
            frozen=False,
            wiring=wiring,
            rule=self.rule,
            weight=_per_synapse(weight, wiring),
            tau=as_floats(tau),
            plasticity=as_floats(self.plasticity if self.rule else None),
            incoming_total=as_floats(incoming_total),
            outgoing_total=self.outgoing_total,
        )


class Synapses(Component):
    """A projection inside a circuit, with one weight per synapse or per entry of a shared kernel.

    `Projection` describes the fields. `tau` is None for voltage jumps.
    """

    source: str = eqx.field(static=True)
    target: str = eqx.field(static=True)
    sign: int = eqx.field(static=True)
    delay: float = eqx.field(static=True)
    modulator: str | None = eqx.field(static=True)
    frozen: bool = eqx.field(static=True)
    wiring: Wiring = eqx.field(repr=False)
    rule: AbstractRule | None
    weight: Float[Numbers, " weights"] = parameter(at_least=0)
    tau: Float[Numbers, ""] | None = parameter(above=0)
    plasticity: Float[Numbers, ""] | None = parameter()
    incoming_total: Float[Numbers, "#targets"] | None = parameter(at_least=0)
    outgoing_total: Float[Numbers, "#sources"] | None = parameter(at_least=0)

    def check(self) -> None:
        wiring = self.wiring
        shared = wiring.kernels is not None
        if shared and self.outgoing_total is not None:
            raise InputError("Shared kernels have no outgoing total. Use incoming_total.")
        allowed = {
            "tau": [()],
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


def _without_diagonal(weight: Float[Array, "cells cells"]) -> Float[Array, "cells cells"]:
    dropped = Fault(
        (jnp if is_traced(weight) else np).diagonal(weight) != 0,
        "The weight matrix has a diagonal, but no neuron connects to itself",
        "Keep it with connectivity=AllToAll(self_connections=True), or set it to 0.",
        error=InputError,
    )
    return diagnose([dropped]).enforce(weight)


def _per_synapse(weight: Any, wiring: Wiring) -> Float[Array, " weights"]:
    count, dense = wiring.weights.size, (wiring.n_targets, wiring.n_sources)
    if wiring.kernels is not None:
        dense = (wiring.width, *(wiring.kernel_shape or ()))
    if weight is None or weight.shape not in ((), (count,), dense):
        raise InputError(
            f"Its weight must be one number, {count} values, or an array of shape {dense}, "
            f"but has shape {getattr(weight, 'shape', None)}."
        )
    if weight.shape == dense:
        return _from_dense(weight, wiring)
    return (jnp if is_traced(weight) else np).broadcast_to(weight, count)  # pyright: ignore[reportReturnType]


@jax.jit
def _from_dense(weight: Array, wiring: Wiring) -> Float[Array, " weights"]:
    if wiring.kernels is not None:
        return wiring.kernels.unpack(weight.reshape(wiring.width, -1).T)
    sources, targets = wiring.pairs()
    return weight[targets, sources]
