"""One step of a circuit, in order, for either engine."""

from functools import partial
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pcdyn.core.errors import InputError
from pcdyn.core.events import uniform_per_step
from pcdyn.core.faults import Fault
from pcdyn.core.in_place import Arrays, get
from pcdyn.core.inputs import AbstractInput
from pcdyn.core.native import isolated
from pcdyn.spiking.carry import HISTORY, Carry, CircuitVariables
from pcdyn.spiking.cells import solver_step
from pcdyn.spiking.link import Link, Moment
from pcdyn.spiking.modulators import Thinning

Drive = dict[str, Arrays]


class CircuitStepper(CircuitVariables):
    """A circuit and its inputs, prepared for steps of `dt`."""

    def __init__(
        self,
        parts: dict[str, Any],
        inputs: dict[str, AbstractInput],
        dt: float,
        solver: diffrax.AbstractSolver,
        surrogate: Array | None,
        masked: bool,
    ) -> None:
        super().__init__(parts, dt, solver, masked)
        self.inputs, self.surrogate = inputs, surrogate
        self.samplers = {
            name: given.aimed(name, self.populations[name].shape).sampler(dt)
            for name, given in inputs.items()
        }
        self.thinnings = {x.population: x for x in parts.values() if isinstance(x, Thinning)}

    def step(self, carry: Carry, log: Arrays, drive: Drive, clock: Array) -> tuple[Carry, Arrays]:
        carry, log = {name: dict(values) for name, values in carry.items()}, dict(log)
        engine, history = self.engine, carry[HISTORY]

        # 1. Spike sources emit their events.
        for name in [name for name in self.populations if name not in self.cells]:
            counts = drive["input"].get(name, jnp.zeros(self.populations[name].size))
            emitted = history[name].with_step(clock, counts)
            history[name] = self._thinned(name, emitted, drive, clock)

        # 2. Voltage jumps arrive. `heard` shows XLA that a history was read before it changes.
        inbox: dict[str, Any] = {name: {"jump": 0.0, "events": 0.0} for name in self.cells}
        heard: dict[str, Any] = dict.fromkeys(self.populations, 0)
        for name, link in self.links.items():
            if not link.is_current:
                source, target = link.synapses.source, link.synapses.target
                size = self.populations[target].size
                sums = {key: jnp.full(size, x, float) for key, x in inbox[target].items()}
                values = self._deliver(link, link.decayed(carry[name]) | sums, carry, clock)
                heard[source] += sum(get(values[key], 0) for key in ("jump", *link.pre_traces))
                inbox[target] = {key: values.pop(key) for key in inbox[target]}
                carry[name] = values

        # 3. Neurons integrate the currents that the last step left, then spike and reset.
        for name, cells in self.cells.items():
            if f"{name}.current" in log:
                log[f"{name}.current"] = isolated(partial(self._current, name, carry, drive))
            carry[name] |= isolated(partial(self._integrate, name, carry, drive, inbox, clock))
            carry[name], spiked = engine.fire(
                cells, carry[name], history[name], clock, self.surrogate, heard[name]
            )
            history[name] = self._thinned(name, spiked, drive, clock)

        # 4. Spikes reach current synapses, and then rules see the postsynaptic spikes.
        involved = []
        for name, link in self.links.items():
            post = history[link.synapses.target].at(clock)
            involved += [history[link.synapses.source].at(clock - link.lag), post]
            if link.is_current:
                carry[name] = link.decayed(carry[name], post.length)
        links = {name: carry[name] for name in self.links}
        carry |= engine.if_any(involved, partial(self._transmit, carry, clock), links)

        # 5. Modulators follow the rates.
        for name, modulator in self.modulators.items():
            size = self.populations[modulator.population].size
            rate = history[modulator.population].at(clock).total / (size * self.dt)
            field = partial(modulator.vector_field, rate=rate)
            carry[name] = solver_step(diffrax.Euler(), field, carry[name], self.dt)

        for name in self.populations:
            if f"{name}.spikes" in log:
                log = engine.raise_traces(log, {f"{name}.spikes": False}, history[name].at(clock))
        return carry, log

    def _transmit(self, carry: Carry, clock: Array, links: Carry) -> Carry:
        links = dict(links)
        for name, link in self.links.items():
            if link.is_current:
                links[name] = self._deliver(link, links[name], carry, clock)
            if link.rule is not None:
                post = carry[HISTORY][link.synapses.target].at(clock)
                moment = self._moment(link, carry, clock)
                values = self.engine.on_post(link, links[name], post, moment)
                links[name] = self.engine.raise_traces(values, _nearest(link.post_traces), post)
        return links

    def _integrate(self, name: str, carry: Carry, drive: Drive, inbox: Any, clock: Array) -> Arrays:
        current = self._current(name, carry, drive)
        return self.cells[name].integrate(carry[name], current, inbox[name], clock)

    def _current(self, name: str, carry: Carry, drive: Drive) -> Float[Array, " neurons"]:
        current = drive["input"].get(name, 0.0)
        for projection, link in self.links.items():
            if link.is_current and link.synapses.target == name:
                current += link.synapses.sign * carry[projection]["current"]
        return jnp.broadcast_to(jnp.asarray(current, float), self.populations[name].size)

    def _deliver(self, link: Link, values: Arrays, carry: Carry, clock: Array) -> Arrays:
        pre = carry[HISTORY][link.synapses.source].at(clock - link.lag)
        if "activation" in values:
            values = self.engine.raise_traces(values, {"activation": False}, pre)
        values = self.engine.on_pre(link, values, pre, self._moment(link, carry, clock))
        return self.engine.raise_traces(values, _nearest(link.pre_traces), pre)

    def _moment(self, link: Link, carry: Carry, clock: Array) -> Moment:
        factor, name = link.synapses.plasticity, link.synapses.modulator
        if name is not None and factor is not None:
            factor = factor * self.modulators[name].multiplier(carry[name])
        return Moment(clock * self.dt, factor)

    def _thinned(self, name: str, history: Any, drive: Drive, clock: Array) -> Any:
        return history.thinned(clock, drive["kept"][name]) if name in self.thinnings else history

    def sample(self, first: Int[Array, ""], count: int) -> Drive:
        given = {name: self._flat(name, f(first, count)) for name, f in self.samplers.items()}
        kept = {}
        for k, (name, thinning) in enumerate(self.thinnings.items()):
            # Populations that are thinned with one seed must not lose the same spikes.
            seed = thinning.seed + jnp.uint32(k * 0x9E3779B9 % 2**32)
            draws = uniform_per_step(seed, first, count, self.populations[name].size)
            kept[name] = draws < thinning.keep
        return {"input": given, "kept": kept}

    def _flat(self, name: str, values: Array) -> Float[Array, "steps #neurons"]:
        population = self.populations[name]
        if values.shape[1:] not in ((), (1,), (population.size,), population.shape):
            raise InputError(
                f'The input to "{name}" has shape {values.shape[1:]}, but the population has '
                f"shape {population.shape}. Give one value, or one for each neuron."
            )
        return values.reshape(len(values), -1).astype(float)

    def reset(self, carry: Carry, due: Bool[Array, ""]) -> Carry:
        def at_rest(old: Carry) -> Carry:
            history = {name: spikes.cleared() for name, spikes in old[HISTORY].items()}
            links = {name: jax.tree.map(self.engine.cleared, old[name]) for name in self.links}
            return self.at_rest() | links | {HISTORY: history}

        changing = {
            name: {key: carry[name][key] for key in rest} for name, rest in self.at_rest().items()
        }
        changed = self.engine.when(due, at_rest, changing | {HISTORY: carry[HISTORY]})
        return {name: carry[name] | changed[name] for name in carry}

    def faults(self, carry: Carry, first: Array, last: Array) -> list[Fault]:
        faults = []
        for given in self.inputs.values():
            faults += given.sampling_faults(first, last, self.dt)
        for name, cells in self.cells.items():
            faults += cells.faults(name, carry[name])
        return faults


def _nearest(traces: dict[str, Any]) -> dict[str, bool]:
    return {name: trace.nearest for name, trace in traces.items()}
