"""Inference: clamp the ends of a hierarchy, and let the states between them come to rest."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from pcdyn.core.compiling import trace_hash
from pcdyn.core.errors import InputError
from pcdyn.core.faults import Diagnosis, Fault, diagnose
from pcdyn.core.printing import brief
from pcdyn.predictive.batches import as_batch, as_floating, is_finite, with_loss
from pcdyn.predictive.clamping import Clamped, Clamps
from pcdyn.predictive.hierarchy import Hierarchy
from pcdyn.predictive.methods import DEFAULT_MAX_STEPS, TOLERANCE, AbstractRelaxation, relaxation
from pcdyn.predictive.starts import SAMPLES

if TYPE_CHECKING:
    import pandas as pd

Data = ArrayLike | Sequence[Any] | Mapping[str, Any]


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

        names = "free_energy", "force", "converged", "steps"
        return pd.DataFrame({name: np.ravel(getattr(self, name)) for name in names})

    def __repr__(self) -> str:
        names = "free_energy", "force", "converged", "steps"
        shown = self.states | {name: getattr(self, name) for name in names}
        return "\n".join(["Relaxed", *(f"  {name}: {brief(x)}" for name, x in shown.items())])


def relax(
    model: Hierarchy,
    bottom: Data | None = None,
    top: Data | None = None,
    *,
    known: Data | None = None,
    loss: Literal["squared_error", "cross_entropy"] = "squared_error",
    start: Mapping[str, ArrayLike] | None = None,
    steps: int | None = None,
    sweeps: int | None = None,
    duration: float | None = None,
    dt: float | None = None,
    solver: diffrax.AbstractSolver | None = None,
    tolerance: float = TOLERANCE,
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
    clamps, batched = as_batch(model, bottom, top, known, start)
    method = relaxation(steps, sweeps, duration, dt, solver, tolerance, max_steps)
    method.check(model)
    code = trace_hash(lambda model: model.probe(0.0), model)
    relaxed, diagnosis = _relax(
        with_loss(model, loss, clamps), clamps, method, batched, bool(throw), code
    )
    return diagnosis.enforce(relaxed)


def data_fault(finite: Array) -> Fault:
    """The fault of data that `is_finite` has rejected."""
    remedy = "Remove those samples, or mark missing values of the bottom with known=...."
    return Fault(~finite, "The data hold NaN or infinity, or are masked", remedy, error=InputError)


@eqx.filter_jit
def _relax(
    model: Hierarchy,
    clamps: Clamps,
    method: AbstractRelaxation,
    batched: bool,
    throw: bool,
    code: Hashable,
) -> tuple[Relaxed, Diagnosis]:
    def one_sample(clamps: Clamps) -> tuple[Relaxed, Any, Any]:
        problem = Clamped(model, clamps)
        end = method.run(problem)
        states, bottom = problem.whole(end.states)
        energy = problem.free_energy(end.states)
        diverged = ((energy > end.ceiling) & ~end.converged) | ~jnp.isfinite(energy)
        relaxed = Relaxed(
            states=states,
            errors={
                name: x[0] if len(x) == 1 else dict(zip(model.below[name], x, strict=True))
                for name, x in problem.model.errors(states, bottom).items()
            },
            bottom=bottom,
            free_energy=energy,
            force=end.force,
            converged=end.converged & ~diverged,
            steps=end.steps,
            history=end.history,
        )
        return relaxed, diverged, end.failed

    clamps = as_floating(clamps)
    relaxed, diverged, failed = jax.vmap(one_sample, axis_name=SAMPLES)(clamps)
    faults = [data_fault(is_finite(clamps)), *(method.faults(diverged, failed) if throw else [])]
    return relaxed if batched else jax.tree.map(lambda x: x[0], relaxed), diagnose(faults)
