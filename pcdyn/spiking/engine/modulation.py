"""The stages of a modulator: hearing the circuit, stepping, and giving its outputs."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from pcdyn.core.faults import Fault
from pcdyn.spiking.engine.cells import Cells, Units
from pcdyn.spiking.engine.feeds import Feed
from pcdyn.spiking.engine.part import Part
from pcdyn.spiking.engine.stages import AbstractPlace, Arrays, Loop, Stage
from pcdyn.spiking.modulators import CURRENT, AbstractModulator, Reading


class Modulation(Part):
    """A modulator, with one set of variables, or one for each unit of its population.

    Attributes:
        shape: The shape of its signal, if it takes one.
        feed: That signal.
        shapes: The shape of each variable and output in one copy.
        inboxes: For each reading, the key under which a step's values are summed.
        used: The outputs that other parts read, by the key that they are kept under.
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
        def advance(flow: Arrays, *heard: Array) -> tuple[Arrays, Arrays]:
            flow = self.modulator.stepped(flow, heard, self.dt)
            return flow, self.modulator.all_outputs(flow)

        def step(at: AbstractPlace) -> None:
            side = at.unit if self.copies else at.whole

            def read(key: str, shape: tuple[int, ...]) -> Array:
                return side[key] if self.copies else side[key].reshape(shape)

            flow = {name: read(self.key(name), self.shapes[name]) for name in self.names}
            pairs = zip(self.inboxes, self.readings, strict=True)
            heard = [read(key, x.shape) / self._divisor(x) for key, x in pairs]
            flow, outputs = (self._copied(advance) if at.number().ndim else advance)(flow, *heard)
            written = {self.key(name): x for name, x in flow.items()}
            written |= {key: outputs[name] for key, name in self._kept(logged).items()}
            for key, value in (written | dict.fromkeys(self.inboxes, jnp.zeros(()))).items():
                side[key] = value if self.copies else value.ravel()

        loop = Loop("units", math.prod(self.copies))
        return [*map(self._hearing, self.inboxes, self.readings), Stage(loop, step)]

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
        """Whether the steps are unstable at the first variables, or at these."""
        flows = [self._flow(x) for x in (self.flow, variables)]
        if self.copies and self.names:  # An unstable copy ends up furthest from 0.
            furthest = jnp.argmax(sum(map(abs, flows[-1].values())))
            flows = jax.tree.map(lambda x: x[furthest], flows)
        arrays, rest = eqx.partition((self.modulator, flows), eqx.is_array)
        modulator, flows = eqx.combine(jax.lax.stop_gradient(arrays), rest)
        return modulator.step_faults(flows, self.dt, steps)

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


def _drive(read: Callable[[AbstractPlace], Array], at: AbstractPlace) -> Callable[[Array], Array]:
    current = read(at)
    return lambda v: current
