"""Any continuous model, such as a hierarchy, as a part of a circuit.

A `Coupled` part has three kinds of variable, whose names are part of the file format:

- "heard.INPUT": the value of each input of the model. For a rate, it is a running mean of spikes.
- "PATH": each of the model's own variables, such as "u.state".
- "rounding.PATH": what rounding has lost of that variable so far, which the next step adds.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from pcdyn.core.continuous.damped_step import damped_change
from pcdyn.core.continuous.flat import Field, flatten, slopes_like, slopes_of, starting_flow
from pcdyn.core.continuous.stability import excess_growth, instability
from pcdyn.core.errors import InputError
from pcdyn.core.faults import Fault
from pcdyn.core.model import INPUT, AbstractDampedModel, AbstractModel, as_level
from pcdyn.core.outputs import AbstractOutput, as_output
from pcdyn.core.parameters import Numbers, components, parameter, parameters
from pcdyn.core.paths import leaves_by_path
from pcdyn.spiking.elementwise import depends_on_argument
from pcdyn.spiking.modulators import AbstractModulator, Reading
from pcdyn.spiking.neurons import Flow
from pcdyn.spiking.rounding import dithered

# Steps near the stiffest moment of a run may amplify a motion by this much. A nonlinear model can
# pass quickly through a place where they amplify it less.
_MAX_PASSING_GROWTH = 1.02

_HEARD = "heard."
_ROUNDING = "rounding."

Reads = tuple[tuple[str, str | None], ...]
"""Pairs of a model's input and the path that it follows. Unlike a dictionary, it can be hashed."""


def _as_gate(given: AbstractOutput | str | None) -> AbstractOutput | None:
    return None if given is None else as_output(given)


def _as_drives(given: Mapping[str, AbstractOutput | str]) -> dict[str, AbstractOutput]:
    if not isinstance(given, Mapping):
        raise InputError('drives takes an output for each population: {"cells": "u1.state"}.')
    # A missing output becomes an empty path, whose error lists the observables to choose from.
    return {population: as_output(output or "") for population, output in given.items()}


def _as_reads(given: Mapping[str, str | None] | Reads | str | None) -> Reads:
    reads: Any = given
    if isinstance(given, str | None):
        reads = {INPUT: given}
    elif isinstance(given, tuple) and all(isinstance(pair, tuple) for pair in given):
        reads = dict(given)  # It is converted already, as in a copy or a loaded file.

    is_mapping = isinstance(reads, Mapping)
    if not (is_mapping and all(isinstance(path, str | None) for path in reads.values())):
        raise InputError('reads takes a path, or one for each input: {"input": "cells.v"}.')
    return tuple(reads.items())


def _ends_with(path: str, *endings: str) -> bool:
    """Whether the last names of a dotted path are those of any of the `endings`."""
    return any(path == ending or path.endswith(f".{ending}") for ending in endings)


