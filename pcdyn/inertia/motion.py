"""A rival's response to a protocol, as the terms of a readout."""

import functools
from dataclasses import dataclass
from typing import Any, Literal, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pcdyn.core.continuous.equilibrium import equilibrium
from pcdyn.core.continuous.flat import starting_flow
from pcdyn.core.model import State
from pcdyn.core.model_input import complete_input
from pcdyn.core.steps import Sampled
from pcdyn.fitting.evaluator import Evaluator, Poles, Response, Values
from pcdyn.fitting.family import AbstractFamily, Realised
from pcdyn.fitting.held import held_by_changes
from pcdyn.fitting.poles.from_rest import FromRest, from_rest
from pcdyn.fitting.recorder import Recorder, Source
from pcdyn.fitting.solver import Simulation, SolverEvaluator
from pcdyn.fitting.temperature import without_noise
from pcdyn.inertia.protocol import ROUNDING, Protocol
from pcdyn.inertia.recording import RESPONSE
from pcdyn.inertia.rivals import Logs, Rival

Kind = Literal["mixed", "state", "rectified"]
KINDS = get_args(Kind)

_TERMS = "terms"
_MAX_KEPT_RIVALS = 64
# A stimulus is padded to at least so many changes, so that most recordings share a solver's code.
_MIN_CHANGES = 8


@dataclass(frozen=True)
class Readout:
    """What the response is, beside a baseline.

    Attributes:
        proportions: If they are given, the terms' gains keep these, and only their size is fitted.
    """

    kind: Kind
    proportions: tuple[float, ...] | None = None

    @property
    def names(self) -> tuple[str, ...]:
        """Those of its terms."""
        of_velocity = {"mixed": ("velocity",), "state": (), "rectified": ("rising", "falling")}
        return "state", *of_velocity[self.kind]

    @property
    def has_velocity(self) -> bool:
        return self.kind != "state" and (self.proportions is None or any(self.proportions[1:]))

    def terms(self, state: Any, velocity: Any, is_rising: Any) -> list[Any]:
        """From NumPy's or JAX's arrays. They are linear in the first two, as derivatives need."""
        if self.kind == "rectified":
            return [state, velocity * is_rising, velocity * ~is_rising]
        return [state, velocity] if self.kind == "mixed" else [state]

    def gains(self, baseline: float, weights: np.ndarray) -> Float[np.ndarray, " 1+terms"]:
        """The baseline and each term's gain, from the weights that the fitter solved for."""
        if self.proportions is None:
            return np.append(baseline, weights)
        return np.append(baseline, weights * np.array(self.proportions))


def recorders(rival: Rival, protocol: Protocol, readout: Readout) -> list[Recorder]:
    """For each condition, the readout's terms at the protocol's points."""
    sources = {RESPONSE: Source((_TERMS,), protocol.filters)}
    return [
        Recorder(sources, protocol.acquisition, (_Terms(motion, readout),))
        for motion in motions(rival, protocol)
    ]


def motions(rival: Rival, protocol: Protocol) -> list["Motion"]:
    """The rival's motion in each condition, before any filter."""
    times = protocol.acquisition.times
    edges = (protocol.ticks - ROUNDING) * protocol.interval
    linear = _linear(rival)
    if linear is None:
        evaluators = _by_solver(rival, protocol, edges)
    else:
        blur = protocol.spacing if protocol.bin > 1 else 0.0
        evaluators = [linear.driven(edges, row, times, blur) for row in protocol.stimulus]

    # A velocity can jump. Its mean around each time follows the delay smoothly, as it does in an
    # analog filter, where its value at each time would move the jump to the next one.
    paths = rival.paths[:1] if protocol.is_oversampled else rival.paths
    unit = protocol.size if linear is None else 1.0
    return [Motion(evaluator, paths, times, unit) for evaluator in evaluators]


def poles_of(rival: Rival, logs: Logs) -> Poles | None:
    """Those of a linear rival's state."""
    linear = _linear(rival)
    if linear is None:
        return None
    # The poles are most exact near the inverse of a duration, which its own times give.
    is_time = rival.stretch > 0
    duration = np.exp(np.max(logs[is_time] / rival.stretch[is_time], initial=-np.inf)) or 1.0
    return linear.poles(np.append(logs, 0), float(duration))


