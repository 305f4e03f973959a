"""A circuit's step as a list of stages, and its variables as users see them in a `State`."""

from functools import partial
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from pcdyn.core.errors import InputError
from pcdyn.core.faults import Fault
from pcdyn.core.inputs import AbstractInput, Sampler, as_input
from pcdyn.core.model import State
from pcdyn.core.stepping import LAST_STEP, Stepping
from pcdyn.spiking.engine.cells import Cells, Units
from pcdyn.spiking.engine.feeds import Feed
from pcdyn.spiking.engine.learning import LearningLink
from pcdyn.spiking.engine.link import Link
from pcdyn.spiking.engine.modulation import Modulation
from pcdyn.spiking.engine.part import Part
from pcdyn.spiking.engine.recording import Recorded, choose, listing
from pcdyn.spiking.engine.stages import Arrays, Stage, Train
from pcdyn.spiking.modulators import AbstractModulator, Thinning
from pcdyn.spiking.neurons import AbstractNeuron, AbstractPopulation
from pcdyn.spiking.origin import Origin, changed_delay, continued_weights, lags_of, origin_of
from pcdyn.spiking.projection import Synapses

RASTER = ("*:fired",)
"""What to record so that the masked engine can replay a run, every 32 steps."""

_MAX_IN_FLIGHT = 250_000_000


def named(parts: Any, kind: Any) -> dict[str, Any]:
    """The parts of one kind."""
    return {name: part for name, part in parts.items() if isinstance(part, kind)}


