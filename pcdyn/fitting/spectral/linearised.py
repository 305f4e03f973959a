"""A warm model's equations about its equilibrium, with their derivatives by the free values."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pcdyn.analysis.linear import Linear
from pcdyn.analysis.poles import poles_of
from pcdyn.analysis.response import thermal_force_sizes
from pcdyn.core.errors import InputError, SimulationError
from pcdyn.core.faults import Diagnosis, diagnose
from pcdyn.core.model_input import complete_input
from pcdyn.fitting.compiled import Compiled
from pcdyn.fitting.evaluator import Response, Values
from pcdyn.fitting.family import AbstractFamily
from pcdyn.fitting.recorder import Recorder

_INPUT_SAMPLES = 256  # An input's mean is taken over so many times, however long the recording is.


class Equations(NamedTuple):
    """inertia ẏ(t) = Σ jacobians[k] y(t − times[k]) + forces × white noise.

    What is recorded is rest + Σ outputs[k] y(t − times[k]).
    """

    inertia: Float[Array, " variables"]
    jacobians: Float[Array, "times variables variables"]
    times: Float[Array, " times"]
    forces: Float[Array, " variables"]
    outputs: Float[Array, "times recorded variables"]
    rest: Float[Array, " recorded"]


class Expansion(NamedTuple):
    """The equations at some values.

    Attributes:
        changes: Their derivative by each value, along a first axis.
        feedback: The Jacobians of ẏ itself, which give the poles.
    """

    equations: Equations
    changes: Equations
    feedback: Float[Array, "times variables variables"]
    diagnosis: Diagnosis

    def failure(self) -> Exception | None:
        """Why the model has no spectrum here, if it has none."""
        if not self.diagnosis.succeeded:
            return self.diagnosis.exception()
        if not all(np.isfinite(x).all() for x in (*self.equations, *self.changes)):
            return SimulationError(
                "The spectrum has no finite gradient here. Start each friction above 0."
            )
        try:
            pole = poles_of(np.asarray(self.feedback), np.asarray(self.equations.times))[0]
        except InputError as too_large:
            return too_large
        if pole.real < 0:
            return None
        return SimulationError(
            f"The model is not stable here, so it has no spectrum (it has a pole at {pole:.3g}). "
            "Start with a shorter delay or more friction."
        )


class Linearised:
    """One condition's model at its equilibrium under the input's mean.

    Attributes:
        paths: What it records, each with all of its units.
    """

    def __init__(self, recorder: Recorder) -> None:
        solver = recorder.solver
        family = dataclasses.replace(solver.simulation.family, keeps_noise=True)
        self.paths = tuple(path for source in recorder.sources.values() for path in source.paths)
        self._times = np.linspace(solver.ts[0], solver.ts[-1], _INPUT_SAMPLES)
        self._compiled = Compiled(_expansion, family, solver.inputs, self.paths)

    def __call__(self, values: Values) -> Expansion:
        with jax.enable_x64(True):
            return jax.device_get(self._compiled(values, self._times))


@dataclasses.dataclass(frozen=True)
class Settled:
    """An `Evaluator` for a model that had come to rest before its recording began."""

    linearised: Linearised
    shapes: dict[str, tuple[int, ...]]
    time_count: int

    @classmethod
    def given_to(cls, recorder: Recorder) -> Recorder:
        """The recorder, with this evaluator in use."""
        settled = cls(Linearised(recorder), recorder.shapes, len(recorder.acquisition.times))
        return dataclasses.replace(recorder, evaluators=(settled, recorder.solver))

    def __call__(self, values: Values) -> Response:
        equations, changes, _, diagnosis = self.linearised(values)
        rows = np.vstack([equations.rest, changes.rest])
        rows = np.broadcast_to(rows[..., None], (*rows.shape, self.time_count))

        paths = self.linearised.paths
        ends = np.cumsum([np.prod(self.shapes[path], dtype=int) for path in paths])
        signals = dict(zip(paths, np.split(rows, ends[:-1], axis=1), strict=True))
        return Response(signals, 0.0 if diagnosis.succeeded else np.inf)

    def finer(self) -> None:
        return None


def _expansion(
    family: AbstractFamily, inputs: Any, paths: tuple[str, ...], values: Array, ts: Array
) -> Expansion:
    def equations_at(values: Array) -> tuple[Equations, Any]:
        model, own_inputs, _ = family.realise(values, inputs)
        levels = jax.vmap(complete_input(model, own_inputs))(ts)
        linear = Linear(model, jax.tree.map(lambda x: x.mean(axis=0), levels), None)

        def recorded(ys: Array) -> Array:
            observables = linear.observables(ys, linear.point.levels)
            return jnp.concatenate([observables[path].ravel() for path in paths])

        jacobians, inertia = jax.jacfwd(linear.inertial_slope, has_aux=True)(*linear.point)
        equations = Equations(
            inertia=inertia,
            jacobians=jacobians.swapaxes(0, 1),
            times=linear.times,
            forces=thermal_force_sizes(linear),
            outputs=jax.jacfwd(recorded)(linear.point.ys).swapaxes(0, 1),
            rest=recorded(linear.point.ys),
        )
        return equations, (equations, linear.jacobians, diagnose(linear.faults))

    changes, (equations, feedback, diagnosis) = jax.jacfwd(equations_at, has_aux=True)(values)
    changes = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), changes)
    return Expansion(equations, changes, feedback, diagnosis)
