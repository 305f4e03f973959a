"""A stage's function, traced at one place: from the scalars that it reads to its results."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.extend.core as jex
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from pcdyn.core.faults import is_traced
from pcdyn.spiking.engine.kernel.operands import Argument, Inventory, Operand, lists_of
from pcdyn.spiking.engine.step.keys import Key, Kind
from pcdyn.spiking.engine.step.stages import (
    AbstractContext,
    Emission,
    ListEntry,
    Loop,
    Role,
    Stage,
    broadcast,
)

T = TypeVar("T")


class Store(NamedTuple):
    """Where one result of a stage goes.

    Attributes:
        operand: The array.
        adds: Whether the result is added to it.
        offset: Which of the operand's entries, if it has several at a place.
        dtype: The array's type, if it is not the result's.
        keeps_largest: Whether the result is stored only if it is larger than the entry.
    """

    operand: Operand
    adds: bool = False
    offset: int = 0
    dtype: str | None = None
    keeps_largest: bool = False


class ScalarContext(AbstractContext):
    """One place of a loop.

    Attributes:
        values: The value of all that the function has read. What it asks for beyond those that were
            given is added as zeros, so a first call finds out what it reads.
    """

    def __init__(self, loop: Loop, inventory: Inventory, values: dict[Argument, Array]) -> None:
        super().__init__()
        self.loop = loop
        self.inventory = inventory
        self.values = values

    def read(self, role: Role, key: Key) -> Array:
        return self._value(Operand(role, key))

    def read_parameters(self, role: Role, parameters: T) -> T:
        def entry(leaf: Any) -> Any:
            has_entries = eqx.is_array(leaf) and leaf.ndim > 0
            return self.read(role, self.inventory.constant(leaf)) if has_entries else leaf

        return jax.tree.map(entry, parameters)

    def table(self, key: Key) -> Array:
        _, width = self.inventory.shapes[key].shape
        return self._value(Operand("step_unit" if width > 1 else "step_shared", key))

    def clock(self) -> Array:
        return self._value("step")

    def unit_number(self) -> Array:
        return self._value("target")

    def count(self) -> Array:
        spikes = self.loop.spikes
        assert spikes is not None
        if self.loop.kind == "units":  # It visits silent units too, so it must look.
            return self._value(Operand("step_unit", spikes.key, self.loop.lags[0])).astype(float)
        # Other loops visit only where a spike arrives, and a neuron has at most one in a step.
        return self._value(Operand("spike", spikes.key)) if spikes.holds_floats else jnp.ones(())

    def exists(self) -> Array:
        present = None if self.loop.wiring is None else self.loop.wiring.synapses.present
        return jnp.array(True) if present is None else self.synapse(present)

    def results(self) -> list[tuple[Store, Array]]:
        """What the function did, as values and where they go."""
        results = []
        for effect in self.effects:
            if isinstance(effect, ListEntry):
                row = Operand("list_row", effect.key)
                for column, value in enumerate(effect.columns):
                    results.append((Store(row, offset=column), _scalar(value, "int32")))
            elif isinstance(effect, Emission):
                fired = jnp.greater(effect.spike_count, 0)
                for lists in lists_of(effect.spikes):
                    is_listed = fired | effect.has_slope if lists.has_near else fired
                    flags = Operand("target", lists.key(Kind.FIRED_FLAGS))
                    results.append((Store(flags), _scalar(is_listed, bool)))
                counts = Operand("step_unit", effect.spikes.key)
                results.append((Store(counts), self._as_entry(counts, effect.spike_count)))
            else:
                operand = Operand(effect.role, effect.key)
                store = Store(operand, effect.adds, keeps_largest=effect.keeps_largest)
                results.append((store, self._as_entry(operand, effect.value)))
        return results

    def _value(self, argument: Argument) -> Array:
        if argument not in self.values:
            is_operand = isinstance(argument, Operand)
            zero = self._as_entry(argument, 0) if is_operand else jnp.zeros((), "int32")
            self.values[argument] = zero
        return self.values[argument]

    def _as_entry(self, operand: Operand, value: ArrayLike) -> Array:
        """A value in the type and shape that an operand has at one place."""
        whole = self.inventory.shapes[operand.key]
        shape = whole.shape if operand.role == "whole" else ()
        return broadcast(jnp.asarray(value, whole.dtype), shape)


def _scalar(value: ArrayLike, dtype: Any) -> Array:
    return broadcast(jnp.asarray(value, dtype), ())


class TracedStage(NamedTuple):
    """A stage's function as a jaxpr.

    Attributes:
        jaxpr: The trace.
        arguments: What each of its arguments is read from.
        constants: For each value that it closes over: the operand that holds it, or a known number.
        stores: Where each of its results goes.
    """

    jaxpr: jex.Jaxpr
    arguments: list[Argument]
    constants: list[Any]
    stores: list[Store]

    def reads(self) -> list[Argument]:
        """All that it reads: its arguments, and then the operands that it closes over."""
        return self.arguments + [x for x in self.constants if isinstance(x, Operand)]

    def operands_read(self) -> list[Operand]:
        """Those of `reads` that are arrays."""
        return [x for x in self.reads() if isinstance(x, Operand)]

    def with_tangents(self, perturbed: Collection[Key]) -> "TracedStage":
        """The stage that also carries forward the derivatives of the arrays with these keys."""
        reads = self.reads()
        perturbed_reads = {
            k: x for k, x in enumerate(reads) if isinstance(x, Operand) and x.key in perturbed
        }
        perturbed_stores = {k: x for k, x in enumerate(self.stores) if x.operand.key in perturbed}
        if not perturbed_stores:
            return self

        def values_and_tangents(values: list[Array], tangents: list[Array]) -> list[Array]:
            function = self.as_function_of(list(perturbed_reads), values)
            primals = [values[k] for k in perturbed_reads]
            results, result_tangents = jax.jvp(function, primals, tangents)
            return [*results, *(result_tangents[k] for k in perturbed_stores)]

        shapes = self.shapes_of_reads()
        traced = jax.make_jaxpr(values_and_tangents)(shapes, [shapes[k] for k in perturbed_reads])
        tangent_reads = [operand.tangent for operand in perturbed_reads.values()]
        tangent_stores = [x._replace(operand=x.operand.tangent) for x in perturbed_stores.values()]
        return TracedStage(
            traced.jaxpr, reads + tangent_reads, traced.consts, self.stores + tangent_stores
        )

    def shapes_of_reads(self) -> list[jax.ShapeDtypeStruct]:
        """The shape and type of each of `reads`."""
        pairs = zip(self.constants, self.jaxpr.constvars, strict=True)
        closed_over = [variable for x, variable in pairs if isinstance(x, Operand)]
        types: list[Any] = [variable.aval for variable in [*self.jaxpr.invars, *closed_over]]
        return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in types]

    def shape_of_result(self, number: int) -> jax.ShapeDtypeStruct:
        """The shape and type of what one of `stores` gets."""
        result: Any = self.jaxpr.outvars[number].aval
        return jax.ShapeDtypeStruct(result.shape, result.dtype)

    def as_function_of(
        self, positions: Sequence[int], values: Sequence[Array]
    ) -> Callable[..., list[Array]]:
        """The results as a function of some of `reads`, while the others keep these values."""

        def function(*chosen: Array) -> list[Array]:
            replaced = dict(zip(positions, chosen, strict=True))
            return self._evaluate([replaced.get(k, x) for k, x in enumerate(values)])

        return function

    def _evaluate(self, values: Sequence[Array]) -> list[Array]:
        """The results, given a value for each of `reads`."""
        n_arguments = len(self.arguments)
        closed_over = iter(values[n_arguments:])
        constants = [next(closed_over) if isinstance(x, Operand) else x for x in self.constants]
        return jex.jaxpr_as_fun(jex.ClosedJaxpr(self.jaxpr, constants))(*values[:n_arguments])


def trace_stage(stage: Stage, inventory: Inventory) -> TracedStage:
    """Trace a stage. The parameters that it reads are added to the inventory.

    A jaxpr needs its arguments in advance, but a stage asks for them as it goes. So its function is
    called twice: once to find out what it reads and stores, and once for the trace.
    """
    arguments: list[Argument] = []
    stores: list[Store] = []

    def find_reads_and_stores() -> list[Array]:
        context = ScalarContext(stage.loop, inventory, {})
        stage.function(context)
        stores.extend(store for store, _ in context.results())
        arguments.extend(context.values)
        return list(context.values.values())

    def function(*values: Array) -> list[Array]:
        context = ScalarContext(stage.loop, inventory, dict(zip(arguments, values, strict=True)))
        stage.function(context)
        return [value for _, value in context.results()]

    shapes = jax.eval_shape(find_reads_and_stores)
    closed = jax.make_jaxpr(function)(*shapes)
    constants = [_operand_or_number(x, inventory) for x in closed.consts]
    traced = TracedStage(closed.jaxpr, arguments, constants, stores)

    for operand in [*traced.operands_read(), *(store.operand for store in stores)]:
        inventory.check_size(operand, stage.loop)
    return traced


def _operand_or_number(constant: Any, inventory: Inventory) -> Any:
    """A parameter that a stage closes over becomes an operand, so new values need no new code.

    Stages are traced under a `jit` of the whole circuit. So its parameters are the constants that
    are tracers, and any other is a number that is fixed in the code.
    """
    if not is_traced(constant):
        return constant
    is_switch = constant.dtype == bool and constant.ndim == 0
    return Operand("switch" if is_switch else "whole", inventory.constant(constant))