def is_linear(rival: Rival) -> bool:
    """Whether its response follows from its poles."""
    return _linear(rival) is not None


@dataclass(frozen=True)
class Motion:
    """The "state" and the "velocity" in one condition, for a stimulus with a range of 1.

    Attributes:
        paths: Without a second, the velocity is the state's slope between neighbouring times.
        unit: The range of the stimulus that the evaluator plays.
    """

    evaluator: Evaluator
    paths: tuple[str, ...]
    times: Float[np.ndarray, " times"]
    unit: float

    def __call__(self, point: Values) -> Response:
        response = self.evaluator(point)
        if not np.isfinite(response.effort):
            return response
        state, *velocity = (response.signals[path] for path in self.paths)
        signals = {"state": state}
        signals["velocity"] = velocity[0] if velocity else np.gradient(state, self.times, axis=-1)
        if self.unit != 1:
            signals = {name: rows / self.unit for name, rows in signals.items()}
        return response._replace(signals=signals)


@dataclass(frozen=True)
class _Terms:
    """An `Evaluator` of a readout's terms."""

    motion: Motion
    readout: Readout

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        units = int(np.prod(self.motion.evaluator.shapes[self.motion.paths[0]]))
        count = len(self.readout.names) if self.readout.proportions is None else 1
        return {_TERMS: (units * count,)}

    def __call__(self, point: Values) -> Response:
        response = self.motion(point)
        if not np.isfinite(response.effort):
            return response
        velocity = response.signals["velocity"]
        terms = self.readout.terms(response.signals["state"], velocity, velocity[0] > 0)
        if self.readout.proportions is not None:
            terms = [np.tensordot(self.readout.proportions, terms, axes=1)]
        return response._replace(signals={_TERMS: np.concatenate(terms, axis=1)})

    def finer(self) -> None:
        return None


class _Family(AbstractFamily):
    """A rival's models, by point. The delay is left to whoever plays the stimulus."""

    build: Any
    factors: Float[np.ndarray, " quantities"]
    powers: Float[np.ndarray, "quantities logs"]
    code: Any = eqx.field(static=True)

    @classmethod
    def of(cls, rival: Rival) -> Any:
        factors, powers = zip(*rival.quantities.values(), strict=True)
        return cls(rival.build, np.array(factors, float), np.array(powers, float), rival.code)

    def realise(self, values: Float[Array, " values"], inputs: Any) -> Realised:
        model = without_noise(self.build(self.factors * jnp.exp(self.powers @ values[:-1])))
        return Realised(model, model.as_input(inputs), None)


class _FamilyAtRest(_Family):
    """For a solver: the stimulus comes after the delay, to a model that rests under its start."""

    def realise(self, values: Float[Array, " values"], inputs: Sampled) -> Realised:
        delayed = Sampled(inputs.ts + values[-1], inputs.values)
        model, drive, _ = super().realise(values, delayed)
        first_level = complete_input(model, drive)(delayed.ts[0])
        rest, unsettled = equilibrium(model, starting_flow(model, None), first_level)
        # A model that comes to no rest gives NaN, and so counts as a run that failed.
        flow = jax.tree.map(lambda x: jnp.where(unsettled.occurred, jnp.nan, x), rest)
        return Realised(model, drive, State(flow))


@functools.lru_cache(_MAX_KEPT_RIVALS)
def _linear(rival: Rival) -> FromRest | None:
    example = np.append(rival.shapes[0].logs, 0)
    return from_rest(_Family.of(rival), example, rival.paths)


def _by_solver(rival: Rival, protocol: Protocol, edges: np.ndarray) -> list[Evaluator]:
    """A model that is not linear gets the stimulus in the user's own units."""
    stimuli = list(protocol.rest + protocol.size * protocol.stimulus)
    times = protocol.acquisition.times
    simulation = Simulation(_FamilyAtRest.of(rival), {}, rival.paths)
    example = np.append(rival.shapes[0].logs, 0)
    with jax.enable_x64():
        played = held_by_changes([edges] * len(stimuli), stimuli, _MIN_CHANGES)
    return [SolverEvaluator(simulation, each, times, example, len(times)) for each in played]
