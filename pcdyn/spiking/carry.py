"""A circuit's variables: as the engines hold them, and as users see them in a `State`."""

from functools import partial
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pcdyn.core.errors import InputError
from pcdyn.core.in_place import Arrays, get
from pcdyn.core.model import AbstractStepper, State
from pcdyn.core.native import native
from pcdyn.core.stepping import whole_steps
from pcdyn.spiking import event_driven
from pcdyn.spiking import masked as masked_engine
from pcdyn.spiking.cells import Cells
from pcdyn.spiking.link import Link
from pcdyn.spiking.modulators import AbstractModulator
from pcdyn.spiking.neurons import AbstractNeuron, AbstractPopulation
from pcdyn.spiking.projection import Synapses
from pcdyn.spiking.wiring import Layout

Carry = dict[str, dict[str, Any]]
"""Each part's variables under its name, and each population's recent spikes under `HISTORY`."""

HISTORY = "recent spikes"
_HELD = {"weight", "refractory_until", "in_flight"}
_WORKING = {"change", "unstable_v", "unstable_step"}
_MOST_IN_FLIGHT = 250_000_000


def named(parts: Any, kind: type) -> dict[str, Any]:
    """The parts of one kind."""
    return {name: part for name, part in parts.items() if isinstance(part, kind)}


class CircuitVariables(AbstractStepper):
    """The half of a circuit's stepper that starts, observes and finishes a run."""

    def __init__(
        self, parts: dict[str, Any], dt: float, solver: diffrax.AbstractSolver, masked: bool
    ) -> None:
        self.dt, self.masked = dt, masked
        self.engine: Any = masked_engine if masked else event_driven
        self.populations: dict[str, AbstractPopulation] = named(parts, AbstractPopulation)
        self.modulators: dict[str, AbstractModulator] = named(parts, AbstractModulator)
        self.cells = {n: Cells(x, dt, solver) for n, x in named(parts, AbstractNeuron).items()}
        self.links: dict[str, Link] = {}
        self.longest_lag = dict.fromkeys(self.populations, 0)
        for name, synapses in named(parts, Synapses).items():
            # Jumps land before neurons fire, so a neuron's spike can only make one a step later.
            waits = synapses.tau is None and synapses.source in self.cells
            lag = waits + whole_steps(synapses.delay, dt, f"{name}.delay")
            if lag * self.populations[synapses.source].size > _MOST_IN_FLIGHT:
                raise InputError(
                    f"{name}.delay is too long: its steps times the source's neurons may be at "
                    f"most {_MOST_IN_FLIGHT:,}. Shorten it, or use a larger dt."
                )
            self.links[name] = Link(synapses, lag, dt)
            self.longest_lag[synapses.source] = max(lag, self.longest_lag[synapses.source])

    def at_rest(self) -> Carry:
        """The variables that a reset restores."""
        rest = {name: part.at_rest() for name, part in (self.cells | self.links).items()}
        for name, modulator in self.modulators.items():
            rest[name] = {key: jnp.asarray(x, float) for key, x in modulator.initial_flow().items()}
        return rest

    def blank_log(self) -> Arrays:
        log = {f"{name}.spikes": jnp.zeros(x.size) for name, x in self.populations.items()}
        return log | {f"{name}.current": log[f"{name}.spikes"] for name in self.cells}

    def start(self, state: State | None) -> Carry:
        carry = self.at_rest()
        for name, link in self.links.items():
            carry[name]["weight"] = link.wiring.weights.pack(link.synapses.weight)
        if state is not None:
            carry = {name: self._continued(name, values, state) for name, values in carry.items()}
        for name, cells in self.cells.items():
            carry[name] |= cells.watch()
        return carry | {HISTORY: {name: self._history(name, state) for name in self.populations}}

    def _continued(self, name: str, fresh: Arrays, state: State) -> Arrays:
        """A part's variables from a state. A projection or a rule that it lacks starts afresh."""
        given: Arrays = {**state.flow.get(name, {}), **state.held.get(name, {})}
        values = dict(fresh)
        for key, blank in fresh.items():
            shape = jax.eval_shape(partial(self.publish, f"{name}.{key}"), blank).shape
            if key in given and given[key].shape == shape:
                value, layout = given[key].astype(blank.dtype), self._layout(name, key)
                values[key] = layout.pack(value) if layout else value.reshape(blank.shape)
            elif key in given or (name in self.cells and key not in _HELD):
                found = f"has shape {given[key].shape}" if key in given else "is missing"
                raise InputError(
                    f"The state does not fit this circuit: {name}.{key} should have shape "
                    f"{shape}, but {found}. Continue from a run of the same circuit."
                )
        return values

    def _history(self, name: str, state: State | None) -> Any:
        """A population's recent spikes. Row j of a state's "in_flight" was j + 1 steps ago."""
        lag, size = self.longest_lag[name], self.populations[name].size
        history = self.engine.History.empty(lag + 1, size, counted=name not in self.cells)
        if state is None or not lag or "in_flight" not in state.held.get(name, {}):
            return history
        in_flight = state.held[name]["in_flight"][:lag].reshape(-1, size).astype(float)

        def fill(history: Any) -> Any:
            def note(age: Array, history: Any) -> Any:
                return history.with_step(state.clock - 1 - age, get(in_flight, age))

            return lax.fori_loop(jnp.int32(0), jnp.int32(len(in_flight)), note, history)

        return fill(history) if self.masked else native(fill, history)

    def _in_flight(self, name: str, history: Any, clock: Array) -> Float[Array, "lag neurons"]:
        steps = clock - 1 - jnp.arange(self.longest_lag[name], dtype="int32")
        return jax.vmap(lambda step: history.at(step).counts)(steps)

    def _layout(self, name: str, key: str) -> Layout | None:
        """How a variable of a projection lies in rows, if it does."""
        link = self.links.get(name)
        if link is not None and key == "weight":
            return link.wiring.weights
        return link.wiring.synapses if link is not None and key in link.variables else None

    def publish(self, path: str, recording: Array) -> Array:
        name, key = path.split(".")
        if layout := self._layout(name, key):
            return layout.unpack(recording)
        if name in self.populations:
            return recording.reshape(*recording.shape[:-1], *self.populations[name].shape)
        return recording

    def observables(self, carry: Carry) -> Arrays:
        values = {f"{name}.{key}": value for name, key, value in _public(carry)}
        for name, modulator in self.modulators.items():
            values[f"{name}.multiplier"] = modulator.multiplier(carry[name])
        return values

    def finish(self, carry: Carry, clock: Int[Array, ""], given: State | None) -> State:
        flow, held = {}, {}
        # A projection that this circuit leaves out keeps the weights that it had learned.
        for name, values in ({} if given is None else given.held).items():
            if name not in carry and "weight" in values:
                held[name] = {"weight": values["weight"]}
        travelling = [
            (name, "in_flight", self._in_flight(name, history, clock))
            for name, history in carry[HISTORY].items()
            if self.longest_lag[name]
        ]
        for name, key, value in _public(carry) + travelling:
            side = held if key in _HELD or self._layout(name, key) else flow
            side.setdefault(name, {})[key] = self.publish(f"{name}.{key}", value)
        return State(flow, held, clock, self.dt)


def _public(carry: Carry) -> list[tuple[str, str, Array]]:
    return [
        (name, key, value)
        for name, values in carry.items()
        for key, value in values.items()
        if name != HISTORY and key not in _WORKING
    ]
