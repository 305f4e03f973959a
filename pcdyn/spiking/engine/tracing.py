"""A stage's function, traced at one place, and the source of its compiled loop."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pcdyn.core.errors import InputError
from pcdyn.core.faults import is_traced
from pcdyn.spiking.engine import frames
from pcdyn.spiking.engine.lines import Lines, Term, known, type_name
from pcdyn.spiking.engine.stages import AbstractPlace, Loop, Role, Stage, fitted
from pcdyn.spiking.engine.translate import translate

T = TypeVar("T")
TANGENT = "'"
"""Ends the key of an array's derivative."""

_INDICES = {role: role for role in ("source", "target", "synapse", "weight", "feature", "spike")}
_ROW = "((step - frame[{0} + 1]) & frame[{0} + 2]) * frame[{0} + 3]"
_INDICES |= {"shared": "0", "row": f"{_ROW} + target", "level": _ROW}
_INDICES |= {f"column {k}": f"3 * synapse + {k}" for k in range(3)}
_SOURCE = """@loops.{style}
def visit(frame, step, source, target, synapse, weight, feature, spike):
    {body}


@compiled
def stage(frame, step, thread, threads):
    low, high = loops.share(frame, thread, threads)
    loops.{loop}(visit, frame, step, low, high, np.{index})
"""


class Operand(NamedTuple):
    """An array, and the index that a stage uses it with.

    Attributes:
        role: A `Role`; "spike" in a train; "row" or "level" in this step's row of a train or a
            table, for a unit or for all; "whole" for every entry; a "column" of a list;
            "clock" or "number"; or "switch" for one Boolean that holds for the whole run. The
            source is written for a switch's value, so that what it turns off costs nothing.
        key: The array's key.
        lag: For a row, how many steps ago it was, or None if rows count from the first step.
    """

    role: str
    key: str = ""
    lag: int | None = 0


class Inventory:
    """The shapes of a run's arrays by key, and those arrays that no stage changes."""

    def __init__(self, arrays: dict[str, Any]) -> None:
        self.shapes = {key: jax.ShapeDtypeStruct(x.shape, x.dtype) for key, x in arrays.items()}
        self.constants: dict[str, Array] = {}
        self._keys: dict[int, str] = {}

    def constant(self, array: Any) -> str:
        """The key of an array that stages read."""
        key = self._keys.setdefault(id(array), f"#{len(self._keys)}")
        self.constants[key] = array
        self.shapes[key] = jax.ShapeDtypeStruct(array.shape, array.dtype)
        return key


class _OnePlace(AbstractPlace):
    """Gives the values of operands, and notes which are asked for."""

    def __init__(self, loop: Loop, inventory: Inventory, values: dict[Operand, Array]) -> None:
        super().__init__()
        self.loop, self.inventory, self.values = loop, inventory, values

    def _value(self, operand: Operand) -> Array:
        if operand not in self.values:
            dtype = self.inventory.shapes[operand.key].dtype if operand.key else "int32"
            self.values[operand] = jnp.zeros(self._shape(operand), dtype)
        return self.values[operand]

    def _shape(self, operand: Operand) -> tuple[int, ...]:
        return self.inventory.shapes[operand.key].shape if operand.role == "whole" else ()

    def read(self, role: Role, key: str) -> Array:
        return self._value(Operand(role, key))

    def pick(self, role: Role, parameters: T) -> T:
        def entry(x: Any) -> Any:
            return self.read(role, self.inventory.constant(x)) if eqx.is_array(x) and x.ndim else x

        return jax.tree.map(entry, parameters)

    def table(self, key: str) -> Array:
        return self._value(
            Operand("row" if self.inventory.shapes[key].shape[1] > 1 else "level", key, None)
        )

    def clock(self) -> Array:
        return self._value(Operand("clock"))

    def number(self) -> Array:
        return self._value(Operand("number"))

    def count(self) -> Array:
        train = self.loop.train
        assert train is not None
        if self.loop.kind == "units":
            return self._value(Operand("row", train.key, self.loop.lags[0])).astype(float)
        return self._value(Operand("spike", train.key)) if train.counted else jnp.ones(())

    def exists(self) -> Array:
        present = self.loop.wiring and self.loop.wiring.synapses.present
        return jnp.array(True) if present is None else self.pick("synapse", present)

    def written(self) -> list[tuple[Operand, bool, Array]]:
        writes = []
        for role, key, value, adds in self.writes:
            if role == "list":
                writes += [
                    (Operand(f"column {k}", key), False, jnp.asarray(x, "int32"))
                    for k, x in enumerate(value)
                ]
                continue
            if role == "train":
                writes.append((Operand("target", f"{key.key} flags"), False, jnp.greater(value, 0)))
                role, key = "row", key.key
            value = jnp.asarray(value, self.inventory.shapes[key].dtype)
            writes.append((Operand(role, key), adds, value))
        return [(x, adds, fitted(value, self._shape(x))) for x, adds, value in writes]


