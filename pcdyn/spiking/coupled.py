"""Any continuous model, such as a hierarchy, as a part of a circuit."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from pcdyn.core.continuous.flat import Field, flatten, starting_flow
from pcdyn.core.continuous.stability import excess_growth, instability
from pcdyn.core.errors import InputError, unknown
from pcdyn.core.faults import Fault
from pcdyn.core.isolation import isolated
from pcdyn.core.model import INPUT, AbstractDampedModel, AbstractModel
from pcdyn.core.parameters import Component, Numbers, components, parameter
from pcdyn.core.paths import leaves_by_path
from pcdyn.spiking.elementwise import depends_on_argument
from pcdyn.spiking.modulators import AbstractModulator, Reading
from pcdyn.spiking.neurons import Flow
from pcdyn.spiking.rounding import dithered

# Steps near the stiffest moment of a run may amplify a motion by this much. A nonlinear model can
# pass quickly through a place where they amplify it less.
_MAX_PASSING_GROWTH = 1.02


class Output(Component):
    """What a circuit takes from a `Coupled` model: offset + gain × through(observable).

    Args:
        path: The observable, such as "u1.error".
        gain: The factor on it.
        offset: The value when it is 0.
        through: A function to apply first, such as `jnp.abs`. It may map an array of units to
            one value, or to one for each cell.
    """

    path: str = eqx.field(static=True)
    gain: Float[Numbers, "*#cells"] = parameter(1.0)
    offset: Float[Numbers, "*#cells"] = parameter(0.0)
    through: Callable[[Array], Array] | None = None

    def check(self) -> None:
        if not isinstance(self.path, str) or not (self.through is None or callable(self.through)):
            raise InputError('Give a path, as in Output("u.error", through=jnp.abs).')

    def __call__(self, observables: Mapping[str, Array]) -> Array:
        if self.path not in observables:
            raise unknown("observable", self.path, observables)
        value = observables[self.path]
        value = value if self.through is None else isolated(self.through)(value)
        if len({jnp.shape(x) for x in (value, self.gain, self.offset) if jnp.size(x) > 1}) > 1:
            raise InputError(
                f'The gain and offset for "{self.path}" must each be one number, or have its '
                f"shape, {jnp.shape(value)}."
            )
        return self.offset + self.gain * value


def _as_output(given: Any) -> Any:
    return given if isinstance(given, Output | None) else Output(given)


def _as_drives(given: Any) -> dict[str, Output]:
    if not isinstance(given, Mapping):
        raise InputError('drives takes an output for each population: {"cells": "u1.state"}.')
    return {name: _as_output(x or "") for name, x in given.items()}


def _as_reads(given: Any) -> tuple[tuple[str, str | None], ...]:
    reads = {INPUT: given} if isinstance(given, str | None) else given
    if isinstance(reads, tuple) and all(isinstance(x, tuple) for x in reads):
        reads = dict(reads)
    if not isinstance(reads, Mapping) or not all(isinstance(x, str | None) for x in reads.values()):
        raise InputError('reads takes a path, or one for each input: {"input": "cells.v"}.')
    return tuple(reads.items())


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
        smoothing: The time constant of the running mean that turns spikes into a rate.
        per_cell: Run a copy of a model of scalars for each cell of `population`.
        frozen: Whether the model's adapting parameters are held. `Circuit.freeze` sets it.

    Example:
        >>> gate = Output("u.error", gain=500.0, offset=1.0, through=jnp.abs)
        >>> part = Coupled("cells", Hierarchy(u=Massless(friction=5000.0)), gate=gate)
    """

    model: AbstractModel
    _: dataclasses.KW_ONLY
    gate: Output | None = eqx.field(default=None, converter=_as_output)
    drives: dict[str, Output] = eqx.field(default_factory=dict, converter=_as_drives)
    reads: tuple[tuple[str, str | None], ...] = eqx.field(
        static=True, default=(), converter=_as_reads
    )
    smoothing: Float[Numbers, ""] = parameter(20.0, above=0)
    frozen: bool = eqx.field(static=True, default=False)

    def check(self) -> None:
        if not isinstance(self.model, AbstractModel):
            raise InputError('Give a population and a model: Coupled("cells", Hierarchy(...)).')
        if self.model.lags():
            raise InputError("A model in a circuit keeps no history. Use error_time, not a delay.")
        if self.model.is_stochastic:
            raise InputError(
                "A model in a circuit has no temperature. Use reads=None, and give it Noise."
            )
        if "" in leaves_by_path(self.model.initial_flow()):
            raise InputError('A model in a circuit needs named variables, as in {"x": ...}.')
        if self.smoothing.ndim:
            raise InputError("smoothing must be one number.")
        wanted = self.model.input_shapes()
        if wanted and wanted.keys() != self._inputs().keys():
            raise InputError(
                f"The model's inputs are {list(wanted)}, but it is given {list(self._inputs())}. "
                f'Say what each follows, as in reads={{"{next(iter(wanted))}": "cells.rate"}}.'
            )

    @property
    def has_gate(self) -> bool:
        return self.gate is not None

    def readings(self) -> list[Reading]:
        shapes = self.model.input_shapes()
        return [Reading(path, shapes.get(name, ())) for name, path in self._inputs().items()]

    def initial_flow(self) -> Flow:
        heard = zip(self._inputs(), self.readings(), strict=True)
        flow = {f"heard.{name}": jnp.zeros(reading.shape) for name, reading in heard}
        own = leaves_by_path(starting_flow(self.model, None))
        return flow | own | {f"rounding.{path}": jnp.zeros_like(x) for path, x in own.items()}

    def vector_field(self, flow: Flow, rate: Any = None) -> Flow:
        """The model's derivatives. What it has heard is among the variables."""
        y, unravel, slope = flatten(self.model, self._own(flow))
        rates = leaves_by_path(unravel(slope(y, self._drive(flow))))
        if self.frozen:
            rates |= {path: jnp.zeros_like(rates[path]) for path in self.adapting_paths()}
        return rates

    def adapting_paths(self) -> tuple[str, ...]:
        """The model's variables that are parameters being learned, by it or by a model in it."""
        inner = [x for x in components(self.model) if isinstance(x, AbstractModel)]
        endings = tuple(f".{path}" for model in inner for path in model.adapting_paths())
        return tuple(path for path in self._own_paths() if f".{path}".endswith(endings))

    def learned_variables(self) -> tuple[str, ...]:
        paths = self.adapting_paths()
        return (*paths, *(f"rounding.{path}" for path in paths))

    def watched_changes(self, flow: Flow, dt: float) -> Flow:
        return {} if self._is_linear() else self._changes(self.vector_field(flow), dt)

    def _is_linear(self) -> bool:
        """Whether the model's Jacobian is the same everywhere."""

        def jacobian_product(scale: Array) -> Flow:
            flow = {name: scale * x for name, x in self.first_flow().items()}
            return jax.jvp(self.vector_field, (flow,), (self.first_flow(),))[1]

        return not depends_on_argument(jacobian_product)

    def _own_paths(self) -> tuple[str, ...]:
        return tuple(leaves_by_path(self.model.initial_flow()))

    def next_flow(self, flow: Flow, heard: Sequence[Array], dt: float, noise: Array | None) -> Flow:
        flow = dict(flow)
        share = -jnp.expm1(-dt / self.smoothing)
        for name, reading, value in zip(self._inputs(), self.readings(), heard, strict=True):
            key = f"heard.{name}"
            if reading.variable == "rate":
                value = flow[key] + dithered(share * (value - flow[key]), flow[key], noise)
            flow[key] = value
        # Kahan's sum, since a slow model moves by less than float32 resolves in a step.
        for path, change in self._changes(self.vector_field(flow), dt).items():
            old, change = flow[path], change + flow[f"rounding.{path}"]
            flow[path] = old + change
            flow[f"rounding.{path}"] = change - (flow[path] - old)
        return flow

    def observables(self, flow: Flow) -> Flow:
        return dict(self.model.observables(self._own(flow), self._drive(flow)))

    def multiplier(self, flow: Flow) -> Array:
        return jnp.ones(()) if self.gate is None else self.gate(self.observables(flow))

    def currents(self, flow: Flow) -> Flow:
        return {name: output(self.observables(flow)) for name, output in self.drives.items()}

    def step_faults(self, flows: Sequence[Flow], dt: float, steps: Array) -> list[Fault]:
        first, *stiffest, last = flows
        flows = [last | {path: first[path] for path in self._own_paths()}, last, *stiffest]
        stacked = jax.tree.map(lambda *values: jnp.stack(values), *flows)
        growths = jax.vmap(partial(self._excess_growth, dt=dt))(stacked)
        fault = instability(growths[:2], jnp.asarray(dt, float), steps)
        kind = type(self.model).__name__
        return [
            dataclasses.replace(
                fault,
                occurred=fault.occurred | (growths[2:] > math.log(_MAX_PASSING_GROWTH)).any(),
                cause=f"Steps of dt are unstable for the {kind} in this circuit",
                remedy="Its time is in ms. Use a smaller dt, or a slower model.",
                values=(jnp.exp(growths.max()), dt),
            )
        ]

    def _excess_growth(self, flow: Flow, dt: float) -> Array:
        """The log of the factor by which a step there amplifies a motion more than it should."""
        point, unravel, _ = flatten(self.model, self._own(flow))

        def on_vector(function: Callable[[Flow], Flow], y: Array) -> Array:
            return flatten(self.model, self._own(function(leaves_by_path(unravel(y))))).y

        def stepper(field: Field) -> Field:
            return lambda y: y + on_vector(partial(self._changes, dt=dt), field(y))

        field = partial(on_vector, lambda own: self.vector_field(flow | own))
        return excess_growth(field, point, stepper, jnp.asarray(dt))

    def _inputs(self) -> dict[str, str | None]:
        return dict(self.reads) or {INPUT: self.population}

    def _drive(self, flow: Flow) -> Any:
        heard = {name: flow[f"heard.{name}"] for name in self._inputs()}
        return heard[INPUT] if list(heard) == [INPUT] else heard

    def _own(self, flow: Flow) -> PyTree[Array]:
        """The model's variables, in its own container."""
        first = self.model.initial_flow()
        return jax.tree.unflatten(jax.tree.structure(first), map(flow.get, leaves_by_path(first)))

    def _changes(self, slopes: Flow, dt: float) -> Flow:
        """What an Euler step adds. Friction is implicit, so that no mass is too small."""
        if isinstance(self.model, AbstractDampedModel):
            slopes = leaves_by_path(self.model.coast(self._own(slopes), jnp.asarray(dt, float)))
        return {path: dt * x for path, x in slopes.items()}
