"""A circuit's step as a list of stages. docs/equations.md gives the same order for users."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from pcdyn.core.errors import InputError
from pcdyn.core.inputs import AbstractInput, Sampler, as_input
from pcdyn.core.model import State
from pcdyn.core.stepping import Stepping
from pcdyn.core.surrogates import AbstractSurrogate
from pcdyn.spiking.engine.step.continuing import EarlierRun
from pcdyn.spiking.engine.step.inputs import InputSource
from pcdyn.spiking.engine.step.keys import Arrays, Key, Kind
from pcdyn.spiking.engine.step.learning import LearningPart
from pcdyn.spiking.engine.step.modulators import ModulatorPart
from pcdyn.spiking.engine.step.neurons import NeuronPart
from pcdyn.spiking.engine.step.part import Part
from pcdyn.spiking.engine.step.populations import PopulationPart, SpikeSourcePart
from pcdyn.spiking.engine.step.projections import ProjectionPart
from pcdyn.spiking.engine.step.recording import Recordings, Sampled, choose_recordings
from pcdyn.spiking.engine.step.stages import SpikeBuffer, Stage
from pcdyn.spiking.members import named
from pcdyn.spiking.modulators import AbstractModulator, Thinning
from pcdyn.spiking.neurons import AbstractNeuron, AbstractPopulation
from pcdyn.spiking.origin import Origin, lags_of, origin_of
from pcdyn.spiking.pooling import Pooling
from pcdyn.spiking.wired import Synapses

_MAX_IN_FLIGHT = 250_000_000  # Entries of a spike buffer.


class Schedule:
    """A circuit and its inputs, prepared for one run.

    Args:
        members: The circuit's populations, projections and modulators, by name.
        inputs: Their inputs.
        state: The state to continue, if any.
        surrogate: The slope of the thresholds, if they are given one.
        seed: Picks the draws of noisy neurons, in place of the state's seed.
        poolings: Quicker forms of some projections' weights, by name.
        stepping: The size of a step, its solver, and what to record.

    Attributes:
        stages: One step, in order.
        parts: All the prepared members, which are also listed by kind.
        longest_lags: For each population, the most steps that any of its spikes takes to arrive.
        origin: What the last state will keep of each projection, and of each noisy population.
        tables: A sampler for each input that is worked out in advance.
        recordings: What is recorded.
        logs: The first values of the variables that exist only on request.
        summed: Those of them that add up between samples, and are cleared after each.
        fixed_weights: The weights that do not change. They can be recorded, but are no variables.
        reset_values: What `reset_every` restores each variable to, with None for zeros.
    """

    def __init__(
        self,
        members: Mapping[str, Any],
        inputs: Mapping[str, AbstractInput],
        state: State | None,
        surrogate: AbstractSurrogate | None,
        seed: Array | None,
        poolings: Mapping[str, Pooling],
        stepping: Stepping,
    ) -> None:
        self.surrogate = surrogate
        self.seed = seed
        self.poolings = poolings
        self.stepping = stepping
        self.dt = stepping.dt
        self.earlier = EarlierRun(state)
        self.first_step = self.earlier.clock
        self.is_dithered = state is None or state.dithered
        self.tables: dict[Key, Sampler] = {}
        self.origin: dict[str, Origin] = {}

        lags = {name: _checked_lags(name, members, self.dt) for name in named(members, Synapses)}
        self.longest_lags = dict.fromkeys(named(members, AbstractPopulation), 0)
        for name, own_lags in lags.items():
            source = members[name].source
            self.longest_lags[source] = max(self.longest_lags[source], *own_lags)

        self.populations = self._prepare_populations(members)
        self.neurons: dict[str, NeuronPart] = named(self.populations, NeuronPart)
        self.modulators = {
            name: ModulatorPart(name, modulator, self.populations, self.dt)
            for name, modulator in named(members, AbstractModulator).items()
        }
        self.projections = {
            name: self._prepare_projection(name, members[name], lags[name]) for name in lags
        }
        self.parts: dict[str, Part] = {**self.populations, **self.modulators, **self.projections}
        self.input_sources = self._attach_inputs(inputs)

        self.recordings, self.logs = self._choose_recordings()
        spike_counts = [population.spike_counts for population in self.populations.values()]
        self.summed = [key for key in spike_counts if key in self.logs]
        self.fixed_weights = {
            projection.weight_key: projection.packed_weights
            for projection in self.projections.values()
            if not isinstance(projection, LearningPart)
        }

        self.stages = self._ordered_stages()
        self.spike_buffers = self._all_spike_buffers()
        self.reset_values = self._reset_values()

    def _ordered_stages(self) -> list[Stage]:
        """One step."""
        projections = self.projections.values()
        stages = []

        # 0. Inputs gather this step's events, and modulators bring their outputs up to date.
        for source in self.input_sources:
            stages += source.stages
        for modulator in self.modulators.values():
            stages += modulator.opening_stages()

        # 1. Spike sources emit their events.
        for population in named(self.populations, SpikeSourcePart).values():
            stages += population.stages(self.logs)

        # 2. Voltage jumps arrive. Gates, gaps and graded synapses add up what their sources send.
        for projection in projections:
            if projection.synapses.makes_jumps:
                stages += projection.on_pre()
            if projection.summed is not None:
                pooling = self.poolings.get(projection.name)
                stages += projection.summed.stages(pooling, self.stepping.masked)

        # 3. Neurons integrate the currents that the last step left, then spike and reset.
        for neurons in self.neurons.values():
            stages += neurons.stages(self.logs)

        # 4. Spikes reach the other synapses, and then rules see the postsynaptic spikes.
        for projection in projections:
            if not projection.synapses.makes_jumps:
                stages += projection.on_pre()
            stages += projection.on_post()

        # 5. Modulators follow the activity.
        for modulator in self.modulators.values():
            stages += modulator.stages(self.logs)

        # 6. Spike times are recorded.
        return stages + [listed.stage(path) for path, listed in self.recordings.listed.items()]

    def _prepare_populations(self, members: Mapping[str, Any]) -> dict[str, PopulationPart]:
        solver = _with_bounded_loop(self.stepping.solver)
        prepared: dict[str, PopulationPart] = {}
        for name, population in named(members, AbstractPopulation).items():
            # The smallest power of two that holds this step and all that a lag reaches back to.
            depth = 2 ** self.longest_lags[name].bit_length()
            spikes = SpikeBuffer(Key(Kind.SPIKES, name), population.size, depth)
            if isinstance(population, AbstractNeuron):
                seed = self.earlier.seed(name) if self.seed is None else self.seed
                prepared[name] = NeuronPart(
                    name, population, spikes, self.dt, solver, self.surrogate, seed
                )
                if population.is_noisy:
                    self.origin[name] = {"seed": seed}
            else:
                # Under a surrogate, spikes that a state has in flight are not held.
                has_slopes = self.surrogate is not None and depth > 1
                spikes = spikes._replace(has_counts=True, has_slopes=has_slopes)
                prepared[name] = SpikeSourcePart(name, population, spikes)

        for number, thinning in enumerate(named(members, Thinning).values()):
            thinned = prepared[thinning.population]
            thinned.kept_spikes = Key(Kind.TABLE, thinned.name, "kept spikes")
            self.tables[thinned.kept_spikes] = partial(thinning.kept, number, thinned.size)
        return prepared

    def _prepare_projection(
        self, name: str, synapses: Synapses, lags: tuple[int, ...]
    ) -> ProjectionPart:
        self.origin[name] = origin_of(synapses, lags)
        weights = self.earlier.first_weights(name, synapses, self.origin[name])
        source = self.populations[synapses.source]
        target = self.neurons[synapses.target]
        if synapses.active_rule is None:
            return ProjectionPart(name, synapses, weights, source, lags, target)
        learning = LearningPart(name, synapses, weights, source, lags, target)
        if synapses.modulator is not None:
            learning.gate = self.modulators[synapses.modulator].use_output("multiplier")
        return learning

    def _attach_inputs(self, inputs: Mapping[str, AbstractInput]) -> list[InputSource]:
        # A modulator that takes a signal gets 0 if it is given none.
        silent = {
            name: as_input(0.0)
            for name, part in self.modulators.items()
            if part.modulator.takes_input
        }
        receivers = {**self.populations, **self.modulators}
        sources = []
        for path, given in {**silent, **inputs}.items():
            receiver = receivers[path.partition(".")[0]]
            source = InputSource(path, receiver.shape, given, self.dt, self.stepping.masked)
            receiver.attach(source)
            self.tables |= source.tables
            sources.append(source)
        return sources

    def _choose_recordings(self) -> tuple[Recordings, Arrays]:
        """What to record, and the first values of the variables that exist only on request."""
        loggable: dict[Key, int] = {}
        for part in [*self.populations.values(), *self.modulators.values()]:
            loggable |= part.loggable()

        logs = {}
        if self.stepping.records_raster:
            # The run is to be replayed, which needs only a bit for each neuron and step.
            recordings = Recordings(sampled={}, listed={})
            for name, neurons in self.neurons.items():
                recordings.sampled[name] = Sampled(neurons.raster)
                logs[neurons.raster] = jnp.zeros(neurons.size, "uint32")
        else:
            recordable = list(loggable)
            for part in self.parts.values():
                recordable += [*part.flow, *part.held]
            recordable += [projection.weight_key for projection in self.projections.values()]
            recordings = choose_recordings(self.stepping.record, recordable, self.populations)

        wanted = {sampled.key for sampled in recordings.sampled.values()}
        for modulator in self.modulators.values():
            wanted.update(modulator.needs_logged())
        logs |= {key: jnp.zeros(size) for key, size in loggable.items() if key in wanted}
        return recordings, logs

    def _all_spike_buffers(self) -> list[SpikeBuffer]:
        """Those of the populations, and any that a part makes, as `OutgoingNormalised` does."""
        buffers = [population.spikes for population in self.populations.values()]
        buffers += [stage.loop.spikes for stage in self.stages if stage.loop.spikes]
        return list(dict.fromkeys(buffers))

    def _reset_values(self) -> dict[Key, Array | None]:
        values: dict[Key, Array | None] = {buffer.key: None for buffer in self.spike_buffers}
        for part in self.parts.values():
            for key, first in (part.flow | part.held).items():
                if key not in part.learned:
                    values[key] = None if key in part.zeroed else first
        for modulator in self.modulators.values():
            values |= modulator.outputs(modulator.flow)
        return values

    def settle_dither(self) -> None:
        """Work out which parts need dither, the stochastic rounding of `spiking/rounding.py`.

        An engine calls this before it traces any stage. It is not part of `__init__`, because it
        traces users' equations, and some schedules are made only for their tables or their state.
        """
        if self.is_dithered:
            for part in self.parts.values():
                part.needs_dither = part.has_slow_variables()

    def sample_tables(self, first_step: Array, n_steps: int) -> Arrays:
        """The rows of every table for some steps."""
        return {key: sample(first_step, n_steps) for key, sample in self.tables.items()}

    def table_shapes(self) -> dict[Key, jax.ShapeDtypeStruct]:
        """The shape of one step of every table."""
        return jax.eval_shape(lambda: self.sample_tables(self.first_step, 1))

    def list_sizes(self) -> dict[str, int]:
        """For each spike list, the number of units that it covers."""
        return {path: len(listed.units) for path, listed in self.recordings.listed.items()}


def bytes_of(shapes: Mapping[Key, jax.ShapeDtypeStruct]) -> int:
    """The memory that arrays of these shapes take."""
    return sum(shape.size * shape.dtype.itemsize for shape in shapes.values())


def _checked_lags(name: str, members: Mapping[str, Any], dt: float) -> tuple[int, ...]:
    lags = lags_of(name, members, dt)
    source = members[members[name].source]
    if max(lags) * source.size > _MAX_IN_FLIGHT:
        raise InputError(
            f"{name}.delay is too long: its steps times the source's neurons may be at "
            f"most {_MAX_IN_FLIGHT:,}. Shorten it, or use a larger dt."
        )
    return lags


def _with_bounded_loop(solver: diffrax.AbstractSolver) -> diffrax.AbstractSolver:
    """A solver whose loop over its Runge-Kutta stages JAX can differentiate in both modes."""
    if not isinstance(solver, diffrax.AbstractRungeKutta):
        return solver
    return eqx.tree_at(lambda x: x.scan_kind, solver, "bounded", is_leaf=lambda x: x is None)
