"""The time loop of a stepped model.

Steps run in *blocks*, whose drives are sampled together and which bound the memory of gradients.
A block holds several rows of the recording if those are short; otherwise a row takes several
blocks. A *page* is the larger of the two.
"""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, PyTree

from pcdyn.core.in_place import get
from pcdyn.core.model import AbstractStepper
from pcdyn.core.native import native
from pcdyn.core.paths import select
from pcdyn.core.result import check_size

T = TypeVar("T")
Rows = dict[str, Array]

# The drives of a block should stay in the processor's cache.
_BLOCK_BYTES = 2**18
_LONGEST_BLOCK = 8192
_LONGEST_MASKED_BLOCK = 64


@dataclasses.dataclass(frozen=True)
class Plan:
    """The shape of a run, in steps.

    Attributes:
        steps: The length of the run.
        stride: The steps to a row of the recording. The last row may have fewer.
        period: The steps between resets, if any.
        record: Patterns for the paths to record.
        masked: Whether to visit all synapses, and not only those of neurons that fired.
        initial_sample: Whether the recording begins with a row for the start of the run.
    """

    steps: int
    stride: int
    period: int | None
    record: tuple[str, ...]
    masked: bool
    initial_sample: bool

    @property
    def rows(self) -> int:
        return math.ceil(self.steps / self.stride)


def advance(
    stepper: AbstractStepper, carry: PyTree[Array], first: Int[Array, ""], plan: Plan
) -> tuple[PyTree[Array], Rows]:
    """Run a stepper from a carry and a step number. Gives the last carry and the recordings."""
    drive = jax.eval_shape(lambda: stepper.sample(first, 1))
    available = stepper.blank_log() | stepper.observables(carry)
    paths = select(plan.record, available, "recording")
    check_size(plan.rows, {path: available[path] for path in paths})
    blank = {path: zeros for path, zeros in stepper.blank_log().items() if path in paths}

    longest = _LONGEST_MASKED_BLOCK if plan.masked else _LONGEST_BLOCK
    drive_bytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(drive))
    longest = min(longest, max(_BLOCK_BYTES // max(drive_bytes, 1), 8))
    blocks_per_row = math.ceil(plan.stride / longest)
    rows_per_block = min(max(longest // plan.stride, 1), plan.rows)
    stretch = math.ceil(plan.stride / blocks_per_row)

    def observe(carry: PyTree[Array], log: Rows) -> Rows:
        values = stepper.observables(carry) | log
        return {path: values[path] for path in paths}

    def run_stretch(
        carry: Any, log: Rows, drives: Any, at: Array, clock: Array, count: Array
    ) -> Any:
        def one_step(k: Array, both: tuple[Any, Rows]) -> tuple[Any, Rows]:
            carry, log = both
            if plan.period is not None:
                due = (lax.rem(clock + k, jnp.int32(plan.period)) == 0) & (clock + k > 0)
                carry = stepper.reset(carry, due)
            return stepper.step(
                carry, log, jax.tree.map(lambda x: get(x, at + k), drives), clock + k
            )

        if not plan.masked:
            return lax.fori_loop(jnp.int32(0), count, one_step, (carry, log))

        def if_due(both: Any, k: Array) -> tuple[Any, None]:
            return lax.cond(k < count, one_step, lambda _, both: both, k, both), None

        return lax.scan(if_due, (carry, log), jnp.arange(stretch, dtype="int32"))[0]

    def run_block(carry: Any, log: Rows, start: Array, stop: Array, drives: Any) -> Any:
        def row(both: Any, at: Array) -> Any:
            count = jnp.clip(stop - start - at, 0, stretch)
            fresh = both[1] if blocks_per_row > 1 else blank
            both = run_stretch(both[0], fresh, drives, at, first + start + at, count)
            return both, observe(*both) if blocks_per_row == 1 else None

        return lax.scan(row, (carry, log), stretch * jnp.arange(rows_per_block, dtype="int32"))

    def page(carry: T, index: Array) -> tuple[T, Rows]:
        start = jnp.minimum(index, plan.rows // rows_per_block + 1) * (rows_per_block * plan.stride)
        stop = start + jnp.minimum(rows_per_block * plan.stride, plan.steps - start)

        def block(both: Any, number: Array) -> Any:
            begin = start + number * stretch
            drives = stepper.sample(first + begin, rows_per_block * stretch)
            arguments = both[0], both[1], begin, stop, drives
            return run_block(*arguments) if plan.masked else native(run_block, *arguments)

        if blocks_per_row == 1:
            (carry, _), rows = block((carry, blank), jnp.int32(0))
            return carry, rows
        both, _ = scan(block, (carry, blank), blocks_per_row)
        return both[0], jax.tree.map(lambda x: x[None], observe(*both))

    scan = _checkpointed_scan if plan.masked else _scan
    end, pages = scan(page, carry, math.ceil(plan.rows / rows_per_block))
    rows = {path: x.reshape(-1, *x.shape[2:])[: plan.rows] for path, x in pages.items()}
    if plan.initial_sample:
        rows = {p: jnp.concatenate([x[None], rows[p]]) for p, x in observe(carry, blank).items()}
    return end, rows


def _scan(function: Callable[[T, Array], tuple[T, Any]], carry: T, length: int) -> tuple[T, Any]:
    return lax.scan(function, carry, jnp.arange(length, dtype="int32"))


def _checkpointed_scan(
    function: Callable[[T, Array], tuple[T, Any]], carry: T, length: int
) -> tuple[T, Any]:
    """A scan whose gradient keeps about 2 √length carries. It may run past `length`."""
    function = jax.checkpoint(function, prevent_cse=False)  # pyright: ignore[reportPrivateImportUsage]
    if length <= 16:
        return _scan(function, carry, length)
    inner = math.isqrt(length)

    @partial(jax.checkpoint, prevent_cse=False)  # pyright: ignore[reportPrivateImportUsage]
    def group(carry: T, index: Array) -> tuple[T, Any]:
        return _scan(lambda carry, k: function(carry, index * inner + k), carry, inner)

    carry, outputs = _scan(group, carry, math.ceil(length / inner))
    return carry, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), outputs)