class Traced:
    """A stage's function as a jaxpr from what it reads to what it writes.

    Attributes:
        reads: An operand for each of the jaxpr's arguments.
        writes: One for each of its results, and whether that is added to it.
    """

    reads: list[Operand]
    writes: list[tuple[Operand, bool]]
    shapes: list[jax.ShapeDtypeStruct]

    def __init__(self, stage: Stage, inventory: Inventory) -> None:
        def run(values: dict[Operand, Array]) -> list[Array]:
            stage.function(place := _OnePlace(stage.loop, inventory, values))
            writes = place.written()
            self.reads, self.writes = list(values), [(operand, adds) for operand, adds, _ in writes]
            self.shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in values.values()]
            return [value for *_, value in writes]

        jax.eval_shape(lambda: run({}))  # This finds what it reads.
        traced = jax.make_jaxpr(lambda *x: run(dict(zip(self.reads, x, strict=True))))(*self.shapes)
        # The parameters that it closes over become arguments, so new values need no new code.
        self.jaxpr, self.consts = traced.jaxpr, [None if is_traced(x) else x for x in traced.consts]
        closed_over: list[Any] = [x for x in traced.consts if is_traced(x)]
        for x in closed_over:
            is_switch = x.dtype == bool and not x.ndim
            self.reads.append(Operand("switch" if is_switch else "whole", inventory.constant(x)))
            self.shapes.append(jax.ShapeDtypeStruct(x.shape, x.dtype))
        for operand in [*self.reads, *(x for x, _ in self.writes)]:
            if operand.key in inventory.shapes:
                _check_size(operand, inventory.shapes[operand.key].shape, stage.loop)

    def translate(self, active: Collection[str]) -> "Body":
        """The function, with derivatives of the arrays whose keys are `active`."""
        reads, shapes, writes = list(self.reads), list(self.shapes), list(self.writes)
        moving = [k for k, x in enumerate(reads) if x.key in active]
        moved = [k for k, (x, _) in enumerate(writes) if x.key in active]

        def both(*args: Array) -> list[Array]:
            def varied(*values: Array) -> list[Array]:
                changed = dict(zip(moving, values, strict=True))
                return self._call(
                    [changed.get(k, x) for k, x in enumerate(args[: len(self.reads)])]
                )

            results, slopes = jax.jvp(
                varied, tuple(args[k] for k in moving), args[len(self.reads) :]
            )
            return [*results, *(slopes[k] for k in moved)]

        if not moved:
            consts, args = self._split(range(len(reads)))
            return Body(
                self.jaxpr,
                self.consts,
                [reads[k] for k in args],
                [reads[k] for k in consts],
                writes,
            )
        reads += [reads[k]._replace(key=reads[k].key + TANGENT) for k in moving]
        writes += [
            (writes[k][0]._replace(key=writes[k][0].key + TANGENT), writes[k][1]) for k in moved
        ]
        traced = jax.make_jaxpr(both)(*shapes, *(shapes[k] for k in moving))
        return Body(traced.jaxpr, traced.consts, reads, [], writes)

    def _split(self, values: Any) -> tuple[Any, Any]:
        count = len(self.jaxpr.invars)
        return values[count:], values[:count]

    def _call(self, values: list[Array]) -> list[Array]:
        closed, args = self._split(values)
        remaining = iter(closed)
        consts = [next(remaining) if x is None else x for x in self.consts]
        return jex.jaxpr_as_fun(jex.ClosedJaxpr(self.jaxpr, consts))(*args)


