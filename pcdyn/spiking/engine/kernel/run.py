"""A run in the kernel: compiled JAX before and after it, and calls of the host in between."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numba
import numpy as np
from jaxtyping import Array

from pcdyn.core.faults import is_traced
from pcdyn.core.result import SpikeList, check_size
from pcdyn.core.stepping import Outcome, Plan, Stepping
from pcdyn.spiking.engine.checkpoints import checkpointed_scan
from pcdyn.spiking.engine.kernel import calling, host
from pcdyn.spiking.engine.kernel.backward import calling as backward
from pcdyn.spiking.engine.kernel.jobs import (
    FAILURE,
    FIRST_STEP,
    LAST_STEP,
    RESET_PERIOD,
    SAMPLE_STEPS,
)
from pcdyn.spiking.engine.kernel.operands import Inventory
from pcdyn.spiking.engine.kernel.program import Program
from pcdyn.spiking.engine.kernel.translation.lines import UntranslatableError
from pcdyn.spiking.engine.outcome import Ending, Simulation, batched_with, conclude
from pcdyn.spiking.engine.step.keys import (
    Arrays,
    recording_key,
    spike_list_key,
    spike_list_length_key,
)
from pcdyn.spiking.engine.step.recording import list_capacities
from pcdyn.spiking.engine.step.schedule import bytes_of
from pcdyn.spiking.engine.step.states import first_variables

# A run goes in *pieces*, whose tables of inputs take about this much memory. Each piece copies the
# results, so where those are large the tables may be this many times as large as they are.
_TABLE_BYTES = 2**25
_TABLES_PER_STATE = 4
_MAX_PIECE_STEPS = 2**30
_NO_RESETS = 2**31 - 1  # A period that no run reaches.


class Prepared(NamedTuple):
    """A program, the arrays that it starts with, and the memory of one step of its tables."""

    program: Program
    variables: Arrays
    constants: Arrays
    table_bytes: int


def _jit_without_copies(function: Callable[..., Any]) -> Callable[..., Any]:
    """`eqx.filter_jit`, but an argument that is returned as it came is not copied.

    Most of what a large circuit holds is weights and wiring, which pass through unchanged.
    """

    @eqx.filter_jit
    def compiled(*args: Any) -> Any:
        positions = {id(x): k for k, x in enumerate(jax.tree.leaves(args)) if eqx.is_array(x)}
        leaves, structure = jax.tree.flatten(function(*args))
        passed_through = tuple(positions.get(id(leaf)) for leaf in leaves)
        computed = [None if id(leaf) in positions else leaf for leaf in leaves]
        return computed, passed_through, structure

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        computed, passed_through, structure = compiled(*args)
        given = jax.tree.leaves(args)
        pairs = zip(computed, passed_through, strict=True)
        return structure.unflatten([leaf if k is None else given[k] for leaf, k in pairs])

    return call


def prepare(simulation: Simulation, stepping: Stepping) -> Prepared | str:
    """What the kernel needs for a run, or the reason why it cannot take it."""
    if numba.config.DISABLE_JIT:  # pyright: ignore[reportAttributeAccessIssue, reportPrivateImportUsage]
        return "NUMBA_DISABLE_JIT is set"
    return _prepare(simulation, stepping)


@_jit_without_copies
def _prepare(simulation: Simulation, stepping: Stepping) -> Prepared | str:
    """The program is no array, so `jit` makes it only once, and gives the same one each time."""
    schedule = simulation.schedule(stepping)
    schedule.settle_dither()
    variables = first_variables(schedule) | {FAILURE: jnp.int32(0)}
    tables = schedule.table_shapes()
    inventory = Inventory(variables | tables)
    try:
        program = Program(schedule, variables, inventory)
    except UntranslatableError as error:
        return f"The kernel cannot run code that uses {error}"
    return Prepared(program, variables, inventory.constants, bytes_of(tables))


def run_in_kernel(
    simulation: Simulation, plan: Plan, prepared: Prepared, is_reversible: bool = False
) -> Outcome:
    """Run a circuit, in a way that JAX can differentiate in reverse mode, or else forwards."""
    program = prepared.program
    check_size(plan.rows, {path: copy.shape for path, copy in program.recordings.items()})

    # Outside JAX's transformations, NumPy is quicker on single numbers, and spike lists can grow.
    is_transformed = is_traced(simulation, prepared.variables)
    xp: Any = jnp if is_transformed else np
    capacities = list_capacities(program.list_sizes, plan) if is_transformed else None
    call = host.Call(program, frozenset(), plan.report, capacities)

    first_step = xp.asarray(0 if simulation.state is None else simulation.state.clock, "int32")
    last_step = xp.asarray(first_step + plan.steps)
    piece_steps = _piece_steps(plan, call, prepared.table_bytes, is_transformed)
    unchanging = prepared.constants | {
        RESET_PERIOD: np.int32(plan.period or _NO_RESETS),
        SAMPLE_STEPS: first_step + plan.samples().astype("int32"),
    }

    advance = backward.advance if is_reversible else calling.advance

    def run_piece(number: Any, results: Any) -> Arrays:
        start = xp.asarray(first_step + number * piece_steps, "int32")
        end = xp.asarray(start + xp.minimum(piece_steps, last_step - start))
        arrays = results | unchanging | {FIRST_STEP: start, LAST_STEP: end}
        if prepared.table_bytes:
            arrays |= _sample_tables(simulation, plan.stepping, start, piece_steps)
        return advance(arrays, call)

    n_pieces = math.ceil(plan.steps / piece_steps)
    results = prepared.variables
    if n_pieces > 1 and is_transformed:
        # A loop's carry must have all its arrays from the start.
        shapes = call.result_shapes(plan.rows)
        blank = {key: jnp.zeros(x.shape, x.dtype) for key, x in shapes.items()}
        loop = _reversible_loop if is_reversible else jax.lax.fori_loop
        results = loop(0, n_pieces, run_piece, blank | results)
    else:
        for number in range(n_pieces):
            results = run_piece(number, results)

    outcome = _finish(simulation, plan.stepping, _ending(call, results, last_step))
    # The lists stay out of compiled code, since each new length would compile again.
    lists = {
        path: SpikeList(results[spike_list_key(path)], first_step, n_units)
        for path, n_units in program.list_sizes.items()
    }
    outcome = outcome._replace(spikes=lists)
    return batched_with(simulation, outcome) if is_transformed else outcome


def _reversible_loop(
    first: int, end: int, body: Callable[[Array, Arrays], Arrays], arrays: Arrays
) -> Arrays:
    """`fori_loop`, with a gradient that keeps neither each piece's tables nor each one's state."""

    def turn(carry: tuple[Array, Arrays]) -> tuple[tuple[Array, Arrays], None]:
        number, arrays = carry
        arrays = jax.lax.cond(number < end, body, lambda _, same: same, number, arrays)
        return (number + 1, arrays), None

    (_, arrays), _ = checkpointed_scan(turn, (jnp.int32(first), arrays), end - first)
    return arrays


def _piece_steps(plan: Plan, call: host.Call, table_bytes: int, is_transformed: bool) -> int:
    """How many steps to take in one call of the host."""
    if not table_bytes:
        return plan.steps
    result_bytes = bytes_of(call.result_shapes(plan.rows))
    affordable = int(max(_TABLE_BYTES, _TABLES_PER_STATE * result_bytes)) // table_bytes + 1
    # With a power of two, eager runs of similar lengths share the code that samples tables.
    whole_run = plan.steps if is_transformed else 2 ** (plan.steps - 1).bit_length()
    return min(affordable, whole_run, _MAX_PIECE_STEPS)


@eqx.filter_jit
def _sample_tables(
    simulation: Simulation, stepping: Stepping, first_step: Array, n_steps: int
) -> Arrays:
    return simulation.schedule(stepping).sample_tables(first_step, n_steps)


def _ending(call: host.Call, results: Arrays, last_step: Array) -> Ending:
    program = call.program
    keys = [*program.variables, *map(spike_list_length_key, program.list_sizes)]
    variables = {key: results[key] for key in keys}
    samples = {path: results[recording_key(path)] for path in program.recordings}
    # Nothing else holds the host's results, so JAX may take their memory over.
    variables, samples = jax.device_put((variables, samples), may_alias=True)
    return Ending(variables, samples, last_step, call.capacities)


@_jit_without_copies
def _finish(simulation: Simulation, stepping: Stepping, ending: Ending) -> Outcome:
    schedule = simulation.schedule(stepping)
    return conclude(simulation, schedule, ending, ending.variables[FAILURE])
