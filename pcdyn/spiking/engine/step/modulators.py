"""The stages of a modulator: reading the circuit, stepping, and giving its outputs."""

from collections.abc import Callable, Collection, Mapping
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pcdyn.core.derivatives import without_derivatives
from pcdyn.core.faults import Fault
from pcdyn.spiking.engine.step.copies import Copies
from pcdyn.spiking.engine.step.inputs import InputSource
from pcdyn.spiking.engine.step.keys import Arrays, Key, Kind
from pcdyn.spiking.engine.step.neurons import NeuronPart
from pcdyn.spiking.engine.step.part import Part
from pcdyn.spiking.engine.step.populations import PopulationPart
from pcdyn.spiking.engine.step.ports import StepCurrent
from pcdyn.spiking.engine.step.stages import AbstractContext, Loop, Stage
from pcdyn.spiking.engine.step.stiffness import StiffnessWatch
from pcdyn.spiking.modulators import CURRENT, AbstractModulator, Reading
from pcdyn.spiking.neurons import Flow


class ModulatorPart(Part):
    """A modulator, with one set of variables, or one for each cell of its population.

    Attributes:
        shape: The shape of its signal from `simulate`, if it takes one.
        input: That signal.
        variable_names: The names of its variables.
        shapes: The shape of each variable and output in one copy.
        inboxes: For each of its readings, the key under which a step's values are summed.
        used_outputs: The names of the outputs that other parts read, by the key that holds them.
        watch: Looks for the moment at which its steps are nearest to unstable.
    """

    def __init__(
        self,
        name: str,
        modulator: AbstractModulator,
        populations: Mapping[str, PopulationPart],
        dt: float,
    ) -> None:
        super().__init__(name)
        self.modulator = modulator
        self.populations = populations
        self.dt = dt
        self.copies = Copies(populations[modulator.population].shape if modulator.per_cell else ())

        first = modulator.first_flow()
        self.variable_names = tuple(first)
        self.shapes = modulator.output_shapes()
        for variable, value in first.items():
            self.shapes = self.shapes | {variable: value.shape}
            in_each_copy = jnp.broadcast_to(value, self.copies.shape + value.shape)
            self.flow[self.key(variable)] = in_each_copy.ravel()
        self.learned = {self.key(variable) for variable in modulator.learned_variables()}
        self.watch = StiffnessWatch(self, modulator, first, self.copies, dt)

        self.readings = modulator.readings()
        self.input: InputSource | None = None
        self.shape: tuple[int, ...] = ()
        self.inboxes: list[Key] = []
        for number, reading in enumerate(self.readings):
            size = self.copies.total_size(reading.shape)
            self.inboxes.append(self.add_scratch("reading", size, detail=str(number)))
            if reading.path is None:
                self.shape = self.copies.shape + reading.shape

        self.used_outputs: dict[Key, str] = {}
        for target, population in populations.items():
            if isinstance(population, NeuronPart) and CURRENT + target in self.shapes:
                self._drive(population)

    def _drive(self, population: NeuronPart) -> None:
        read = self.use_output(CURRENT + population.name)
        population.port(None).currents.append(lambda at: StepCurrent.constant(read(at)))

    def attach(self, source: InputSource) -> None:
        """Give it its signal."""
        self.input = source

    def use_output(self, name: str) -> Callable[[AbstractContext], Array]:
        """Have an output kept from step to step, and give the way to read it at a target."""
        key = Key(Kind.SCRATCH, self.name, "output", detail=name)
        self.used_outputs[key] = name
        is_per_target = self._size(name) > 1
        return lambda at: at.target[key] if is_per_target else at.shared[key]

    def loggable(self) -> dict[Key, int]:
        """The outputs, which exist as variables only on request, with their sizes."""
        outputs = [name for name in self.shapes if name not in self.variable_names]
        return {self.key(name): self._size(name) for name in outputs}

    def needs_logged(self) -> list[Key]:
        """What it reads of populations that exists only on request."""
        logged = [reading for reading in self.readings if reading.variable in ("current", "output")]
        return [self.populations[reading.population].key(reading.variable) for reading in logged]

    def outputs(self, variables: Arrays, logged: Collection[Key] = ()) -> Arrays:
        """Outside a stage: the outputs that are used or logged, as these variables give them."""
        found = self.copies.over_all(self.modulator.all_outputs)(self._unflatten(variables))
        return {key: found[name].ravel() for key, name in self._stored_outputs(logged).items()}

    def opening_stages(self) -> list[Stage]:
        """What must begin a step. A reset cannot restore outputs that depend on learning."""

        def refresh(at: AbstractContext) -> None:
            all_outputs = self.copies.over_context(at, self.modulator.all_outputs)
            outputs = all_outputs(self._read_flow(at))
            for key, name in self.used_outputs.items():
                self.copies.write(at, key, outputs[name])

        return [Stage(self.copies.loop, refresh)] if self.learned else []

    def stages(self, logged: Collection[Key]) -> list[Stage]:
        """Its step, given which of the `loggable` variables exist."""
        pairs = zip(self.inboxes, self.readings, strict=True)
        stages = [self._reading_stage(inbox, reading) for inbox, reading in pairs]
        stages.append(Stage(self.copies.loop, partial(self._step, logged)))
        return stages + self.watch.stages(self._read_flow)

    def _reading_stage(self, inbox: Key, reading: Reading) -> Stage:
        """The stage that sums one reading into its inbox."""
        size = self.scratch[inbox].size

        def read_signal(at: AbstractContext) -> None:
            assert self.input is not None
            at.unit[inbox] = self.input.read(at)

        if reading.path is None:
            return Stage(Loop("units", size), read_signal)
        population = self.populations[reading.population]

        def add(at: AbstractContext, value: Array) -> None:
            indexer = at.unit if size > 1 else at.shared
            indexer.add(inbox, value)

        if reading.variable == "rate":
            fired = Loop("fired", population.size, population.spikes)
            return Stage(fired, lambda at: add(at, at.count()))
        key = population.key(reading.variable)
        return Stage(Loop("units", population.size), lambda at: add(at, at.unit[key]))

    def _step(self, logged: Collection[Key], at: AbstractContext) -> None:
        # A modulator has few variables, so all of them get dither.
        dither = self.dither(at)
        noise = None if dither is None else dither.noise

        def advance(flow: Flow, *readings: Array) -> tuple[Flow, Flow]:
            flow = self.modulator.stepped(flow, readings, self.dt, noise)
            return flow, self.modulator.all_outputs(flow)

        start = self._read_flow(at)
        readings = []
        for inbox, reading in zip(self.inboxes, self.readings, strict=True):
            readings.append(self.copies.read(at, inbox, reading.shape) / self._divisor(reading))
            self.copies.write(at, inbox, jnp.zeros(()))
        end, outputs = self.copies.over_context(at, advance)(start, *readings)

        for name, value in end.items():
            self.copies.write(at, self.key(name), value)
        for key, name in self._stored_outputs(logged).items():
            self.copies.write(at, key, outputs[name])
        self.watch.note_changes(at, start, end)

    def _divisor(self, reading: Reading) -> float:
        """What turns a step's sum into a mean over cells, and a count of spikes into a rate."""
        if reading.path is None:
            return 1
        population = self.populations[reading.population]
        n_summed = population.size // self.copies.total_size(reading.shape)
        return n_summed * self.dt if reading.variable == "rate" else n_summed

    def stability_faults(self, variables: Arrays, n_steps: Array) -> list[Fault]:
        """Whether its steps were unstable at the start, at the stiffest moment, or at the end."""
        moments = [self.flow, *self.watch.stiffest_moments(variables), variables]
        flows = [self._unflatten(moment) for moment in moments]
        if self.copies.is_per_cell and self.variable_names:
            worst = self._worst_copy(variables)
            flows = jax.tree.map(lambda values: values[worst], flows)
        modulator, flows = without_derivatives((self.modulator, flows))
        return modulator.step_faults(flows, self.dt, n_steps)

    def _worst_copy(self, variables: Arrays) -> Array:
        """The one copy whose stability is tested."""
        if self.watch.names:
            return jnp.argmax(variables[self.watch.peak])
        # Where no stiffness is watched, an unstable copy shows by ending up furthest from 0.
        distances = sum(abs(value) for value in self._unflatten(variables).values())
        return jnp.argmax(distances)

    def unpack(self, key: Key, values: Array) -> Array:
        return values.reshape(*values.shape[:-1], *self.copies.shape, *self.shapes[key.name])

    def _size(self, name: str) -> int:
        return self.copies.total_size(self.shapes[name])

    def _stored_outputs(self, logged: Collection[Key]) -> dict[Key, str]:
        """The names of the outputs that a step must store, by key."""
        recorded = {self.key(name): name for name in self.shapes if self.key(name) in logged}
        return self.used_outputs | recorded

    def _read_flow(self, at: AbstractContext) -> Flow:
        return {
            name: self.copies.read(at, self.key(name), self.shapes[name])
            for name in self.variable_names
        }

    def _unflatten(self, variables: Arrays) -> Flow:
        return {
            name: self.copies.unflatten(variables, self.key(name), self.shapes[name])
            for name in self.variable_names
        }
