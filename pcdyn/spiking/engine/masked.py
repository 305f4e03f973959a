"""The masked engine: each stage visits every place at once, so JAX can differentiate it in reverse.

Steps run in *blocks*, whose inputs are sampled together and which bound the memory of gradients.
A block holds several rows of the recording if those are short; otherwise a row takes several
blocks. A *page* is the larger of the two.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pcdyn.core.stepping import Plan
from pcdyn.spiking.engine.recording import LENGTH
from pcdyn.spiking.engine.schedule import Schedule
from pcdyn.spiking.engine.stages import AbstractPlace, Arrays, Loop, Role, Stage
from pcdyn.spiking.wiring import Rows

T = TypeVar("T")
_BLOCK_BYTES = 2**18
_LONGEST_BLOCK = 64
_WORTH_SKIPPING = 4096  # Synapses. For fewer, a branch costs more than it saves.


class Everywhere(AbstractPlace):
    """All the places of a loop: a list of units, or rows of synapses."""

    def __init__(
        self, loop: Loop, rows: Rows | None, variables: Arrays, tables: Arrays, step: Array
    ) -> None:
        super().__init__()
        self.loop, self.variables, self.tables, self.step = loop, variables, tables, step
        self.rows, self.wiring = rows, rows and rows.wiring

    def read(self, role: Role, key: str) -> Array:
        return self._spread(role, self.variables[key])

    def pick(self, role: Role, parameters: T) -> T:
        return jax.tree.map(
            lambda x: self._spread(role, x) if getattr(x, "ndim", 0) else x, parameters
        )

    def table(self, key: str) -> Array:
        return self.tables[key]

    def clock(self) -> Array:
        return self.step

    def number(self) -> Array:
        return jnp.arange(self.loop.size, dtype="int32")

    def count(self) -> Array:
        return self._spread("target" if self.loop.kind == "incoming" else "source", self.spikes())

    def exists(self) -> Array:
        present = self.wiring and self.wiring.synapses.present
        return jnp.array(True) if present is None else present

    def spikes(self) -> Array:
        """The loop's spikes, with an entry for each unit and lag."""
        assert self.loop.train is not None
        ring = self.variables[self.loop.train.key]
        rows = (self.step - jnp.array(self.loop.lags, "int32")) % len(ring)
        return (ring[rows].T if len(rows) > 1 else ring[rows[0]] if len(ring) > 1 else ring).ravel()

    def _spread(self, role: Role, values: Array) -> Array:
        if role == "shared":
            return values[0]
        if (rows := self.rows) is None:
            return values
        if role in ("source", "target"):
            return (rows.from_sources if role == "source" else rows.from_targets)(values)
        if role == "weight" and self.loop.kind != "kernels":
            return rows.spread(values)
        return values.reshape(-1, rows.wiring.width)

    def _summed(self, role: Role, values: Array) -> Array:
        """The sum over the places that share each entry."""
        if (rows := self.rows) is None:
            return values.sum() if role == "shared" else values
        wiring, is_kernel = rows.wiring, self.loop.kind == "kernels"
        values = jnp.broadcast_to(values, (wiring.weights if is_kernel else wiring.synapses).shape)
        if role in ("source", "target"):
            return (rows.sum_to_sources if role == "source" else rows.sum_to_targets)(values)
        if role == "weight" and not is_kernel and wiring.kernel_row is not None:
            values = jax.ops.segment_sum(values, wiring.kernel_row, wiring.weights.shape[0])
        return values.sum(0) if role == "feature" else values.ravel()

    def written(self) -> Arrays:
        """The variables that the stage changed."""
        changed = {}
        for role, key, value, adds in self.writes:
            if role == "list":
                changed |= self._appended(key, jnp.stack(jnp.broadcast_arrays(*value), 1))
                continue
            name = key.key if role == "train" else key
            old = changed.get(name, self.variables[name])
            value = jnp.asarray(value, old.dtype)
            if role == "train":
                row = jnp.broadcast_to(value, key.size)
                changed[name] = lax.dynamic_update_index_in_dim(old, row, self.step % key.depth, 0)
            elif adds:
                changed[name] = old + self._summed(role, value)
            else:
                shape = (
                    old.shape
                    if self.wiring is None
                    else (old.size // self.wiring.width, self.wiring.width)
                )
                changed[name] = jnp.broadcast_to(value, shape).ravel()
        return changed

    def _appended(self, key: str, entries: Array) -> Arrays:
        is_kept, length = entries[:, 2] > 0, self.variables[key + LENGTH]
        places = jnp.where(is_kept, length + jnp.cumsum(is_kept) - 1, 2**31 - 1)
        longer = self.variables[key].at[places].set(entries.astype("int32"), mode="drop")
        return {key: longer, key + LENGTH: jnp.minimum(length + is_kept.sum(dtype="int32"), 2**30)}


class Carry(NamedTuple):
    """The variables, and the number of the next step."""

    variables: Arrays
    step: Array


def take_step(
    schedule: Schedule, wirings: dict[int, Rows], variables: Arrays, tables: Arrays, step: Array
) -> Arrays:
    """Run every stage. A surrogate gives silence a gradient; without one, silence is skipped."""

    def run(stage: Stage, variables: Arrays) -> Arrays:
        rows = None if stage.loop.kind == "units" else wirings.get(id(stage.loop.wiring))
        stage.function(place := Everywhere(stage.loop, rows, variables, tables, step))
        return place.written()

    skips = all(cells.surrogate is None for cells in schedule.cells.values())
    for stage in schedule.stages:
        loop = stage.loop
        is_large = loop.wiring is not None and loop.wiring.synapses.places >= _WORTH_SKIPPING
        if skips and is_large and loop.kind != "units" and not (loop.train and loop.train.counted):
            keys = list(jax.eval_shape(partial(run, stage), variables))
            is_due = Everywhere(loop, None, variables, tables, step).spikes().any()
            unchanged = lambda variables, keys=keys: {key: variables[key] for key in keys}  # noqa: E731
            variables = variables | lax.cond(is_due, partial(run, stage), unchanged, variables)
        else:
            variables = variables | run(stage, variables)
    return variables


def advance(schedule: Schedule, variables: Arrays, plan: Plan) -> tuple[Arrays, Arrays]:
    """The last variables, and a row of each recording at the start and after every stride."""
    first = schedule.first
    steps = plan.steps
    stride = plan.stride
    rows = plan.rows
    period = plan.period
    wirings = {id(link.wiring): Rows(link.wiring) for link in schedule.links.values()}

    def sample(step: Array, count: int) -> Arrays:
        return {key: table(step, count) for key, table in schedule.tables.items()}

    step_bytes = sum(
        x.size * x.dtype.itemsize for x in jax.eval_shape(lambda: sample(first, 1)).values()
    )
    longest = min(_LONGEST_BLOCK, max(_BLOCK_BYTES // max(step_bytes, 1), 8))
    least = math.ceil(stride / longest)  # Blocks that fit need no branch in each step.
    blocks_per_row = next((n for n in range(least, 2 * least) if not stride % n), least)
    rows_per_block = min(max(longest // stride, 1), rows)
    stretch, pages = math.ceil(stride / blocks_per_row), math.ceil(rows / rows_per_block)
    fits = pages * rows_per_block * blocks_per_row * stretch == steps
    fits &= pages % _group(pages) == blocks_per_row % _group(blocks_per_row) == 0

    def one_step(tables: Arrays, carry: Carry) -> Carry:
        variables = carry.variables
        if period is not None:
            due = (carry.step % period == 0) & (carry.step > 0)
            for key, rest in schedule.rest.items():
                variables = variables | {
                    key: jnp.where(due, 0 if rest is None else rest, variables[key])
                }
        return Carry(take_step(schedule, wirings, variables, tables, carry.step), carry.step + 1)

    def observed(carry: Carry) -> tuple[Carry, Arrays]:
        values, cleared = schedule.fixed | carry.variables, {}
        for key in schedule.summed:
            cleared[key] = jnp.zeros_like(values[key])
        row = {path: x.of(values[x.key]) for path, x in schedule.recorded.items()}
        return carry._replace(variables=carry.variables | cleared), row

    def run_stretch(stop: Array, carry: Carry, tables: Arrays) -> Carry:
        def if_due(carry: Carry, tables: Arrays) -> tuple[Carry, None]:
            if fits:
                return one_step(tables, carry), None
            return lax.cond(carry.step < stop, partial(one_step, tables), lambda x: x, carry), None

        return lax.scan(if_due, carry, tables, stretch)[0]

    def page(carry: Carry) -> tuple[Carry, Arrays]:
        stop = carry.step + jnp.minimum(rows_per_block * stride, first + steps - carry.step)
        if blocks_per_row == 1:
            tables = sample(carry.step, rows_per_block * stretch)
            tables = {key: x.reshape(rows_per_block, stretch, -1) for key, x in tables.items()}
            row = lambda carry, tables: observed(run_stretch(stop, carry, tables))  # noqa: E731
            return reported(carry, lax.scan(row, carry, tables, rows_per_block))

        def block(carry: Carry) -> tuple[Carry, None]:
            return reported(carry, (run_stretch(stop, carry, sample(carry.step, stretch)), None))

        carry, values = observed(_checkpointed_scan(block, carry, blocks_per_row)[0])
        return carry, {key: x[None] for key, x in values.items()}

    def reported(before: Carry, outcome: tuple[Carry, T]) -> tuple[Carry, T]:
        if plan.report.is_shown:
            jax.debug.callback(plan.report, outcome[0].step - before.step)
        return outcome

    start, initial = observed(Carry(variables, first))
    end, found = _checkpointed_scan(page, start, pages)
    found = {key: x.reshape(-1, *x.shape[2:])[:rows] for key, x in found.items()}
    return end.variables, {
        key: jnp.concatenate([initial[key][None], x]) for key, x in found.items()
    }


def _checkpointed_scan(
    function: Callable[[T], tuple[T, Any]], carry: T, length: int
) -> tuple[T, Any]:
    """A scan whose gradient keeps about 2 √length carries. It may run past `length`."""
    checkpoint: Any = partial(jax.checkpoint, prevent_cse=False)  # pyright: ignore[reportPrivateImportUsage]
    body = checkpoint(lambda carry, _: function(carry))
    if length <= 16:
        return lax.scan(body, carry, length=length)
    inner = _group(length)
    group = checkpoint(lambda carry, _: lax.scan(body, carry, length=inner))
    carry, outputs = lax.scan(group, carry, length=math.ceil(length / inner))
    return carry, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:length], outputs)


def _group(length: int) -> int:
    """About √length, and if possible a divisor of it."""
    root = math.isqrt(length)
    return (
        1 if length <= 16 else next((n for n in range(root, root // 3, -1) if not length % n), root)
    )