class Coupled(AbstractModulator):
    """A continuous model that follows a circuit, and gates its learning or drives its cells.

    Its time is in ms, and rates are in spikes per ms. An input that the model takes as one number
    gets the mean over a population. One that it takes as an array gets each cell's own value.

    Args:
        population: The name of the population whose rate it follows.
        model: A `Hierarchy` or any other `AbstractModel`, without delays or noise.
        gate: The factor on learning in the projections that name this part as their `modulator`:
            an `Output`, or just its path. It is one number, or one for each target.
        drives: By population, a current to add, in the same forms.
        reads: What to follow instead: "cells.rate", "cells.current" or a variable such as
            "cells.v". For several inputs, give one for each by name. None stands for the signal
            that `simulate` has under this part's name.
        smoothing: The time constant of the running mean that turns spikes into a rate, in ms.
        per_cell: Run a copy of a model of scalars for each cell of `population`.
        frozen: Whether the model's adapting parameters are held. `Circuit.freeze` sets it.

    Example:
        >>> gate = Output("u.error", gain=500.0, offset=1.0, through=jnp.abs)
        >>> part = Coupled("cells", Hierarchy(u=Massless(friction=5000.0)), gate=gate)
    """

    model: AbstractModel
    _: dataclasses.KW_ONLY
    gate: AbstractOutput | None = eqx.field(default=None, converter=_as_gate)
    drives: dict[str, AbstractOutput] = eqx.field(default_factory=dict, converter=_as_drives)
    reads: Reads = eqx.field(static=True, default=(), converter=_as_reads)
    smoothing: Float[Numbers, ""] = parameter(20.0, above=0)
    frozen: bool = eqx.field(static=True, default=False)

    def check(self) -> None:
        if not isinstance(self.model, AbstractModel):
            raise InputError('Give a population and a model: Coupled("cells", Hierarchy(...)).')
        outputs = [output for output in (self.gate, *self.drives.values()) if output is not None]
        if any(term.delay is not None for output in outputs for term in output.terms):
            raise InputError("A circuit keeps no history of a model, so its Output takes no delay.")
        if self.model.lags():
            raise InputError("A model in a circuit keeps no history. Use error_time, not a delay.")
        if self.model.is_stochastic:
            raise InputError(
                "A model in a circuit has no temperature. Use reads=None, and give it Noise."
            )
        if self.model.input_orders():
            raise InputError(
                "A circuit gives a model no time derivatives of what it hears, and a Generalised "
                "layer needs those of its input. Put a Massless or a Massive layer below it."
            )
        if self.model.own_inputs():
            raise InputError(
                f"A model in a circuit has no clock, so {next(iter(self.model.own_inputs()))} "
                'cannot be an input that it holds. Name it, as in sigma="attention", and connect '
                "that name in a System."
            )
        if "" in leaves_by_path(self.model.initial_flow()):
            raise InputError('A model in a circuit needs named variables, as in {"x": ...}.')
        if self.smoothing.ndim:
            raise InputError("smoothing must be one number.")

        wanted = list(self.model.input_shapes())
        given = list(self._input_paths())
        if wanted and set(wanted) != set(given):
            raise InputError(
                f"The model's inputs are {wanted}, but it is given {given}. "
                f'Say what each follows, as in reads={{"{wanted[0]}": "cells.rate"}}.'
            )

    @property
    def has_gate(self) -> bool:
        return self.gate is not None

    def readings(self) -> list[Reading]:
        return list(self._readings_by_input().values())

    def initial_flow(self) -> Flow:
        readings = self._readings_by_input()
        heard = {_HEARD + name: jnp.zeros(reading.shape) for name, reading in readings.items()}
        variables = leaves_by_path(starting_flow(self.model, None))
        rounding = {_ROUNDING + path: jnp.zeros_like(value) for path, value in variables.items()}
        return heard | variables | rounding

    def vector_field(self, flow: Flow, rate: Any = None) -> Flow:
        """The derivatives of the model's own variables, by path.

        `rate` is unused, since what the model has heard is among the variables.
        """
        variables = self._model_flow(flow)
        slopes = slopes_of(self.model, variables, self._model_input(flow))
        slopes = leaves_by_path(slopes_like(self.model, variables, slopes))
        if self.frozen:
            for path in self.adapting_paths():
                slopes[path] = jnp.zeros_like(slopes[path])
        return slopes

    def next_flow(self, flow: Flow, heard: Sequence[Array], dt: float, noise: Array | None) -> Flow:
        flow = flow | self._next_heard(flow, heard, dt, noise)

        # Kahan's compensated sum, since a slow model moves by less than float32 resolves in a step.
        for path, change in self._differentiable_changes(flow, dt).items():
            old = flow[path]
            compensated = change + flow[_ROUNDING + path]
            flow[path] = old + compensated
            flow[_ROUNDING + path] = compensated - (flow[path] - old)
        return flow

    def observables(self, flow: Flow) -> Flow:
        return dict(self.model.observables(self._model_flow(flow), self._model_input(flow)))

    def multiplier(self, flow: Flow) -> Array:
        return jnp.ones(()) if self.gate is None else self.gate(self.observables(flow))

    def currents(self, flow: Flow) -> Flow:
        return {name: output(self.observables(flow)) for name, output in self.drives.items()}

    def adapting_paths(self) -> tuple[str, ...]:
        """The model's variables that are parameters being learned, by it or by a model in it."""
        endings = self._adapting_endings()
        return tuple(path for path in self._model_paths() if _ends_with(path, *endings))

    def adapted_parameter(self, variable: str) -> str | None:
        """The path of the model's parameter that one of `adapting_paths` starts from.

        It is None if the paths do not tell, as when two inner models have the same layers.
        """
        known = parameters(self.model)
        if variable in known:
            return variable

        # It belongs to an inner model, which has one name as a field and another in the flow.
        endings = [ending for ending in self._adapting_endings() if _ends_with(variable, ending)]
        ending = max(endings, key=len)
        candidates = [path for path in known if _ends_with(path, ending)]
        rivals = [path for path in self.adapting_paths() if _ends_with(path, ending)]
        return candidates[0] if len(candidates) == len(rivals) == 1 else None

    def learned_variables(self) -> tuple[str, ...]:
        paths = self.adapting_paths()
        return (*paths, *(_ROUNDING + path for path in paths))

    def watched_changes(self, flow: Flow, dt: float) -> Flow:
        if self._is_linear():
            return {}  # It is as stable at every moment as at the first.
        return self._step_changes(self.vector_field(flow), dt)

    def step_faults(self, flows: Sequence[Flow], dt: float, steps: Array) -> list[Fault]:
        first, *stiffest, last = flows
        # At the start it had heard nothing, so its first variables are tested with the last input.
        start = last | {path: first[path] for path in self._model_paths()}
        moments = jax.tree.map(lambda *values: jnp.stack(values), start, last, *stiffest)
        growths = jax.vmap(partial(self._excess_growth, dt=dt))(moments)

        at_ends = instability(growths[:2], jnp.asarray(dt, float), steps)
        grows_in_passing = (growths[2:] > math.log(_MAX_PASSING_GROWTH)).any()
        fault = dataclasses.replace(
            at_ends,
            occurred=at_ends.occurred | grows_in_passing,
            cause=f"Steps of dt are unstable for the {type(self.model).__name__} in this circuit",
            remedy="Its time is in ms. Use a smaller dt, or a slower model.",
            values=(jnp.exp(growths.max()), dt),
        )
        return [*self._input_faults(first, last), fault]

    def _input_faults(self, first: Flow, last: Flow) -> list[Fault]:
        """Whether what the model had heard at either end of a run is beyond its limits."""

        def faults_at(flow: Flow) -> list[Fault]:
            return self.model.drive_faults(self._model_flow(flow), self._model_input(flow))

        remedy = (
            "What a model in a circuit has heard starts at 0. Put it in a System, and connect that "
            "input through an Output with an offset."
        )
        at_start = [dataclasses.replace(fault, remedy=remedy) for fault in faults_at(first)]
        return at_start + faults_at(last)

    def _adapting_endings(self) -> list[str]:
        """The adapting paths of the model and of each model in it, as that one knows them.

        A model may keep an inner model's variables under any prefix, so only the end is known.
        """
        models = [part for part in components(self.model) if isinstance(part, AbstractModel)]
        return [path for model in models for path in model.adapting_paths()]

    def _input_paths(self) -> dict[str, str | None]:
        """The path that each input of the model follows. By default, its population's rate."""
        paths = dict(self.reads) or {INPUT: self.population}
        names = list(self.model.input_shapes())
        if list(paths) == [INPUT] and len(names) == 1:  # The only input need not be named.
            return {names[0]: paths[INPUT]}
        return paths

    def _readings_by_input(self) -> dict[str, Reading]:
        shapes = self.model.input_shapes()
        paths = self._input_paths()
        return {name: Reading(path, shapes.get(name, ())) for name, path in paths.items()}

    def _next_heard(
        self, flow: Flow, heard: Sequence[Array], dt: float, noise: Array | None
    ) -> Flow:
        """The "heard" variables after this step. Rates are smoothed, and other readings are not."""
        share = -jnp.expm1(-dt / self.smoothing)
        updated = {}
        for (name, reading), value in zip(self._readings_by_input().items(), heard, strict=True):
            key = _HEARD + name
            if reading.variable == "rate":
                mean = flow[key]
                updated[key] = mean + dithered(share * (value - mean), mean, noise)
            else:
                updated[key] = value
        return updated

    def _model_input(self, flow: Flow) -> Array | dict[str, Array]:
        """What it has heard, as the model takes it: bare if that has one unnamed input."""
        return as_level({name: flow[_HEARD + name] for name in self._input_paths()})

    def _model_paths(self) -> tuple[str, ...]:
        return tuple(leaves_by_path(self.model.initial_flow()))

    def _model_flow(self, flow: Flow) -> PyTree[Array]:
        """The model's own variables out of a dictionary by path, in the model's own container."""
        template = self.model.initial_flow()
        leaves = [flow[path] for path in leaves_by_path(template)]
        return jax.tree.unflatten(jax.tree.structure(template), leaves)

    def _step_changes(self, slopes: Flow, dt: float) -> Flow:
        """What an Euler step adds. Friction is implicit, so that no mass is too small."""
        if isinstance(self.model, AbstractDampedModel):
            damped = self.model.coast(self._model_flow(slopes), jnp.asarray(dt, float))
            slopes = leaves_by_path(damped)
        return {path: dt * slope for path, slope in slopes.items()}

    def _differentiable_changes(self, flow: Flow, dt: float) -> Flow:
        """The `_step_changes` from `flow`, with a derivative that holds for a tiny mass."""
        if not isinstance(self.model, AbstractDampedModel):
            return self._step_changes(self.vector_field(flow), dt)

        def vector_field(flow: Flow) -> PyTree[Array]:
            return self._model_flow(self.vector_field(flow))

        return leaves_by_path(damped_change(self.model, vector_field, flow, dt=dt))

    def _is_linear(self) -> bool:
        """Whether the model's Jacobian is the same everywhere.

        No value is computed. The test is whether the code for the Jacobian reads the variables.
        """

        def jacobian_product(scale: Array) -> Flow:
            point = {name: scale * value for name, value in self.first_flow().items()}
            _, product = jax.jvp(self.vector_field, (point,), (self.first_flow(),))
            return product

        return not depends_on_argument(jacobian_product)

    def _excess_growth(self, flow: Flow, dt: float) -> Array:
        """The log of the factor by which a step at `flow` amplifies a motion more than it should.

        `excess_growth` works on the model's variables as one vector, with the input held fixed.
        """
        flat = flatten(self.model, self._model_flow(flow))

        def by_path(vector: Array) -> Flow:
            return leaves_by_path(flat.unravel(vector))

        def as_vector(variables: Flow) -> Array:
            return flatten(self.model, self._model_flow(variables)).y

        def field(y: Array) -> Array:
            return as_vector(self.vector_field(flow | by_path(y)))

        def step_of(linear_field: Field) -> Field:
            def step(y: Array) -> Array:
                slopes = by_path(linear_field(y))
                return y + as_vector(self._step_changes(slopes, dt))

            return step

        return excess_growth(field, flat.y, step_of, jnp.asarray(dt))
