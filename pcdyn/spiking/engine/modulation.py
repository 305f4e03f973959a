"""The stages of a modulator: hearing the circuit, stepping, and giving its outputs."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from pcdyn.core.faults import Fault
from pcdyn.spiking.engine.cells import Cells, Drive, Units
from pcdyn.spiking.engine.feeds import Feed
from pcdyn.spiking.engine.part import Part
from pcdyn.spiking.engine.stages import AbstractPlace, Arrays, Loop, Stage
from pcdyn.spiking.modulators import CURRENT, AbstractModulator, Reading

# A step that changes the variables by less than this share shows rounding, and not stiffness.
_MIN_RELATIVE_CHANGE = 1e-4
# The stiffest step is tested at its two Gauss points, this far before its end. If the step is
# unstable on average along its length, it is at one of them.
_TESTED_AT = 1 / 2 - 1 / math.sqrt(12), 1 / 2 + 1 / math.sqrt(12)


class Modulation(Part):
    """A modulator, with one set of variables, or one for each unit of its population.

    Attributes:
        shape: The shape of its signal, if it takes one.
        feed: That signal.
        shapes: The shape of each variable and output in one copy.
        inboxes: For each reading, the key under which a step's values are summed.
        used: The outputs that other parts read, by the key that they are kept under.
        watched: The variables whose stability can change. It is tested at both ends of a run, and
            at the moment when these were stiffest.
    """

    def __init__(
        self, name: str, modulator: AbstractModulator, populations: Mapping[str, Units], dt: float
    ) -> None:
        super().__init__(name)
        self.modulator, self.populations, self.dt = modulator, populations, dt
        self.copies = populations[modulator.population].shape if modulator.per_cell else ()
        self.readings = modulator.readings()
        self.feed: Feed | None = None
        self.shape = next((self.copies + x.shape for x in self.readings if x.path is None), ())
        self.names = tuple(first := modulator.first_flow())
        self.shapes = modulator.output_shapes() | {n: x.shape for n, x in first.items()}
        self.flow = {
            self.key(n): jnp.broadcast_to(x, self.copies + x.shape).ravel()
            for n, x in first.items()
        }
        self.inboxes = [
            self.scratch(f"heard {k}", math.prod(self.copies + x.shape))
            for k, x in enumerate(self.readings)
        ]
        self.learned = set(map(self.key, modulator.learned_variables()))
        self.watched = tuple(jax.eval_shape(partial(modulator.watched_changes, dt=dt), first))
        self.changes = {n: self.scratch(f"change {n}", self._size(n)) for n in self.watched}
        if self.watched:
            self.peak = self.scratch("peak stiffness", math.prod(self.copies))
            self.stiffest = {name: f"{self.name}:stiffest {name}" for name in self.names}
            self.stiffest_changes = {
                name: self.scratch(f"stiffest change {name}", self._size(name))
                for name in self.watched
            }
            self.working |= {key: self.flow[self.key(n)] for n, key in self.stiffest.items()}
        self.used: dict[str, str] = {}
        for target, cells in populations.items():
            if isinstance(cells, Cells) and CURRENT + target in self.shapes:
                cells.synaptic.append(partial(_drive, self.output(CURRENT + target)))

    def output(self, name: str) -> Callable[[AbstractPlace], Array]:
        """Keep an output, and give the way to read it at a target."""
        self.used[key := f"{self.name}:{name}"] = name
        return lambda at: (at.target if self._size(name) > 1 else at.shared)[key]

    def loggable(self) -> dict[str, int]:
        shown = (name for name in self.shapes if name not in self.names)
        return {self.key(name): self._size(name) for name in shown}

    def needs(self) -> list[str]:
        """The keys of what it reads that is kept only on request."""
        return [x.path for x in self.readings if x.path and x.variable == "current"]

    def outputs(self, variables: Arrays, logged: set[str]) -> Arrays:
        """The outputs that are used or logged, by key, as these variables give them."""
        found = self._copied(self.modulator.all_outputs)(self._flow(variables))
        return {key: found[name].ravel() for key, name in self._kept(logged).items()}

    def stages(self, logged: set[str]) -> list[Stage]:
        stages = list(map(self._hearing, self.inboxes, self.readings))
        copies = Loop("units", math.prod(self.copies))
        stages.append(Stage(copies, partial(self._step, logged)))
        return [*stages, Stage(copies, self._watch)] if self.watched else stages

    def refreshing(self) -> list[Stage]:
        """What must begin a step. A reset cannot restore outputs that depend on learning."""

        def refresh(at: AbstractPlace) -> None:
            outputs = self._at(at, self.modulator.all_outputs)(self._read_flow(at))
            self._write(at, {key: outputs[name] for key, name in self.used.items()})

        return [Stage(Loop("units", math.prod(self.copies)), refresh)] if self.learned else []

    def _step(self, logged: set[str], at: AbstractPlace) -> None:
        # A modulator has few variables, so all of them get dither.
        dither = self.dither(at)
        noise = None if dither is None else dither.noise

        def advance(flow: Arrays, *heard: Array) -> tuple[Arrays, Arrays]:
            flow = self.modulator.stepped(flow, heard, self.dt, noise)
            return flow, self.modulator.all_outputs(flow)

        start = self._read_flow(at)
        heard = [
            self._read(at, key, reading.shape) / self._divisor(reading)
            for key, reading in zip(self.inboxes, self.readings, strict=True)
        ]
        end, outputs = self._at(at, advance)(start, *heard)
        self._write(at, {self.key(name): value for name, value in end.items()})
        self._write(at, {key: outputs[name] for key, name in self._kept(logged).items()})
        self._write(at, dict.fromkeys(self.inboxes, jnp.zeros(())))
        for name, key in self.changes.items():
            self._write(at, {key: jax.lax.stop_gradient(end[name] - start[name])})

    def _watch(self, at: AbstractPlace) -> None:
        """Keep the variables of the stiffest moment so far.

        As in Hairer and Wanner's detection of stiffness, that is where the slope differs most
        between the two ends of a step, for the distance moved.
        """
        end = jax.lax.stop_gradient(self._read_flow(at))
        last = {name: self._read(at, key, self.shapes[name]) for name, key in self.changes.items()}
        following = self._at(at, partial(self.modulator.watched_changes, dt=self.dt))(end)

        def squared(values: Iterable[Array]) -> Any:
            return sum(x * x if self.copies else jnp.sum(x * x) for x in values)

        bend = squared(following[name] - last[name] for name in self.watched)
        floor = squared(_MIN_RELATIVE_CHANGE * end[name] for name in self.watched)
        distance = squared(last.values()) + floor
        stiffness = jax.lax.stop_gradient(jnp.where(distance > 0, bend / distance, 0))

        peak = self._read(at, self.peak, ())
        is_stiffest = stiffness > peak
        self._write(at, {self.peak: jnp.where(is_stiffest, stiffness, peak)})
        for keys, values in (self.stiffest, end), (self.stiffest_changes, last):
            for name, key in keys.items():
                old = self._read(at, key, self.shapes[name])
                self._write(at, {key: jnp.where(is_stiffest, values[name], old)})

    def _read(self, at: AbstractPlace, key: str, shape: tuple[int, ...]) -> Array:
        return at.unit[key] if self.copies else at.whole[key].reshape(shape)

    def _read_flow(self, at: AbstractPlace) -> Arrays:
        return {name: self._read(at, self.key(name), self.shapes[name]) for name in self.names}

    def _write(self, at: AbstractPlace, values: Arrays) -> None:
        for key, value in values.items():
            if self.copies:
                at.unit[key] = value
            else:
                at.whole[key] = value.ravel()

    def _at(self, at: AbstractPlace, function: Callable[..., Any]) -> Callable[..., Any]:
        """A function of one copy, for all the copies that the place covers."""
        return self._copied(function) if at.number().ndim else function

    def _hearing(self, key: str, reading: Reading) -> Stage:
        size, units = self.working[key].size, self.populations.get(reading.population)

        def hear(at: AbstractPlace) -> None:
            if units is None:
                assert self.feed is not None
                at.unit[key] = self.feed.level(at)
            else:
                value = at.count() if is_rate else at.unit[units.key(reading.variable)]
                (at.unit if size > 1 else at.shared).add(key, value)

        is_rate = reading.variable == "rate"
        if units is None:
            return Stage(Loop("units", size), hear)
        loop = Loop("fired", units.size, units.train) if is_rate else Loop("units", units.size)
        return Stage(loop, hear)

    def _divisor(self, reading: Reading) -> float:
        """What turns a step's sum into a mean, and spikes into a rate."""
        if reading.path is None:
            return 1
        cells = self.populations[reading.population].size // math.prod(self.copies + reading.shape)
        return cells * self.dt if reading.variable == "rate" else cells

    def instability(self, variables: Arrays, steps: Array) -> list[Fault]:
        """Whether the steps were unstable, given the last variables."""
        stiffest = [self._before_stiffest(variables, x) for x in _TESTED_AT if self.watched]
        flows = [self._flow(x) for x in (self.flow, *stiffest, variables)]
        if self.copies and self.names:
            # Without a stiffest copy, an unstable one shows by ending up furthest from 0.
            sizes = variables[self.peak] if self.watched else sum(map(abs, flows[-1].values()))
            flows = jax.tree.map(lambda x: x[jnp.argmax(sizes)], flows)
        arrays, rest = eqx.partition((self.modulator, flows), eqx.is_array)
        modulator, flows = eqx.combine(jax.lax.stop_gradient(arrays), rest)
        return modulator.step_faults(flows, self.dt, steps)

    def _before_stiffest(self, variables: Arrays, share: float) -> Arrays:
        """The variables at this share of a step before the end of the stiffest one."""
        found = {self.key(name): variables[key] for name, key in self.stiffest.items()}
        for name, key in self.stiffest_changes.items():
            found[self.key(name)] -= share * variables[key]
        return found

    def published(self, key: str, values: Array) -> Array:
        shape = self.shapes[key.partition(".")[2]]
        return values.reshape(*values.shape[:-1], *self.copies, *shape)

    def _size(self, name: str) -> int:
        return math.prod(self.copies + self.shapes[name])

    def _kept(self, logged: set[str]) -> dict[str, str]:
        keys = {self.key(name): name for name in self.shapes}
        return self.used | {key: name for key, name in keys.items() if key in logged}

    def _flow(self, variables: Arrays) -> Arrays:
        lead = (-1,) * bool(self.copies)
        return {n: variables[self.key(n)].reshape(lead + self.shapes[n]) for n in self.names}

    def _copied(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.vmap(function, axis_size=math.prod(self.copies)) if self.copies else function


def _drive(read: Callable[[AbstractPlace], Array], at: AbstractPlace) -> Drive:
    current = read(at)
    return Drive(mean=lambda v: current, effective=lambda v: current)
