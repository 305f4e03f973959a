"""The stages of a population of neurons: it integrates its currents, and then spikes and resets."""

from collections.abc import Collection
from functools import partial

import diffrax
import jax.numpy as jnp
from jaxtyping import Array

from pcdyn.core.faults import Fault
from pcdyn.core.surrogates import AbstractSurrogate
from pcdyn.spiking.engine.step.firing import Firing, Trigger
from pcdyn.spiking.engine.step.inputs import InputSource
from pcdyn.spiking.engine.step.instability import InstabilityWatch
from pcdyn.spiking.engine.step.integration import Integrator, every_variable
from pcdyn.spiking.engine.step.keys import Arrays, Key, Kind
from pcdyn.spiking.engine.step.noise import NeuronNoise
from pcdyn.spiking.engine.step.one_spike import WinnerTakeAll
from pcdyn.spiking.engine.step.populations import PopulationPart
from pcdyn.spiking.engine.step.ports import Drive, JumpInbox, Port, StepCurrent
from pcdyn.spiking.engine.step.refractory import Refractory
from pcdyn.spiking.engine.step.stages import AbstractContext, Loop, SpikeBuffer, Stage, broadcast
from pcdyn.spiking.neuron_checks import IMPOSED
from pcdyn.spiking.neurons import AbstractNeuron, Flow


