"""Inference: clamp the ends of a hierarchy, and let the states between them come to rest."""

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from pcdyn.core.compiling import trace_hash
from pcdyn.core.faults import Diagnosis, diagnose
from pcdyn.core.model_input import resting_level
from pcdyn.core.printing import brief
from pcdyn.predictive.hierarchy import Hierarchy
from pcdyn.predictive.inference.batches import Data, as_batch, as_floating, data_fault, is_finite
from pcdyn.predictive.inference.clamping import ClampedHierarchy, Clamps, States
from pcdyn.predictive.inference.losses import Loss, with_loss
from pcdyn.predictive.inference.methods import AbstractRelaxation
from pcdyn.predictive.inference.options import DEFAULT_MAX_STEPS, DEFAULT_TOLERANCE, choose_method
from pcdyn.predictive.inference.starts import SAMPLE_AXIS

if TYPE_CHECKING:
    import pandas as pd

# The fields of `Relaxed` that hold one number for each sample.
_SUMMARY = ("free_energy", "force", "converged", "steps")


class Relaxed(eqx.Module):
    """Where a relaxation ended. Each array has a first axis of samples if the data had one.

    Attributes:
        states: Each layer's state by name, with a clamped top layer.
        errors: Each layer's precision-weighted error about the level below, or by name of several.
        bottom: The bottom level: the data where it was clamped, and the prediction elsewhere.
            For named inputs, a dictionary.
        free_energy: F at the end.
        force: The size of the remaining force, as a share of the first.
        converged: Whether that is within the tolerance, or as small as rounding allows.
        steps: The force evaluations spent, the sweeps, or an adaptive solver's steps.
        history: With a fixed number of steps, the share of the force at each. Otherwise None.
    """

    states: dict[str, Float[Array, "..."]]
    errors: dict[str, Any]
    bottom: Any
    free_energy: Float[Array, "*batch"]
    force: Float[Array, "*batch"]
    converged: Bool[Array, "*batch"]
    steps: Int[Array, "*batch"]
    history: Float[Array, "*batch steps"] | None

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each sample, with how its relaxation ended."""
        import pandas as pd

        return pd.DataFrame({name: np.ravel(getattr(self, name)) for name in _SUMMARY})

    def __repr__(self) -> str:
        shown = self.states | {name: getattr(self, name) for name in _SUMMARY}
        lines = [f"  {name}: {brief(value)}" for name, value in shown.items()]
        return "\n".join(["Relaxed", *lines])


def relax(
    model: Hierarchy,
    bottom: Data | None = None,
    top: Data | None = None,
    *,
    known: Data | None = None,
    loss: Loss = "squared_error",
    start: Mapping[str, ArrayLike] | None = None,
    steps: int | None = None,
    sweeps: int | None = None,
    duration: float | None = None,
    dt: float | None = None,
    solver: diffrax.AbstractSolver | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    max_steps: int = DEFAULT_MAX_STEPS,
    throw: bool = True,
) -> Relaxed:
    """Lower the free energy of each sample, with one end or both held at data.

    By default this runs until the force is small, and chooses the step, mass and friction from the
    curvature of F. With `dt`, `duration` or `solver`, it uses the layers' own mass and friction.
    Every sample has its own settings and its own end, so none depends on its batch.

    This works under `jit`, `vmap` and `grad`. A run until the force is small has the derivative
    of the equilibrium itself, or NaN if that is not unique.

    Args:
        model: The hierarchy.
        bottom: The level that the first layer predicts: one sample, or a batch along a first axis.
            For several inputs, a dictionary by name. One that is left out is free.
        top: The state at which to hold the last layer: a number, one sample or a batch. A
            dictionary by name holds any layers.
        known: True where `bottom` is clamped. Its other values are ignored, and filled in.
        loss: With "cross_entropy", the bottom holds probabilities, and is predicted as logits.
        start: States to start from, by layer name. The other layers start at the prediction from
            above, or else at their prior's mean or at zero. A unit that no force could move
            from zero, as behind a ReLU, starts just off it. All start at rest.
        steps: Stop after this many force evaluations.
        sweeps: Move the layers one at a time from the bottom up, this many times. Mass plays no
            part. It is the cheapest way to bring an error to every layer, as learning needs.
        duration: Stop at this time. Without `dt`, the solver defaults to `diffrax.Tsit5()`.
        dt: Take fixed steps of this length, at one force evaluation each.
        solver: An adaptive diffrax solver.
        tolerance: The share of the first force that counts as small.
        max_steps: The most steps to allow.
        throw: If False, return samples that diverged or did not converge, and do not raise.

    Raises:
        InputError: If the data do not fit the model, or the arguments conflict.
        SimulationError: If a sample diverges, or is not done within `max_steps`.

    Example:
        >>> filled = relax(model, images, known=visible).bottom
    """
    clamps, had_batch_axis = as_batch(model, bottom, top, known, start)
    method = choose_method(
        steps=steps,
        sweeps=sweeps,
        duration=duration,
        dt=dt,
        solver=solver,
        tolerance=tolerance,
        max_steps=max_steps,
    )
    method.check(model)

    code_hash = trace_hash(lambda model: model.probe(resting_level(model)), model)
    model = with_loss(model, loss, clamps)
    relaxed, diagnosis = _relax_batch(model, clamps, method, had_batch_axis, bool(throw), code_hash)
    return diagnosis.enforce(relaxed)


class _JudgedSample(NamedTuple):
    """A sample's result, and the two ways in which it can have gone wrong."""

    relaxed: Relaxed
    diverged: Bool[Array, "*batch"]
    failed: Bool[Array, "*batch"]