class Body:
    """A translated function.

    Attributes:
        loads: The operand and the entry that each term of the lines stands for.
        results: Each operand that is written, whether it is added to, its entry and the term.
    """

    def __init__(
        self, jaxpr: Any, consts: Any, reads: list[Operand], closed: list[Operand], writes: Any
    ) -> None:
        # Once the kernel has taken a function, it must take its derivative however long that is.
        has_slopes = any(operand.key.endswith(TANGENT) for operand, _ in writes)
        self.lines, self.loads = Lines(math.inf) if has_slopes else Lines(), {}

        def load(operand: Operand, variable: Any) -> np.ndarray:
            shape, dtype = variable.aval.shape, np.dtype(variable.aval.dtype)
            terms = [Term(f"a{len(self.loads) + k}", dtype) for k in range(math.prod(shape))]
            self.loads |= {term: (operand, k) for k, term in enumerate(terms)}
            return np.array(terms, object).reshape(shape)

        remaining = iter(closed)
        pairs = zip(consts, jaxpr.constvars, strict=True)
        consts = [load(next(remaining), v) if x is None else known(x) for x, v in pairs]
        args = [load(*pair) for pair in zip(reads, jaxpr.invars, strict=True)]
        found = zip(writes, translate(self.lines, jaxpr, args, consts), strict=True)
        self.results: list[tuple[Operand, bool, int, Term]] = [
            (operand, adds, k, t) for (operand, adds), x in found for k, t in enumerate(x.flat)
        ]
        self.lines.check_length(len(self.lines.source(term for *_, term in self.results)))

    def reads(self, switched_on: Collection[str] | None = None) -> dict[Term, tuple[Operand, int]]:
        """Those of `loads` that the results need, with these switches on or with any."""
        needed = self.lines.needed((term for *_, term in self.results), self._settled(switched_on))
        return {term: x for term, x in self.loads.items() if term.text in needed}

    def _settled(self, switched_on: Collection[str] | None) -> dict[str, bool]:
        if switched_on is None:
            return {}
        loads = self.loads.items()
        return {term.text: x.key in switched_on for term, (x, _) in loads if x.role == "switch"}

    def source(
        self, loop: str, index: str, switched_on: Collection[str]
    ) -> tuple[str, dict[int, Operand]]:
        """The stage's source, and the operand for each slot of its frame. Keys stay out of it."""
        slots: dict[Operand, int] = {}

        def entry(operand: Operand, dtype: Any, offset: int = 0) -> str:
            if not operand.key:
                return "np.int32(step)" if operand.role == "clock" else "np.int32(target)"
            slot = slots.setdefault(operand, frames.OPERANDS + 4 * len(slots))
            where = _INDICES.get(operand.role, str(offset)).format(slot)
            return f"array(frame, {slot}, {type_name(dtype)})[{where}]"

        reads = self.reads(switched_on).items()
        body = [f"{x.text} = {entry(operand, x.dtype, k)}" for x, (operand, k) in reads]
        body += self.lines.source((term for *_, term in self.results), self._settled(switched_on))
        for operand, adds, k, term in self.results:
            body.append(f"{entry(operand, term.dtype, k)} {'+=' if adds else '='} {term.text}")
        source = _SOURCE.format(
            body="\n    ".join(body),
            loop=loop,
            index=index,
            style="fused" if loop == "units" else "inlined",
        )
        source = "\n".join([*self.lines.tables(), source])
        return source, {slot: operand for operand, slot in slots.items()}


def _check_size(operand: Operand, shape: tuple[int, ...], loop: Loop) -> None:
    """The kernel trusts that an array reaches as far as its index does."""
    sizes: dict[str, int] = dict.fromkeys(("source", "target", "synapse", "weight"), loop.size)
    if loop.events is not None:
        sizes["synapse"] = len(loop.events[0])
    elif (wiring := loop.wiring) is not None and loop.kind != "units":
        sizes |= {"source": wiring.n_groups, "feature": wiring.width}
        sizes |= {"synapse": wiring.synapses.places, "weight": wiring.weights.places}
    found = math.prod(shape)
    needed = sizes.get(operand.role, 1 if operand.role == "shared" else None)
    if operand.role == "row":
        found, needed = shape[1], loop.size
    if needed not in (None, found):
        raise InputError(
            f"The circuit has an array of {found:,} values where it needs {needed:,}. Change "
            "parameters with pc.replace, and sweep them with jax.vmap."
        )
