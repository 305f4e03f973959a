"""A circuit's run on either engine, and the choice between them for each kind of derivative."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numba
import numpy as np
from jax.custom_batching import sequential_vmap
from jaxtyping import Array

from pcdyn.core.derivatives import tangent_by_mode, undefined_tangent
from pcdyn.core.faults import Fault, diagnose, is_traced
from pcdyn.core.inputs import AbstractInput
from pcdyn.core.model import State
from pcdyn.core.parameters import domain_faults
from pcdyn.core.progress import QUIET
from pcdyn.core.result import SpikeList, check_size
from pcdyn.core.stepping import Outcome, Plan, Stepping, pass_over_kernel
from pcdyn.spiking.engine import calling, host, masked
from pcdyn.spiking.engine.kernel import prepared
from pcdyn.spiking.engine.lines import UntranslatableError
from pcdyn.spiking.engine.recording import LENGTH, room
from pcdyn.spiking.engine.schedule import RASTER, Schedule, named
from pcdyn.spiking.engine.stages import Arrays
from pcdyn.spiking.neurons import AbstractNeuron

T = TypeVar("T")
_TABLE_BYTES = 2**25
_TABLES_PER_STATE = 4  # Each piece of a run copies the variables.


class Given(NamedTuple):
    """All the arrays that a run depends on."""

    circuit: Any
    inputs: dict[str, AbstractInput]
    state: State | None
    surrogate: Array | None

    def schedule(self, stepping: Stepping) -> Schedule:
        return Schedule(self.circuit.parts, self.inputs, self.state, stepping)


def advance(given: Given, plan: Plan) -> tuple[Outcome, str]:
    """Run a circuit, and name the engine. What the kernel cannot take goes to the masked one."""
    # A function and its custom derivative must return alike, but may use different engines. So
    # they note the engine here.
    engines: list[str] = []
    run = _differentiable if is_traced(given) else _run
    return run(given, plan=plan, note=engines.append), engines[0]


def _run(given: Given, *, plan: Plan, note: Callable[[str], None]) -> Outcome:
    ready = _kernel_for(given, plan)
    note("masked" if ready is None else "events")
    return _with_masks(given, plan) if ready is None else _in_kernel(given, plan, *ready)


def _ignore(engine: str) -> None:
    pass


def _kernel_for(given: Given, plan: Plan) -> Any:
    """What `_prepare` gives, or None if the run needs the masked engine."""
    if plan.stepping.masked:
        return None
    if numba.config.DISABLE_JIT:  # pyright: ignore[reportAttributeAccessIssue, reportPrivateImportUsage]
        return pass_over_kernel("NUMBA_DISABLE_JIT is set", plan.needs_kernel)
    ready = _prepare(given, plan.stepping)
    if isinstance(ready, str):
        return pass_over_kernel(f"The kernel cannot run code that uses {ready}", plan.needs_kernel)
    return ready


@calling.sharing_jit
def _prepare(given: Given, stepping: Stepping) -> Any:
    """The kernel, its arrays and the bytes of a step's tables, or what stands in its way."""
    schedule = given.schedule(stepping)
    try:
        kernel, variables, constants = prepared(schedule)
    except UntranslatableError as error:
        return str(error)
    rows = jax.eval_shape(lambda: [table(schedule.first, 1) for table in schedule.tables.values()])
    return kernel, variables, constants, sum(x.size * x.dtype.itemsize for x in rows)


@eqx.filter_jit
def _tables(given: Given, stepping: Stepping, first: Array, count: int) -> Arrays:
    return {key: table(first, count) for key, table in given.schedule(stepping).tables.items()}


