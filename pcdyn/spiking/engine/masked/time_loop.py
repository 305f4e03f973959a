"""The masked engine's loop over steps.

Steps run in *blocks*, whose inputs are sampled together. A gradient keeps the variables only
between blocks, and works each block out again. Where samples are close together, a block holds
several rows of the recording. Otherwise a row takes several blocks. A *page* is the larger of the
two: a whole number of blocks, and of rows.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pcdyn.core.stepping import Plan
from pcdyn.spiking.engine.checkpoints import checkpointed_scan, group_size, joined
from pcdyn.spiking.engine.masked.context import ArrayContext, arriving_spikes
from pcdyn.spiking.engine.masked.matrices import Matrices
from pcdyn.spiking.engine.step.keys import Arrays
from pcdyn.spiking.engine.step.schedule import Schedule, bytes_of
from pcdyn.spiking.engine.step.stages import Loop, Stage
from pcdyn.spiking.wiring import Rows

Samples = dict[str, Array]

# A block's tables take about this much memory, within the limits on its steps.
_BLOCK_BYTES = 2**18
_MIN_BLOCK_STEPS = 8
_MAX_BLOCK_STEPS = 64
# For fewer synapses, the branch that skips a silent step costs more than it saves.
_MIN_SKIPPED_SYNAPSES = 4096


class Carry(NamedTuple):
    """The variables, and the number of the next step."""

    variables: Arrays
    step: Array


class Blocking(NamedTuple):
    """How a run is cut up. At least one of `rows_per_page` and `blocks_per_page` is 1.

    Attributes:
        n_pages: The number of pages.
        rows_per_page: The rows of the recording that each gives.
        blocks_per_page: The blocks that each takes.
        stretch: The steps of the innermost loop: those of a row or a block, whichever is shorter.
        is_exact: Whether the loops add up to just the run's steps. If not, each step must ask
            whether it is due.
    """

    n_pages: int
    rows_per_page: int
    blocks_per_page: int
    stretch: int
    is_exact: bool

    @classmethod
    def of(cls, plan: Plan, bytes_per_step: int) -> "Blocking":
        """The blocking for a run whose tables take so much memory."""
        affordable = _BLOCK_BYTES // max(bytes_per_step, 1)
        longest = min(max(affordable, _MIN_BLOCK_STEPS), _MAX_BLOCK_STEPS)

        # A few more blocks are worth it if they then divide the row exactly.
        fewest = math.ceil(plan.stride / longest)
        divisors = (n for n in range(fewest, 2 * fewest) if plan.stride % n == 0)
        blocks_per_page = next(divisors, fewest)
        rows_per_page = min(max(longest // plan.stride, 1), plan.rows)
        stretch = math.ceil(plan.stride / blocks_per_page)
        n_pages = math.ceil(plan.rows / rows_per_page)

        is_exact = (
            n_pages * rows_per_page * blocks_per_page * stretch == plan.steps
            and n_pages % group_size(n_pages) == 0
            and blocks_per_page % group_size(blocks_per_page) == 0
        )
        return cls(n_pages, rows_per_page, blocks_per_page, stretch, is_exact)


class TimeLoop:
    """The steps of one run."""

    def __init__(self, schedule: Schedule, plan: Plan) -> None:
        self.schedule = schedule
        self.plan = plan
        self.blocking = Blocking.of(plan, bytes_of(schedule.table_shapes()))
        # Each wiring's indices are worked out once, outside the loop.
        wirings = {id(x.loop.wiring): x.loop.wiring for x in schedule.stages}
        self.rows = {key: Rows(wiring) for key, wiring in wirings.items() if wiring is not None}
        self.matrices = Matrices(schedule)

    def run(self, variables: Arrays) -> tuple[Arrays, Samples]:
        """The last variables, and a row of each recording at the start and after every stride."""
        start, first_row = self._sample(Carry(variables, self.schedule.first_step))
        has_one_block = self.blocking.blocks_per_page == 1
        page = self._page_of_rows if has_one_block else self._page_of_blocks
        end, pages = checkpointed_scan(page, start, self.blocking.n_pages)

        samples = {}
        for path, rows in pages.items():
            later_rows = joined(rows, self.plan.rows)
            samples[path] = jnp.concatenate([first_row[path][None], later_rows])
        return end.variables, samples

    def _page_of_rows(self, start: Carry) -> tuple[Carry, Samples]:
        """One block, with a sample after each stretch of it."""
        n_rows = self.blocking.rows_per_page
        stop = self._end_of_page(start)
        tables = self.schedule.sample_tables(start.step, n_rows * self.blocking.stretch)
        by_row = {key: x.reshape(n_rows, self.blocking.stretch, -1) for key, x in tables.items()}

        def row(carry: Carry, tables: Arrays) -> tuple[Carry, Samples]:
            return self._sample(self._stretch(carry, tables, stop))

        end, samples = lax.scan(row, start, by_row, n_rows)
        self._report(start, end)
        return end, samples

    def _page_of_blocks(self, start: Carry) -> tuple[Carry, Samples]:
        """Several blocks, with one sample after them all."""
        stop = self._end_of_page(start)

        def block(carry: Carry) -> tuple[Carry, None]:
            tables = self.schedule.sample_tables(carry.step, self.blocking.stretch)
            after = self._stretch(carry, tables, stop)
            self._report(carry, after)
            return after, None

        end, _ = checkpointed_scan(block, start, self.blocking.blocks_per_page)
        end, row = self._sample(end)
        return end, {path: values[None] for path, values in row.items()}

    def _end_of_page(self, start: Carry) -> Array:
        steps_left = self.schedule.first_step + self.plan.steps - start.step
        return start.step + jnp.minimum(self.blocking.rows_per_page * self.plan.stride, steps_left)

    def _stretch(self, carry: Carry, tables: Arrays, stop: Array) -> Carry:
        """Take a step for each row of the tables, but none from `stop` on."""

        def step_if_due(carry: Carry, tables: Arrays) -> tuple[Carry, None]:
            step = partial(self._step, tables)
            if self.blocking.is_exact:
                return step(carry), None
            return lax.cond(carry.step < stop, step, lambda same: same, carry), None

        end, _ = lax.scan(step_if_due, carry, tables, self.blocking.stretch)
        return end

    def _step(self, tables: Arrays, carry: Carry) -> Carry:
        """Reset if that is due, and then run every stage."""
        variables = dict(carry.variables)
        if self.plan.period is not None:
            is_due = (carry.step % self.plan.period == 0) & (carry.step > 0)
            for key, value in self.schedule.reset_values.items():
                variables[key] = jnp.where(is_due, 0 if value is None else value, variables[key])
        for stage in self.schedule.stages:
            variables = variables | self._run_stage(stage, variables, tables, carry.step)
        return Carry(variables, carry.step + 1)

    def _run_stage(self, stage: Stage, variables: Arrays, tables: Arrays, step: Array) -> Arrays:
        """The variables that a stage changes."""
        loop = stage.loop
        # A one-to-one projection has a wiring, and yet a loop over units.
        rows = None if loop.wiring is None or loop.kind == "units" else self.rows[id(loop.wiring)]

        def run(variables: Arrays) -> Arrays:
            context = ArrayContext(loop, rows, self.matrices, variables, tables, step)
            stage.function(context)
            return context.changed_variables()

        if rows is None or not self._may_skip(loop, rows):
            return run(variables)
        changed_keys = list(jax.eval_shape(run, variables))

        def skip(variables: Arrays) -> Arrays:
            return {key: variables[key] for key in changed_keys}

        return lax.cond(arriving_spikes(loop, variables, step).any(), run, skip, variables)

    def _may_skip(self, loop: Loop, rows: Rows) -> bool:
        """Whether to leave out a stage over synapses in the steps that have no spike for it."""
        # Silence has a gradient under a surrogate, and may have one if it is an input's count.
        silence_counts = loop.spikes is None or loop.spikes.holds_floats
        is_large = rows.wiring.synapses.places >= _MIN_SKIPPED_SYNAPSES
        return is_large and not silence_counts

    def _sample(self, carry: Carry) -> tuple[Carry, Samples]:
        """Take a row of each recording, and clear what is summed between samples."""
        values = self.schedule.fixed_weights | carry.variables
        recorded = self.schedule.recordings.sampled
        row = {path: sampled.row(values[sampled.key]) for path, sampled in recorded.items()}
        cleared = {key: jnp.zeros_like(values[key]) for key in self.schedule.summed}
        return Carry(carry.variables | cleared, carry.step), row

    def _report(self, before: Carry, after: Carry) -> None:
        if self.plan.report.is_shown:
            jax.debug.callback(self.plan.report, after.step - before.step)