@eqx.filter_jit
def _relax_batch(
    model: Hierarchy,
    clamps: Clamps,
    method: AbstractRelaxation,
    keeps_batch_axis: bool,
    throw: bool,
    code_hash: Hashable,
) -> tuple[Relaxed, Diagnosis]:
    """The compiled part. `code_hash` only makes it compile again when a user's code changes."""

    def relax_sample(sample: Clamps) -> _JudgedSample:
        return _relax_sample(ClampedHierarchy(model, sample), method)

    clamps = as_floating(clamps)
    relaxed, diverged, failed = jax.vmap(relax_sample, axis_name=SAMPLE_AXIS)(clamps)
    if not keeps_batch_axis:
        relaxed = jax.tree.map(lambda x: x[0], relaxed)

    faults = [data_fault(is_finite(clamps))]
    if throw:
        faults += [method.divergence_fault(diverged), method.failure_fault(failed)]
    return relaxed, diagnose(faults)


def _relax_sample(problem: ClampedHierarchy, method: AbstractRelaxation) -> _JudgedSample:
    outcome = method.run(problem)
    states = problem.all_states(outcome.states)
    bottom = problem.bottom(outcome.states)

    energy = problem.free_energy(outcome.states)
    # A force that is not in F, such as a subclass's leak, can bring the states to rest that high.
    has_run_away = (energy > outcome.max_energy) & ~outcome.converged
    diverged = has_run_away | ~jnp.isfinite(energy)

    relaxed = Relaxed(
        states=states,
        errors=_named_errors(problem.model, states, bottom),
        bottom=bottom,
        free_energy=energy,
        force=outcome.relative_residual,
        converged=outcome.converged & ~diverged,
        steps=outcome.steps,
        history=outcome.history,
    )
    return _JudgedSample(relaxed, diverged, outcome.failed)


def _named_errors(model: Hierarchy, states: States, bottom: Any) -> dict[str, Any]:
    """For each layer its one error, or else a dictionary of its errors by level."""
    named = {}
    for name, errors in model.errors(states, bottom).items():
        if len(errors) == 1:
            named[name] = errors[0]
        else:
            named[name] = dict(zip(model.below[name], errors, strict=True))
    return named