class NeuronPart(PopulationPart):
    """A population of neurons.

    Attributes:
        neuron: Its equations, with its parameters along one axis.
        variable_names: The names of its variables.
        frozen: Those of them that stay as they are.
        integrator: Takes the solver's step.
        ports: Where its currents enter.
        inboxes: Where voltage jumps arrive, by the variable that they move.
        trigger: Says which neurons fire by themselves.
        winner: Lets only one of those do so, if the population asks for that.
        watch: Looks for unstable steps, if the neuron says where they begin.
        raster: The key of a bit for each of the last 32 steps: whether the neuron fired.
        replayed: The key of a table that says who fires in place of the threshold, if any does.
    """

    def __init__(
        self,
        name: str,
        neuron: AbstractNeuron,
        spikes: SpikeBuffer,
        dt: float,
        solver: diffrax.AbstractSolver,
        surrogate: AbstractSurrogate | None,
        seed: Array,
    ) -> None:
        surrogate = surrogate if neuron.can_spike else None
        super().__init__(name, neuron, spikes._replace(has_slopes=surrogate is not None))
        self.dt = dt
        self.neuron, first = neuron.flattened()
        self.variable_names = tuple(first)
        self.flow = {self.key(variable): value for variable, value in first.items()}
        self.learned = {self.key(variable) for variable in neuron.learned}
        self.frozen = neuron.learned if neuron.learning_frozen else ()

        self.integrator = Integrator(self.neuron, dt, solver)
        self.ports = [Port(x, neuron.potential_at(x) or "v") for x in neuron.ports or [None]]
        self.inboxes: dict[str, JumpInbox] = {}
        self.noise = NeuronNoise(name, self.neuron, seed, dt)
        self.refractory = Refractory(self, neuron, dt)
        self.trigger = Trigger(self, self.neuron, self.refractory, self.noise, surrogate)
        self.winner = WinnerTakeAll(self, self.size) if neuron.spikes_per_step else None

        limit = self.neuron.stable_above(dt)
        self.watch = None if limit is None else InstabilityWatch(self, self.size, limit, dt)
        self.raster = Key(Kind.SCRATCH, name, "raster")
        self.replayed: Key | None = None

    def port(self, name: str | None) -> Port:
        """The port of this name, or for None the first."""
        return next(port for port in self.ports if name in (None, port.name))

    def attach(self, source: InputSource) -> None:
        entry = source.name.partition(".")[2]
        if entry == IMPOSED:
            super().attach(source)
        else:
            self.port(entry or None).inputs.append(source.read)

    def open_inbox(self, potential: str) -> JumpInbox:
        """Let projections make a potential jump. They all share one inbox."""
        inbox = self.inboxes[potential] = JumpInbox(
            total=self.add_scratch("jumps", self.size, detail=potential),
            events=self.add_scratch("jump events", self.size, detail=potential),
        )
        self.optional.add(inbox.events)  # Most neurons never ask how many there were.
        return inbox

    def has_slow_variables(self) -> Array:
        return self.integrator.has_slow_variables(self.first_flow())

    def first_flow(self) -> Flow:
        """Its variables at the start of a fresh run."""
        return {name: self.flow[self.key(name)] for name in self.variable_names}

    def loggable(self) -> dict[Key, int]:
        names = ["current", *(f"current.{port}" for port in self.neuron.ports)]
        names += [method for method in ("output", "hazard") if self.neuron.defines(method)]
        if self.events is not None and self.neuron.has_threshold:
            names.append("above_threshold")
        return super().loggable() | {self.key(name): self.size for name in names}

    def read_flow(self, at: AbstractContext) -> Flow:
        """The variables of the neuron at this place, which at a synapse is its target."""
        return {name: at.unit[self.key(name)] for name in self.variable_names}

    def read_output(self, at: AbstractContext, flow: Flow) -> Array:
        """What the graded synapses of a neuron with these variables carry."""
        return broadcast(jnp.asarray(at.unit(self.neuron).output(flow), float), flow["v"].shape)

    def read_all(self, at: AbstractContext) -> Flow:
        """What a rule can read of it: its variables, and any output."""
        flow = self.read_flow(at)
        return (
            flow | {"output": self.read_output(at, flow)} if self.neuron.defines("output") else flow
        )

    def _emitting_stages(self, logged: Collection[Key]) -> list[Stage]:
        units = Loop("units", self.size)
        if self.winner is None:
            return [Stage(units, partial(self._step, logged))]
        winner = self.winner

        def integrate(at: AbstractContext) -> None:
            flow = self._integrate(logged, at, self.read_flow(at))
            self._write_flow(at, flow)
            winner.enter(at, self.trigger.margin(at, flow))

        def fire(at: AbstractContext) -> None:
            self._fire(logged, at, self.read_flow(at), winner.has_won(at))

        return [Stage(units, integrate), *winner.stages(), Stage(units, fire)]

    def _step(self, logged: Collection[Key], at: AbstractContext) -> None:
        start = self.read_flow(at)
        flow = self._integrate(logged, at, start)
        self._fire(logged, at, flow, self.trigger.fires(at, start, flow))

    def _integrate(self, logged: Collection[Key], at: AbstractContext, start: Flow) -> Flow:
        """Integrate the currents that the last step left, and take the noise and the jumps."""
        currents = {port: port.read(at, jnp.zeros_like(start["v"])) for port in self.ports}
        drive = Drive({port: current.effective for port, current in currents.items()})
        integrated = self.integrator.step(at, start, drive, self.dither(at))
        self._log_currents(logged, at, currents, start, integrated)

        flow = self._receive_jumps(at, self.noise.diffused(at, start, integrated))
        if self.refractory.exists and self.neuron.resets:
            flow["v"] = jnp.where(self.refractory.is_over(at), flow["v"], start["v"])
        return flow | {name: start[name] for name in self.frozen}

    def _receive_jumps(self, at: AbstractContext, flow: Flow) -> Flow:
        """Empty the inboxes into the neuron. It is asked even without any, to apply its bounds."""
        jump = events = jnp.zeros_like(flow["v"])
        for potential, inbox in self.inboxes.items():
            if potential == "v":
                jump = at.unit[inbox.total]
                events = at.unit[inbox.events]
            else:
                flow = flow | {potential: flow[potential] + at.unit[inbox.total]}
            at.unit[inbox.total] = 0
            at.unit[inbox.events] = 0
        return every_variable(at.unit(self.neuron), "receive", flow, jump, events)

    def _fire(self, logged: Collection[Key], at: AbstractContext, flow: Flow, fired: Array) -> None:
        """Spike and reset. `fired` says whether the neuron would, if it were left to itself."""
        neuron = at.unit(self.neuron)
        self.trigger.log(logged, at, flow)
        if self.events is not None:
            is_imposed = broadcast(self._read_events(at) > 0, flow["v"].shape)
            firing = Firing(is_imposed, excess=flow["v"], slope=None)
            flow = self.integrator.without_runaway(at, flow)
        elif self.replayed is not None:
            firing = self.trigger.firing(at, flow, at.table(self.replayed))
        else:
            firing = self.trigger.firing(at, flow, fired)

        count = self._thinned(at, firing.spike_count())
        if self.watch is not None:
            count = self.watch.with_false_spike(count, flow["v"])
        at.emit(self.spikes, count, has_slope=firing.slope is not None and firing.slope != 0)

        end = firing.reset(neuron, flow) | {name: flow[name] for name in self.frozen}
        self._write_flow(at, end)
        if self.kept_spikes is not None:
            # `_after_spike` would be cheaper, but it does not see the spikes that are deleted.
            self.refractory.start(at, firing.fired)
        if self.key("output") in logged:
            at.unit[self.key("output")] = self.read_output(at, end)
        if self.raster in logged:
            at.unit[self.raster] = 2 * at.unit[self.raster] + jnp.asarray(firing.fired, "uint32")

    def _write_flow(self, at: AbstractContext, flow: Flow) -> None:
        for name, value in flow.items():
            at.unit[self.key(name)] = value

    def _log_currents(
        self,
        logged: Collection[Key],
        at: AbstractContext,
        currents: dict[Port, StepCurrent],
        start: Flow,
        integrated: Flow,
    ) -> None:
        """Record the mean current over the step, at each port and in all."""
        keys = {port: self.key(f"current.{port.name}") for port in self.ports}
        if not any(key in logged for key in [self.key("current"), *keys.values()]):
            return

        drive = Drive({port: current.effective for port, current in currents.items()})
        is_free = self.refractory.is_over(at)
        means = []
        for port, current in currents.items():
            v = self.integrator.mean_potential(at, port, drive, start, integrated, is_free)
            means.append(current.mean(v))
            if keys[port] in logged:
                at.unit[keys[port]] = means[-1]
        if self.key("current") in logged:
            at.unit[self.key("current")] = sum(means[1:], means[0])

    def _after_spike(self, logged: Collection[Key], at: AbstractContext) -> None:
        super()._after_spike(logged, at)
        if self.kept_spikes is None:
            self.refractory.start(at, at.count() > 0)
        if self.watch is not None:
            self.watch.note(at)

    def faults(self, variables: Arrays) -> list[Fault]:
        """Whether any neuron's steps were unstable, or its spikes impossible."""
        faults = super().faults(variables) + self.trigger.faults(variables)
        if not self.integrator.is_euler:
            cause = (
                f'Steps of dt = {self.dt:g} ms are unstable for a time constant of "{self.name}"'
            )
            remedy = "Use a smaller dt, or leave out solver, since Euler steps make a leak exact."
            for tau in self.neuron.time_constants().values():
                faults.append(Fault(self.dt >= 2 * tau, cause, remedy))
        if self.watch is not None:
            faults.append(self.watch.fault(variables))
        return faults