def _in_kernel(
    given: Given, plan: Plan, kernel: Any, variables: Arrays, constants: Arrays, step_bytes: int
) -> Outcome:
    """Run in pieces, so that the tables of inputs take no more memory than the rest does."""
    check_size(plan.rows, {path: row for path, (*_, row) in kernel.recorded.items()})
    traced = is_traced(given, variables)
    xp: Any = jnp if traced else np
    first = xp.asarray(0 if given.state is None else given.state.clock, "int32")
    call = host.Call(
        kernel, frozenset(), plan.report, _rooms(kernel.listed, plan) if traced else None
    )
    results, length, last = call.results(plan.rows), plan.steps, xp.asarray(first + plan.steps)
    if step_bytes:
        carried = sum(math.prod(shape) * dtype.itemsize for shape, dtype in results.values())
        longest = int(max(_TABLE_BYTES, _TABLES_PER_STATE * carried)) // step_bytes + 1
        length = min(longest, 1 << (plan.steps - 1).bit_length(), 2**30)
    samples = first + plan.samples().astype("int32")
    timing = {"period": np.int32(plan.period or 2**31 - 1), "samples": samples}

    def piece(number: Any, carry: Arrays) -> Arrays:
        start = xp.asarray(first + number * length, "int32")
        tables = _tables(given, plan.stepping, start, length) if step_bytes else {}
        span = {"first": start, "last": xp.asarray(start + xp.minimum(length, last - start))}
        return calling.advance(carry | constants | tables | timing | span, call)

    pieces, carry = math.ceil(plan.steps / length), variables
    if pieces > 1 and traced:
        blank = {key: jnp.zeros(*shape) for key, shape in results.items()}
        carry = jax.lax.fori_loop(0, pieces, piece, blank | variables)
    else:
        for number in range(pieces):
            carry = piece(number, carry)
    recordings = {path: carry[path + host.ROWS] for path in kernel.recorded}
    lists = {path: carry[path] for path in kernel.listed}
    variables = {key: carry[key] for key in [*variables, *(path + LENGTH for path in lists)]}
    variables, recordings = jax.device_put((variables, recordings), may_alias=True)
    outcome = _finish(given, plan.stepping, variables, recordings, last, call.room)
    outcome = outcome._replace(
        spikes={path: SpikeList(x, first, kernel.listed[path]) for path, x in lists.items()}
    )
    return _batched_with(given, outcome) if traced else outcome


def _rooms(sizes: dict[str, int], plan: Plan) -> dict[str, int]:
    return {
        path: room(plan.max_spikes, x, plan.steps, plan.stepping.dt) for path, x in sizes.items()
    }


def _conclude(
    given: Given,
    schedule: Schedule,
    variables: Arrays,
    recordings: Arrays,
    last: Array,
    rooms: dict[str, int] | None,
) -> Outcome:
    recordings = {path: schedule.published(path, x) for path, x in recordings.items()}
    end = schedule.finish(variables, last)
    faults = domain_faults(given.circuit) + domain_faults(given.inputs, "The input's ")
    faults += calling.failures(variables)
    faults += schedule.faults(variables, last)
    for path, length in (rooms or {}).items():
        cause = f"{path} has room for {length:,} spikes, and there were more"
        faults.append(Fault(variables[path + LENGTH] > length, cause, "Give a larger max_spikes."))
    for path, value in [*end.variables().items(), *recordings.items()]:
        remedy = "Check the inputs and the parameters that drive it, or use a smaller dt."
        faults.append(Fault(~jnp.isfinite(value.sum()), f"{path} became NaN or infinite", remedy))
    return Outcome(recordings, {}, end, jax.lax.stop_gradient(diagnose(faults)))


@calling.sharing_jit
def _finish(given: Given, stepping: Stepping, *found: Any) -> Outcome:
    return _conclude(given, given.schedule(stepping), *found)


def _with_masks(given: Given, plan: Plan, replayed: Arrays | None = None) -> Outcome:
    stepping, stride = dataclasses.replace(plan.stepping, masked=True), plan.stride
    rows = None if plan.chosen is None else plan.chosen // stride
    regular = dataclasses.replace(plan, stepping=stepping, chosen=None)
    return _masked(given, replayed, rows, regular)


