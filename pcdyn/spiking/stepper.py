"""One step of a circuit, in order, for either engine."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pcdyn.core.errors import InputError
from pcdyn.core.events import uniform_per_step
from pcdyn.core.faults import Fault
from pcdyn.core.in_place import Arrays, get, put
from pcdyn.core.inputs import AbstractInput
from pcdyn.core.model import AbstractStepper, State
from pcdyn.core.stepping import whole_steps
from pcdyn.spiking import event_driven
from pcdyn.spiking import masked as masked_engine
from pcdyn.spiking.cells import Cells, solver_step
from pcdyn.spiking.link import Link, Moment
from pcdyn.spiking.modulators import AbstractModulator, Thinning
from pcdyn.spiking.neurons import AbstractNeuron, AbstractPopulation
from pcdyn.spiking.projection import Synapses

Carry = dict[str, Arrays]
"""Each part's variables, under its name."""

_HELD = {"weight", "refractory_steps", "in_flight"}
_WORKING = {"change", "lowest", "lowest_step", "fired"}


class CircuitStepper(AbstractStepper):
    """A circuit and its inputs, prepared for steps of `dt`."""

    populations: dict[str, AbstractPopulation]
    cells: dict[str, Cells]
    links: OrderedDict[str, Link]
    modulators: dict[str, AbstractModulator]
    thinnings: dict[str, Thinning]
    inputs: dict[str, AbstractInput]
    dt: float = eqx.field(static=True)

    def __init__(
        self,
        parts: dict[str, Any],
        inputs: dict[str, AbstractInput],
        dt: float,
        solver: diffrax.AbstractSolver,
        surrogate: Float[Array, ""] | None,
    ) -> None:
        def of(kind: type) -> dict[str, Any]:
            return {name: part for name, part in parts.items() if isinstance(part, kind)}

        self.inputs, self.dt = inputs, dt
        self.populations, self.modulators = of(AbstractPopulation), of(AbstractModulator)
        self.thinnings = {part.population: part for part in of(Thinning).values()}
        self.cells = {
            name: Cells(x, dt, solver, surrogate) for name, x in of(AbstractNeuron).items()
        }
        self.links = OrderedDict()
        for name, synapses in of(Synapses).items():
            # Jumps land before neurons fire, so a neuron's spike can only make one a step later.
            waits = synapses.tau is None and synapses.source in self.cells
            lag = waits + whole_steps(synapses.delay, dt, f"{name}.delay")
            self.links[name] = Link(synapses, lag, dt)

    def step(
        self, carry: Carry, drive: dict[str, Arrays], clock: Int[Array, ""], *, masked: bool
    ) -> tuple[Carry, Arrays]:
        engine: Any = masked_engine if masked else event_driven
        carry = {name: dict(values) for name, values in carry.items()}
        spikes = {name: drive["input"][name] for name in self.populations if name not in self.cells}
        spikes = {name: self._thinned(name, counts, drive) for name, counts in spikes.items()}
        listed, recorded = {}, {}

        def arriving(name: str, lag: int = 0) -> Any:
            """The spikes that a population fired `lag` steps ago, in the engine's form."""
            if (name, lag) not in listed:
                counts = spikes[name] if lag == 0 else _in_flight(carry[name], clock - lag)
                listed[name, lag] = engine.gather(counts, carry[name][f"fired {lag}"])
                carry[name][f"fired {lag}"] = listed[name, lag].fired
            return listed[name, lag]

        multipliers = {name: x.multiplier(carry[name]) for name, x in self.modulators.items()}

        def moment(link: Link) -> Moment:
            factor, modulator = link.synapses.plasticity, link.synapses.modulator
            return Moment(clock * self.dt, factor * multipliers[modulator] if modulator else factor)

        def deliver(link: Link, values: Arrays) -> Arrays:
            pre = arriving(link.synapses.source, link.lag)
            values = link.decayed(values)
            if "activation" in values:
                values = engine.raise_traces(values, {"activation": False}, pre)
            values = engine.on_pre(link, values, pre, moment(link))
            return engine.raise_traces(values, _nearest(link.pre_traces), pre)

        # 1. Voltage jumps arrive, and currents are summed as the last step left them.
        inbox = {name: _empty_inbox(cells) for name, cells in self.cells.items()}
        current = {name: drive["input"].get(name, inbox[name]["jump"]) for name in self.cells}
        for name, link in self.links.items():
            target = link.synapses.target
            if link.is_current:
                current[target] += link.synapses.sign * carry[name]["current"]
            else:
                carry[name] = deliver(link, carry[name] | inbox[target])
                inbox[target] = {key: carry[name].pop(key) for key in inbox[target]}

        # 2. Neurons integrate, spike and reset.
        for name, cells in self.cells.items():
            values, fired = cells.step(carry[name], current[name], inbox[name], clock)
            carry[name] |= values
            spikes[name] = self._thinned(name, fired, drive)
            recorded[f"{name}.current"] = current[name]

        # 3. Spikes reach current synapses, and then rules see the postsynaptic spikes.
        for name, link in self.links.items():
            if link.is_current:
                carry[name] = deliver(link, carry[name])
            if link.rule is not None:
                post = arriving(link.synapses.target)
                values = engine.on_post(link, carry[name], post, moment(link))
                carry[name] = engine.raise_traces(values, _nearest(link.post_traces), post)

        # 4. Modulators follow the rates, and delayed spikes set off.
        for name, modulator in self.modulators.items():
            size = self.populations[modulator.population].size
            rate = arriving(modulator.population).total / (size * self.dt)
            field = partial(modulator.vector_field, rate=rate)
            carry[name] = solver_step(diffrax.Euler(), field, carry[name], self.dt)
        for name, counts in spikes.items():
            if (ring := carry[name].get("in_flight")) is not None:
                carry[name]["in_flight"] = put(ring, counts, clock % len(ring))
            recorded[f"{name}.spikes"] = counts
        return carry, recorded

    def _thinned(self, name: str, counts: Array, drive: dict[str, Arrays]) -> Array:
        return counts * drive["kept"][name] if name in self.thinnings else counts

    def sampler(self) -> Callable[[Int[Array, ""], int], dict[str, Arrays]]:
        samplers = {name: given.sampler(self.dt) for name, given in self.inputs.items()}

        def sample(first: Int[Array, ""], count: int) -> dict[str, Arrays]:
            drives = {name: self._per_neuron(name, f(first, count)) for name, f in samplers.items()}
            kept = {
                name: uniform_per_step(x.seed, first, count, self.populations[name].size) < x.keep
                for name, x in self.thinnings.items()
            }
            return {"input": drives, "kept": kept}

        return sample

    def _per_neuron(self, name: str, values: Array) -> Float[Array, "steps neurons"]:
        population = self.populations[name]
        if values.shape[1:] not in ((), (1,), (population.size,), population.shape):
            raise InputError(
                f'The input to "{name}" has shape {values.shape[1:]}, but the population has '
                f"shape {population.shape}. Give one value, or one for each neuron."
            )
        values = values.reshape(len(values), -1).astype(float)
        return jnp.broadcast_to(values, (len(values), population.size))

    def _at_rest(self) -> Carry:
        """Everything that a reset restores."""
        rest = {name: {} for name in self.populations}
        rest |= {name: cells.at_rest() for name, cells in self.cells.items()}
        rest |= {name: link.at_rest() for name, link in self.links.items()}
        for name, modulator in self.modulators.items():
            rest[name] = {key: jnp.asarray(x, float) for key, x in modulator.initial_flow().items()}
        for name, population in self.populations.items():
            if longest := max(self._lags(name)):
                rest[name]["in_flight"] = jnp.zeros((longest, population.size))
        return rest

    def _lags(self, name: str) -> set[int]:
        return {0} | {link.lag for link in self.links.values() if link.synapses.source == name}

    def reset(self, carry: Carry, when: Callable[..., Any]) -> Carry:
        rest = self._at_rest()
        changing = {name: {key: carry[name][key] for key in rest[name]} for name in rest}
        changed = when(lambda _: self._at_rest(), changing)
        return {name: carry[name] | changed[name] for name in carry}

    def start(self, state: State | None) -> Carry:
        carry = self._at_rest()
        for name, link in self.links.items():
            carry[name]["weight"] = link.wiring.weights.pack(link.synapses.weight)
        if state is not None:
            carry = self._continued(carry, state)
        for name, cells in self.cells.items():
            carry[name] |= cells.watch()
        for name, population in self.populations.items():
            carry[name] |= {
                f"fired {lag}": jnp.zeros(population.size, "int32") for lag in self._lags(name)
            }
        return carry

    def _continued(self, carry: Carry, state: State) -> Carry:
        """Take what the state holds. Projections and rules that it lacks start afresh."""
        for name, values in carry.items():
            given = state.flow.get(name, {}) | state.held.get(name, {})
            for key, fresh in values.items():
                shape = jax.eval_shape(partial(self.publish, f"{name}.{key}"), fresh).shape
                if key == "in_flight" and key in given and given[key].shape[1:] == shape[1:]:
                    values[key] = _resized(
                        given[key].reshape(-1, fresh.shape[1]), fresh, state.clock
                    )
                elif key in given and given[key].shape == shape:
                    layout = self._layout(name, key)
                    value = given[key].astype(fresh.dtype)
                    values[key] = layout.pack(value) if layout else value.reshape(fresh.shape)
                elif key in given or (name in self.cells and key not in _HELD):
                    found = f"has shape {given[key].shape}" if key in given else "is missing"
                    raise InputError(
                        f"The state does not fit this circuit: {name}.{key} should have shape "
                        f"{shape}, but {found}. Continue from a run of the same circuit."
                    )
        return carry

    def _layout(self, name: str, key: str) -> Any:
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

    def _public(self, carry: Carry) -> dict[tuple[str, str], Array]:
        return {
            (name, key): value
            for name, values in carry.items()
            for key, value in values.items()
            if key.split()[0] not in _WORKING
        }

    def observables(self, carry: Carry) -> Arrays:
        values = {f"{name}.{key}": value for (name, key), value in self._public(carry).items()}
        for name, modulator in self.modulators.items():
            values[f"{name}.multiplier"] = modulator.multiplier(carry[name])
        return values

    def finish(self, carry: Carry, clock: Int[Array, ""], given: State | None) -> State:
        flow, held = {}, {}
        # A projection that this circuit leaves out keeps the weights that it had learned.
        for name, values in {} if given is None else given.held.items():
            if name not in carry and "weight" in values:
                held[name] = {"weight": values["weight"]}
        for (name, key), value in self._public(carry).items():
            side = held if key in _HELD or self._layout(name, key) else flow
            side.setdefault(name, {})[key] = self.publish(f"{name}.{key}", value)
        return State(flow, held, clock, self.dt)

    def faults(self, carry: Carry, start: Array, end: Array) -> list[Fault]:
        faults = [
            x for given in self.inputs.values() for x in given.sampling_faults(start, end, self.dt)
        ]
        return faults + [
            x for name, cells in self.cells.items() for x in cells.faults(name, carry[name])
        ]


def _empty_inbox(cells: Cells) -> Arrays:
    return dict.fromkeys(("jump", "events"), jnp.zeros(cells.neuron.size))


def _nearest(traces: dict[str, Any]) -> dict[str, bool]:
    return {name: trace.nearest for name, trace in traces.items()}


def _in_flight(values: Arrays, step: Int[Array, ""]) -> Array:
    """The spikes of a recent step, from a ring that holds step k in row k modulo its length."""
    return get(values["in_flight"], step % len(values["in_flight"]))


def _resized(ring: Array, empty: Array, clock: Int[Array, ""]) -> Array:
    """A ring of spikes, moved into one of another length."""
    steps = clock - 1 - jnp.arange(min(len(ring), len(empty)))
    return empty.at[steps % len(empty)].set(ring[steps % len(ring)].astype(float))
