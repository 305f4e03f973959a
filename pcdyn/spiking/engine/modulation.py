"""The stages of a modulator."""

import diffrax
import jax.numpy as jnp
from jaxtyping import Array

from pcdyn.spiking.engine.cells import Units, solver_step
from pcdyn.spiking.engine.feeds import Feed
from pcdyn.spiking.engine.part import Part
from pcdyn.spiking.engine.stages import AbstractPlace, Loop, Stage
from pcdyn.spiking.modulators import AbstractModulator


class Modulation(Part):
    """A modulator, with one set of variables, or one for each unit of its population."""

    def __init__(self, name: str, modulator: AbstractModulator, heard: Units, dt: float) -> None:
        super().__init__(name)
        self.modulator, self.heard, self.dt = modulator, heard, dt
        self.shape = heard.shape if modulator.per_cell else ()
        self.size = heard.size if modulator.per_cell else 1
        self.feed: Feed | None = None
        self.names = tuple(first := modulator.initial_flow())
        self.flow = {self.key(name): jnp.full(self.size, x, float) for name, x in first.items()}
        self.spikes = self.scratch("spikes", 1)

    def multiplier(self, at: AbstractPlace) -> Array:
        side = at.target if self.modulator.per_cell else at.shared
        return self.modulator.multiplier({name: side[self.key(name)] for name in self.names})

    def loggable(self) -> list[str]:
        return [] if "multiplier" in self.names else [self.key("multiplier")]

    def stages(self, logged: set[str]) -> list[Stage]:
        def step(at: AbstractPlace) -> None:
            if self.modulator.per_cell:
                signals = [at.count() / self.dt]
            else:
                signals, at.unit[self.spikes] = (
                    [at.unit[self.spikes] / (self.heard.size * self.dt)],
                    0,
                )
            signals += [] if self.feed is None else [self.feed.level(at)]
            flow = {name: at.unit[self.key(name)] for name in self.names}
            field = lambda flow: self.modulator.vector_field(flow, *signals)  # noqa: E731
            flow = solver_step(diffrax.Euler(), field, flow, self.dt)
            for name, value in flow.items():
                at.unit[self.key(name)] = value
            if self.key("multiplier") in logged:
                at.unit[self.key("multiplier")] = self.modulator.multiplier(flow)

        if self.modulator.per_cell:
            return [Stage(Loop("units", self.size, self.heard.train), step)]
        fired = Loop("fired", self.heard.size, self.heard.train)
        return [
            Stage(fired, lambda at: at.shared.add(self.spikes, at.count())),
            Stage(Loop("units", 1), step),
        ]

    def published(self, key: str, values: Array) -> Array:
        return values.reshape(*values.shape[:-1], *self.shape)