@eqx.filter_jit
def _masked(given: Given, replayed: Arrays | None, rows: Any, plan: Plan) -> Outcome:
    schedule = given.schedule(plan.stepping)
    for cells in schedule.cells.values():
        cells.surrogate, cells.is_replayed = given.surrogate, replayed is not None
    for key, raster in (replayed or {}).items():
        schedule.tables[key] = partial(_unpacked, raster, schedule.first)
    variables, rooms = schedule.start(), _rooms(schedule.listed, plan)
    values = schedule.fixed | variables
    check_size(plan.rows, {path: x.of(values[x.key]) for path, x in schedule.recorded.items()})
    for path, length in rooms.items():
        variables |= {path: jnp.zeros((length, 3), "int32"), path + LENGTH: jnp.int32(0)}

    variables, recordings = masked.advance(schedule, variables, plan)
    for path, x in recordings.items():
        is_summed = schedule.recorded[path].key in schedule.summed
        recordings[path] = x[1:] if rows is None else _pick(x, rows, is_summed)
    outcome = _conclude(given, schedule, variables, recordings, schedule.first + plan.steps, rooms)
    lists = {
        path: SpikeList(variables[path], schedule.first, n) for path, n in schedule.listed.items()
    }
    return _batched_with(given, outcome._replace(spikes=lists))


def _unpacked(raster: Array, first: Array, step: Array, count: int) -> Array:
    """Who fired in some steps. Each row of the raster holds 32, the earliest in its top bit."""
    row, bit = jnp.divmod(step - first + jnp.arange(count, dtype="int32"), 32)
    return (raster[row] >> (31 - bit.astype("uint32"))[:, None]) & 1 > 0


def _pick(recording: Array, rows: Array, is_summed: bool) -> Array:
    """Keep some rows. Spikes in the rows between go to the next that is kept."""
    if not is_summed:
        return recording[rows]
    owner = jnp.searchsorted(rows, jnp.arange(len(recording)))
    return jax.ops.segment_sum(recording, owner, len(rows), indices_are_sorted=True)


def _batched_with(given: Given, outcome: Outcome) -> Outcome:
    """The outcome, which `vmap` then batches along its first axis if it batches anything given.

    JAX assumes that a function and its custom derivative batch their outputs alike. The two
    engines do not, so `grad` of `vmap` would mix up axes. XLA removes these selects.
    """
    arrays = jax.lax.stop_gradient(eqx.filter(given, eqx.is_array))
    either = sequential_vmap(lambda _: jnp.array(True))(jax.tree.leaves(arrays))
    batched = jax.tree.map(lambda x: jax.lax.select(either, x, x), outcome)
    return batched._replace(state=dataclasses.replace(batched.state, clock=outcome.state.clock))


_differentiable = eqx.filter_custom_jvp(_run)


@_differentiable.def_jvp
def _differentiate(
    primals: tuple[Given], tangents: tuple[Given], *, plan: Plan, note: Callable[[str], None]
) -> Any:
    """The kernel gives derivatives with the spikes held, in forward mode.

    Its loops cannot be reversed. So reverse mode goes through the masked engine, which replays
    the kernel's spikes, since its own could differ by rounding.
    """
    (given,), (moved,) = primals, tangents
    counts = [moved.inputs[name] for name, x in given.inputs.items() if x.event_channels]
    uses_masks = given.surrogate is not None or jax.tree.leaves(counts)
    if uses_masks or _kernel_for(given, plan) is None:
        note("masked")
        outcome, slopes = eqx.filter_jvp(partial(_with_masks, plan=plan), primals, tangents)
    else:
        quiet = dataclasses.replace(plan, report=QUIET)
        stepping = dataclasses.replace(plan.stepping, record=RASTER)
        each_step = dataclasses.replace(
            quiet, stepping=stepping, steps=-(-plan.steps // 32) * 32, stride=32, chosen=None
        )

        def replay(given: Given) -> Outcome:
            arrays, rest = eqx.partition(given, eqx.is_array)
            held = eqx.combine(jax.lax.stop_gradient(arrays), rest)
            raster = _run(held, plan=each_step, note=_ignore).recordings
            return _with_masks(given, quiet, raster)

        outcome, engine = advance(given, plan)
        note(engine)
        slopes = tangent_by_mode(
            partial(_run, plan=quiet, note=_ignore), replay, given, moved, outcome
        )
    if given.surrogate is None:
        for path in slopes[0].keys() & {
            f"{x}.spikes" for x in named(given.circuit.parts, AbstractNeuron)
        }:
            slopes[0][path] = undefined_tangent(path, outcome[0][path], tangents)
    return outcome, slopes
