"""The kernel of one circuit: each stage's source and frame, and where threads must meet."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pcdyn.core.errors import InputError
from pcdyn.spiking.engine import frames as f
from pcdyn.spiking.engine.schedule import Schedule
from pcdyn.spiking.engine.stages import Arrays, Loop, Train
from pcdyn.spiking.engine.tracing import TANGENT, Body, Inventory, Operand, Traced

FIRST = object()
"""In a frame, stands for the first step of a call."""

FAILURE = "failure"
"""The key of a number that says why a call from compiled code failed, or is 0."""

CALL_COST = 16
"""The least work, in visits, that the driver counts for a stage or a spike."""
_ALONE = "alone"
Frame = dict[int, Any]
"""By slot: a number, or the key of an array."""


class Job(NamedTuple):
    """A stage as the driver runs it.

    Attributes:
        source: Its source, or None for listing a train's spikes.
        frame: Its frame.
        uses: Each array's key, whether it is written, and who uses which entries: the size that
            the threads share out, "alone" for the first thread, or None if any may use any.
    """

    source: str | None
    frame: Frame
    uses: list[tuple[str, bool, Any]]


class _Walk(NamedTuple):
    """A `Loop` without its arrays."""

    loop: str
    index_type: str
    frame: Frame
    train: Train | None
    owned: tuple[str, ...]


class Kernel:
    """All that the host needs to know of a `Schedule`, apart from arrays.

    Attributes:
        bounds: For each array of indices, the number that all must be below.
        restored: For each variable that a reset restores, the key of its first value, or None.
        recorded: For each recording: its array's key, the first entry to keep, and a row's shape.
        listed: For each list of spikes, the number of units that it covers.
        switches: The keys of the Booleans that the stages' source depends on.
    """

    def __init__(self, schedule: Schedule, variables: Arrays, inventory: Inventory) -> None:
        self.bounds: dict[str, int] = {}
        self.trains, self.summed = schedule.trains, schedule.summed
        self.units = sum(train.size for train in self.trains)
        self.variables = {key: inventory.shapes[key] for key in variables}
        self.scratch = {
            key
            for x in schedule.parts.values()
            for key in x.working
            if key.endswith((":events", ":moved"))
        }
        self.restored = {
            key: x if x is None else inventory.constant(x) for key, x in schedule.rest.items()
        }
        self.recorded, self.listed = {}, schedule.listed
        for path, chosen in schedule.recorded.items():
            key = inventory.constant(schedule.fixed[path]) if path in schedule.fixed else chosen.key
            row = jax.eval_shape(chosen.of, inventory.shapes[key])
            self.recorded[path] = key, chosen.units.start if chosen.units else 0, row
        traced = [(Traced(stage, inventory), stage.loop) for stage in schedule.stages]
        self.stages = [(x, self._walk(loop, inventory)) for x, loop in traced if x.writes]
        self.switches = {x.key for stage, _ in traced for x in stage.reads if x.role == "switch"}
        self._bodies: dict[frozenset[str], list[Body]] = {}
        self._jobs: dict[tuple[frozenset[str], frozenset[str]], list[Job]] = {}
        self.translate(frozenset())

    def _walk(self, loop: Loop, inventory: Inventory) -> _Walk:
        def indices(values: Any, length: int, bound: int | None, kinds: Any = ("int32",)) -> Any:
            if values is None:
                return 0
            if values.shape != (length,) or values.dtype.name not in kinds:
                raise InputError("The wiring or the events are damaged. Build them again.")
            if bound is not None:
                self.bounds[inventory.constant(values)] = bound
            return inventory.constant(values)

        kind, index, frame = loop.kind, "int32", {f.SIZE: loop.size, f.WORK: 1}
        owned: tuple[str, ...] = ("source", "target", "synapse", "weight", "row")
        train = None if kind == "units" else loop.train
        if train is not None:
            later = inventory.constant(np.subtract(loop.lags, loop.lags[0], dtype="int32"))
            frame |= _train_slots(train) | {
                f.LAG: loop.lags[0],
                f.LAGS: len(loop.lags),
                f.LATER: later,
            }
        if kind == "units":
            frame[f.WORK] = loop.size
        elif loop.events is not None:
            (steps, channels), count, owned = loop.events, len(loop.events[0]), ()
            frame |= {f.STEPS: indices(steps, count, None), f.GROUPS: count, f.CURSOR: 0}
            frame[f.CHANNELS] = indices(channels, count, loop.size)
        elif (wiring := loop.wiring) is not None and kind == "kernels":
            frame |= {f.GROUPS: loop.size, f.WIDTH: wiring.width, f.WORK: loop.size * wiring.width}
            owned = ()
        elif wiring is not None and train is not None:
            (rows, width), is_post = wiring.synapses.shape, kind == "incoming"
            grouping: Any = wiring.by_block if is_post else wiring.by_source
            groups = wiring.n_blocks if is_post else wiring.n_groups
            if wiring.n_targets != loop.size or (
                kind == "outgoing" and groups != train.size * len(loop.lags)
            ):
                raise InputError("A projection was wired between populations of other sizes.")
            frame |= {
                f.STARTS: indices(grouping.starts, groups + 1, rows + 1),
                f.ROWS: indices(grouping.rows, rows, rows),
                f.KERNEL_ROWS: indices(wiring.kernel_row, rows, wiring.weights.shape[0]),
                f.WIDTH: width,
                f.GROUPS: groups,
                f.WORK: rows * (1 if is_post else width) // (1 if kind == "everywhere" else groups),
            }
            if is_post:
                frame[f.SOURCES] = indices(wiring.source_by_block, rows, wiring.n_groups)
            else:
                index = wiring.block.dtype.name
                frame[f.BLOCKS] = indices(wiring.block, rows, wiring.n_blocks, ("int32", "uint16"))
            if kind == "outgoing" and wiring.is_scattered:
                is_thin = wiring.lags > 1 and len(wiring.block) < 8 * wiring.n_groups
                kind = "staggered" if is_thin else "scattered"
            owned = ("target", "synapse") + ("weight",) * (wiring.kernels is None)
        frame[f.WORK] += CALL_COST
        return _Walk(kind, index, frame, train, owned)

    def translate(self, active: frozenset[str]) -> None:
        """Prepare the stages, with the derivatives of the `active` arrays. This calls JAX."""
        if active in self._bodies:
            return
        bodies = [traced.translate(active) for traced, _ in self.stages]
        read = {x.key.removesuffix(TANGENT) for body in bodies for x, _ in body.reads().values()}
        unused = self.scratch - read
        unused |= {f"{x.key} flags" for x in self.trains} - self._followed().keys()
        unused |= {x.key for x in self.trains if x.depth == 1} - read
        for body in bodies:
            body.results = [x for x in body.results if x[0].key.removesuffix(TANGENT) not in unused]
        self._bodies[active] = bodies

    def jobs(self, active: frozenset[str], switched_on: frozenset[str]) -> list[Job]:
        """One step, once `translate` has prepared it for these derivatives."""
        if (active, switched_on) in self._jobs:
            return self._jobs[active, switched_on]
        followed = self._followed()
        jobs = []
        for body, (_, walk) in zip(self._bodies[active], self.stages, strict=True):
            if body.results:
                written = {operand for operand, *_ in body.results}
                source, slots = body.source(walk.loop, walk.index_type, switched_on)
                jobs.append(self._job(source, slots, written, walk))
                jobs += [_listing(followed[x.key]) for x in written if x.key in followed]
        self._jobs[active, switched_on] = _with_meetings(jobs)
        return jobs

    def _followed(self) -> dict[str, Train]:
        """The trains that some loop follows, by the key of their flags."""
        return {f"{walk.train.key} flags": walk.train for _, walk in self.stages if walk.train}

    def _job(
        self, source: str, slots: dict[int, Operand], written: set[Operand], walk: _Walk
    ) -> Job:
        is_alone = any(x.role not in walk.owned for x in written)
        frame = walk.frame | {f.ALONE: is_alone}
        uses: list[Any] = [] if walk.train is None else [(f"{walk.train.key} lists", False, None)]
        depths = {train.key: train for train in self.trains}
        for slot, operand in slots.items():
            frame[slot] = operand.key
            if operand.role == "weight":
                frame[f.WEIGHTS] = operand.key
            if operand.role in ("row", "level"):
                width = walk.frame[f.SIZE] if operand.role == "row" else 1
                train = depths.get(operand.key.removesuffix(TANGENT))
                lag, mask = (FIRST, -1) if train is None else (operand.lag, train.depth - 1)
                frame |= {slot + 1: lag, slot + 2: mask, slot + 3: width}
            owner = walk.frame[f.SIZE] if operand.role in walk.owned else None
            uses.append((operand.key, operand in written, _ALONE if is_alone else owner))
        return Job(source, frame, uses)


def _train_slots(train: Train) -> Frame:
    lists = {f.LENGTHS: f"{train.key} lengths", f.LISTS: f"{train.key} lists"}
    return lists | {f.MASK: train.depth - 1, f.UNITS: train.size}


def _listing(train: Train) -> Job:
    frame = _train_slots(train) | {f.FUNCTION: f.LIST, f.FLAGS: f"{train.key} flags"}
    return Job(None, frame, [(frame[f.FLAGS], False, _ALONE), (frame[f.LISTS], True, _ALONE)])


def _with_meetings(jobs: list[Job]) -> list[Job]:
    """Have the threads meet before any job that could race with one since they last met."""
    since: dict[str, set[tuple[bool, Any]]] = {}
    for job in 2 * jobs:  # The second round sees what the end of one step leaves to the next.
        races = any(
            (writes or wrote) and (owner is None or owner != other)
            for key, writes, owner in job.uses
            for wrote, other in since.get(key, ())
        )
        if races or job.frame.get(f.MEETS):
            job.frame[f.MEETS], since = True, {}
        for key, *use in job.uses:
            since.setdefault(key, set()).add((use[0], use[1]))
    return jobs


def prepared(schedule: Schedule) -> tuple[Kernel, Arrays, Arrays]:
    """The kernel, its first variables and its constants."""
    variables = schedule.start() | {FAILURE: jnp.int32(0)}
    tables = {
        key: jax.eval_shape(lambda x=x: x(schedule.first, 1)) for key, x in schedule.tables.items()
    }
    inventory = Inventory(variables | tables)
    return Kernel(schedule, variables, inventory), variables, inventory.constants