class Schedule:
    """A circuit and its inputs, prepared for a run that continues `state`.

    Attributes:
        stages: One step, in order.
        tables: A sampler for each input that is worked out in advance.
        recorded: What is sampled, by path.
        listed: For each list of spikes, the number of units that it covers.
        summed: The variables that are cleared after each sample.
        rest: What a reset restores: each variable's first value, or None for zeros.
        fixed: The weights that do not change.
        origin: What the last state will keep of each projection.
        conflicts: Where the circuit and the state that it continues may disagree.
    """

    def __init__(
        self,
        parts: dict[str, Any],
        inputs: dict[str, AbstractInput],
        state: State | None,
        stepping: Stepping,
    ) -> None:
        self.inputs, self.state, self.dt = inputs, state, stepping.dt
        self.given = {} if state is None else state.variables()
        self.first = jnp.int32(0) if state is None else state.clock
        self.spike_type = float if stepping.masked else bool
        self.parts: dict[str, Any] = {}
        self.tables: dict[str, Sampler] = {}
        self.origin: dict[str, Origin] = {}
        self.conflicts: list[Fault] = []
        self.is_dithered = state is None or state.dithered
        self._add_parts(parts, stepping)
        self.cells: dict[str, Cells] = named(self.parts, Cells)
        self.links: dict[str, Link] = named(self.parts, Link)
        self.modulations: list[Modulation] = list(named(self.parts, Modulation).values())
        feeds = []
        signalled = {n: x for n, x in named(parts, AbstractModulator).items() if x.takes_input}
        inputs = dict.fromkeys(signalled, as_input(0.0)) | inputs
        for name, given in inputs.items():
            self.parts[name].feed = Feed(
                name, self.parts[name].shape, given, self.dt, stepping.masked
            )
            feeds.append(self.parts[name].feed)
        self.tables |= {key: x for feed in feeds for key, x in feed.tables.items()}

        loggers = named(self.parts, Units | Modulation).values()
        sizes = {key: size for part in loggers for key, size in part.loggable().items()}
        kept = [key for part in self.parts.values() for key in part.flow | part.held]
        weights = [link.key("weight") for link in self.links.values()]
        public = [*sizes, *kept, *weights]
        populations, lists, self.logs = named(self.parts, Units), {}, {}
        wanted = {key for part in self.modulations for key in part.needs()}
        if stepping.record == RASTER:
            self.logs = {x.fired: jnp.zeros(x.size, "uint32") for x in self.cells.values()}
            self.recorded = {key: Recorded(key) for key in self.logs}
        else:
            self.recorded, lists = choose(stepping.record, public, populations)
            wanted |= {x.key for x in self.recorded.values()}
        self.logs |= {key: jnp.zeros(size) for key, size in sizes.items() if key in wanted}
        self.summed = [key for key in self.logs if key.endswith(".spikes")]
        self.listed = {
            path: len(x.units or range(populations[x.key].size)) for path, x in lists.items()
        }
        self.stages = [x for feed in feeds for x in feed.stages] + self._stages(set(self.logs))
        self.stages += [listing(path, populations[x.key], x.units) for path, x in lists.items()]
        self.working = {key: x for feed in feeds for key, x in feed.variables.items()}
        self.fixed = {x.key("weight"): x.weight for x in self.links.values() if type(x) is Link}
        self.rest: dict[str, Array | None] = {train.key: None for train in self.trains}
        for part in self.parts.values():
            for key, first in (part.flow | part.held).items():
                if key not in part.learned:
                    self.rest[key] = None if key in part.zeroed else first
        for part in self.modulations:
            self.rest |= part.outputs(part.flow, set())

    def _add_parts(self, parts: dict[str, Any], stepping: Stepping) -> None:
        populations, projections = named(parts, AbstractPopulation), named(parts, Synapses)
        solver = stepping.solver
        if isinstance(solver, diffrax.AbstractRungeKutta):
            # JAX differentiates the first kind of loop both ways, and the kernel unrolls the other.
            kind = "bounded" if stepping.masked else "lax"
            solver = eqx.tree_at(lambda x: x.scan_kind, solver, kind, is_leaf=lambda x: x is None)
        lags, self.longest_lag = {}, dict.fromkeys(populations, 0)
        for name, synapses in projections.items():
            lags[name] = lags_of(name, parts, self.dt)
            if lags[name][-1] * parts[synapses.source].size > _MAX_IN_FLIGHT:
                raise InputError(
                    f"{name}.delay is too long: its steps times the source's neurons may be at "
                    f"most {_MAX_IN_FLIGHT:,}. Shorten it, or use a larger dt."
                )
            self.longest_lag[synapses.source] = max(
                lags[name][-1], self.longest_lag[synapses.source]
            )

        for name, population in populations.items():
            is_neuron = isinstance(population, AbstractNeuron)
            depth = 1 << self.longest_lag[name].bit_length()
            train = Train(f"{name}:spikes", population.size, depth, counted=not is_neuron)
            self.parts[name] = (
                Cells(name, population, train, self.dt, solver)
                if is_neuron
                else Units(name, population, train)
            )
        for k, thinning in enumerate(named(parts, Thinning).values()):
            units = self.parts[thinning.population]
            units.kept = f"{units.name}:kept"
            self.tables[units.kept] = partial(thinning.kept, k, units.size)
        for name, modulator in named(parts, AbstractModulator).items():
            self.parts[name] = Modulation(name, modulator, named(self.parts, Units), self.dt)
        for name, synapses in projections.items():
            self.origin[name] = origin_of(synapses, lags[name])
            weight = self._first_weights(name, synapses)
            ends = self.parts[synapses.source].train, lags[name], self.parts[synapses.target]
            link = (LearningLink if synapses.active_rule else Link)(name, synapses, weight, *ends)
            if isinstance(link, LearningLink) and synapses.modulator is not None:
                link.modulation = self.parts[synapses.modulator].output("multiplier")
            self.parts[name] = link

    def _first_weights(self, name: str, synapses: Synapses) -> Array:
        """The weights that a projection starts this run with. Any conflicts are noted."""
        weights = self._continued(f"{name}.weight", synapses.weight, synapses.weight.shape)
        old = self._old_origin().get(name)
        if old is None or "first_weights" not in old:
            return weights
        if f"{name}.weight" in self.given:
            weights, conflict = continued_weights(name, synapses, weights, old)
            self.conflicts.append(conflict)
        in_flight = self.given.get(f"{synapses.source}.in_flight")
        if in_flight is not None:
            self.conflicts.append(changed_delay(name, old, self.origin[name], in_flight))
        return weights

    def _old_origin(self) -> dict[str, Origin]:
        return {} if self.state is None else self.state.origin or {}

    def _stages(self, logged: set[str]) -> list[Stage]:
        links = self.links.values()
        stages = [x for part in self.modulations for x in part.refreshing()]
        # 1. Spike sources emit their events.
        for part in self.parts.values():
            stages += part.stages(logged) if type(part) is Units else []
        # 2. Voltage jumps arrive.
        stages += [x for link in links if link.filter is None for x in link.on_pre()]
        # 3. Neurons integrate the currents that the last step left, then spike and reset.
        stages += [x for cells in self.cells.values() for x in cells.stages(logged)]
        # 4. Spikes reach the other synapses, and then rules see the postsynaptic spikes.
        for link in links:
            stages += ([] if link.filter is None else link.on_pre()) + link.on_post()
        # 5. Modulators follow the activity.
        return stages + [x for part in self.modulations for x in part.stages(logged)]

    @property
    def trains(self) -> set[Train]:
        own = {part.train for part in named(self.parts, Units).values()}
        return own | {stage.loop.train for stage in self.stages if stage.loop.train}

    def start(self) -> Arrays:
        """The first variables. A projection or a rule that the state lacks starts afresh.

        Call it before any stage, since it also settles which parts get dither.
        """
        for part in self.parts.values():
            part.is_slow = part.has_slow_variables() if self.is_dithered else None
        variables = self.logs | self.working
        for train in self.trains:
            kind = float if train.counted else self.spike_type
            variables[train.key] = jnp.zeros((train.depth, train.size), kind)
        for name, part in self.parts.items():
            variables |= part.working
            for key, first in (part.flow | part.held).items():
                shape = jax.eval_shape(partial(part.published, key), first).shape
                is_needed = self.state is not None and name in self.cells and key in part.flow
                value = self._continued(key, first, shape, is_needed)
                variables[key] = first if value is first else part.packed(key, value)
            if isinstance(part, LearningLink):
                variables[part.weights] = part.weight
            if isinstance(part, Modulation):
                variables |= part.outputs(variables, set(self.logs))
            if (
                isinstance(part, Units)
                and self.longest_lag[name]
                and (key := part.key("in_flight")) in self.given
            ):
                # Row j was j + 1 steps ago.
                recent = self.given[key][: self.longest_lag[name]].reshape(-1, part.size)
                ring = variables[part.train.key]
                rows = self._rows(part.train, self.first, len(recent))
                variables[part.train.key] = ring.at[rows].set(recent.astype(ring.dtype))
        return variables

    def _continued(self, key: str, first: Array, shape: Any, is_needed: bool = False) -> Array:
        if key in self.given and self.given[key].shape == shape:
            return self.given[key].astype(first.dtype)
        if key in self.given or is_needed:
            found = f"has shape {self.given[key].shape}" if key in self.given else "is missing"
            raise InputError(
                f"The state does not fit this circuit: {key} should have shape {shape}, but "
                f"{found}. Continue from a run of the same circuit."
            )
        return first

    def _rows(self, train: Train, clock: Array, count: int) -> Int[Array, " count"]:
        return (clock - 1 - jnp.arange(count, dtype="int32")) % train.depth

    def published(self, key: str, values: Array) -> Array:
        """A variable, or a recording of it, in the shape that users see."""
        part: Part | None = self.parts.get(key.partition(".")[0])
        return values if part is None else part.published(key, values)

    def finish(self, variables: Arrays, clock: Int[Array, ""]) -> State:
        """The state that a run ends in."""
        flow, held, origin = {}, {}, dict(self.origin)
        if self.state is not None:
            # A part that this circuit leaves out keeps what it had learned.
            for name in self.state.held.keys() - self.parts.keys():
                if "weight" in self.state.held[name]:
                    held[name] = {"weight": self.state.held[name]["weight"]}
            for name, old in self._old_origin().items():
                if name not in self.parts:
                    origin[name] = old
                    if name in self.state.flow and "learned" in old:
                        flow[name] = {x: self.state.flow[name][x] for x in old["learned"]}
        for part in self.modulations:
            if part.learned:
                origin[part.name] = {"learned": dict.fromkeys(part.modulator.learned_variables())}
        for name, part in self.parts.items():
            for side, keys in ((flow, part.flow), (held, part.held)):
                for key in keys:
                    side.setdefault(name, {})[key.partition(".")[2]] = part.published(
                        key, variables[key]
                    )
            if isinstance(part, Link):
                key = part.key("weight")
                weight = (
                    part.first_weight if key in self.fixed else part.published(key, variables[key])
                )
                held.setdefault(name, {})["weight"] = weight
            if isinstance(part, Units) and (lag := self.longest_lag[name]):
                recent = variables[part.train.key][self._rows(part.train, clock, lag)]
                held.setdefault(name, {})["in_flight"] = part.published("", recent.astype(float))
        return State(flow, held, clock, self.dt, origin, self.is_dithered)

    def faults(self, variables: Arrays, last: Array) -> list[Fault]:
        """What may have gone wrong up to that step."""
        cause = f"A run must end within {LAST_STEP:,} steps of time 0"
        is_late = (last < self.first) | (last > LAST_STEP)
        faults = [
            Fault(is_late, cause, "Start afresh from circuit.learned(state).", error=InputError)
        ]
        faults += self.conflicts
        for name, link in self.links.items():
            if link.synapses.sign is not None and link.key("weight") in self.given:
                cause = f"The state's {name}.weight is negative"
                remedy = "Give magnitudes, without a sign."
                faults.append(Fault(link.first_weight.min() < 0, cause, remedy, error=InputError))
        for link in named(self.parts, LearningLink).values():
            faults += link.clock_faults(last)
        for given in self.inputs.values():
            faults += given.sampling_faults(self.first, last, self.dt)
        for part in self.modulations:
            faults += part.instability(variables, last - self.first)
        return faults + [x for part in self.parts.values() for x in part.faults(variables)]
