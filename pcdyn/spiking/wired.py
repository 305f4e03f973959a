"""A projection as a circuit holds it, once it is wired between its two populations."""

from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from pcdyn.core.errors import InputError
from pcdyn.core.parameters import Component, Numbers, parameter
from pcdyn.spiking.elementwise import depends_on_argument
from pcdyn.spiking.placement import array_parameters, owners_of, with_single_numbers
from pcdyn.spiking.rules import AbstractRule, PerSynapse
from pcdyn.spiking.synapses import AbstractShortTerm, AbstractSynapse, Conductance, Current
from pcdyn.spiking.wiring import Rows, Wiring


class Synapses(Component):
    """A projection inside a circuit, with one weight per synapse or per entry of a shared kernel.

    `Projection` describes the fields. With several delays, `delay` lists them in order. The kind of
    synapse is `continuous` if that is set, a user's own if there is a `synapse`, a conductance if
    there is a `reversal`, a current if there is only a `tau`, and otherwise a voltage jump.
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
    tau: Float[Numbers, "#targets"] | None = parameter(above=0)
    plasticity: PerSynapse | None = parameter()
    incoming_total: Float[Numbers, "#targets"] | None = parameter(at_least=0)
    outgoing_total: Float[Numbers, "#sources"] | None = parameter(at_least=0)
    reversal: Float[Numbers, "#targets"] | None = parameter(None)
    synapse: AbstractSynapse | None = None
    short_term: AbstractShortTerm | None = None
    stepwise: bool = eqx.field(static=True, default=False)
    continuous: Literal["gap", "graded"] | None = eqx.field(static=True, default=None)
    port: str | None = eqx.field(static=True, default=None)

    def check(self) -> None:
        wiring = self.wiring
        is_shared = wiring.kernels is not None
        if is_shared and self.outgoing_total is not None:
            raise InputError("Shared kernels have no outgoing total. Use incoming_total.")
        if wiring.lags > 1 and self.outgoing_total is not None:
            raise InputError("With several delays there is no outgoing total. Use incoming_total.")

        n_incoming_totals = wiring.width if is_shared else wiring.n_targets
        allowed_shapes = {
            "incoming_total": [(), (n_incoming_totals,)],
            "outgoing_total": [(), (wiring.n_sources,)],
        }
        for name, shapes in allowed_shapes.items():
            value = getattr(self, name)
            if value is not None and value.shape not in shapes:
                choices = " or ".join(map(str, shapes))
                raise InputError(f"{name} must have shape {choices}, not {value.shape}.")
        self._check_arrays()

    def _check_arrays(self) -> None:
        """Refuse parameters with a number of entries that the equations do not allow."""
        for part in (self.rule, self.plasticity, self.short_term):
            owners_of(part, self.wiring)
        if array_parameters((self.tau, self.reversal, self.synapse)):
            owners_of(self.filter, self.wiring)

        is_plain_current = self.tau is not None and self.reversal is None
        if is_plain_current and self.rule is not None and array_parameters(self.tau):
            raise InputError(
                "With a rule, a current takes one tau: it follows its weights through one trace of "
                "each source. Use a projection for each tau."
            )

    @property
    def makes_jumps(self) -> bool:
        """Whether its spikes move the target's potential at once."""
        return self.tau is None and self.synapse is None and self.continuous is None

    @property
    def sums_over_sources(self) -> bool:
        """Whether each step adds up what all its sources send, and not only their spikes."""
        has_gates = self.synapse is not None and self.synapse.per_source
        return has_gates or self.continuous is not None

    @property
    def is_conductance(self) -> bool:
        """Whether it has a filter whose current depends on the target's potential."""
        kind = with_single_numbers(self.filter)
        if kind is None:
            return False
        flow = dict.fromkeys(kind.time_constants(), jnp.zeros(()))
        return depends_on_argument(lambda v: kind.current(flow, v))

    @property
    def kind_name(self) -> str:
        """Its kind of synapse in a word, such as "jump" or "conductance"."""
        if self.filter is not None:
            return type(self.filter).__name__.lower()
        return self.continuous or "jump"

    def indexed(self) -> "Synapses":
        """A copy that can find the synapses onto a target, if a run will need to."""
        if self.rule is None and not self.sums_over_sources:
            return self
        with jax.ensure_compile_time_eval():
            wiring = self.wiring.indexed()
        return eqx.tree_at(lambda tree: tree.wiring, self, wiring)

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
        """What makes a current of its spikes, or None for jumps and continuous synapses."""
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
