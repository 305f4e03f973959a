"""The arguments of `simulate` that say how to step through a continuous run."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pcdyn.core.arrays import as_numbers
from pcdyn.core.continuous.flat import Scalar
from pcdyn.core.continuous.solvers import check_solver
from pcdyn.core.counts import as_count, as_seed
from pcdyn.core.errors import InputError
from pcdyn.core.faults import is_traced
from pcdyn.core.inputs import AbstractInput
from pcdyn.core.model import AbstractModel

MAX_STEPS = 10**9
MAX_HISTORY = 2**17
_MAX_DIRECT_STEPS = 16**4


def as_number(name: str, value: Any) -> Any:
    """One finite number, as an array so that a new value does not recompile. None stays None."""
    if value is None:
        return None
    if (value := as_numbers(value, name)).ndim:
        raise InputError(f"{name} must be one number, but has shape {value.shape}.")
    if is_traced(value):
        return jnp.asarray(value, float)
    if not math.isfinite(value := float(value)):
        raise InputError(f"{name} must be finite, but got {value}.")
    if name in ("every", "dt", "atol", "max_steps") and value <= 0:
        raise InputError(f"{name} must be above 0, but got {value:g}.")
    if name in ("duration", "rtol") and value < 0:
        raise InputError(f"{name} must be at least 0, but got {value:g}.")
    if name == "max_steps" and value > MAX_STEPS:
        raise InputError(f"max_steps can be at most {MAX_STEPS:,}. Run in pieces with state=....")
    return np.asarray(value)


@jax.tree_util.register_dataclass  # A module takes longer to make than a short run does.
@dataclasses.dataclass(frozen=True)
class Method:
    """How to step, and how to differentiate. None stands for the default."""

    solver: diffrax.AbstractSolver | None
    controller: Any
    adjoint: diffrax.AbstractAdjoint | None
    dt: Scalar | None
    rtol: Scalar | None
    atol: Scalar | None
    max_steps: Scalar | None
    seed: Int[Array, ""] | None = None
    history: int | None = None
    stiff: bool | None = None
    """Which steps the default solver compiles, if not both. A run that needs the others stops."""

    @classmethod
    def of(
        cls,
        model: AbstractModel,
        solver: Any,
        controller: Any,
        adjoint: Any,
        mode: str,
        **numbers: Any,
    ) -> "Method":
        """Check the arguments against each other and the model."""
        seed, history, is_noisy = numbers.pop("seed"), numbers.pop("history"), model.is_stochastic
        if history is not None and not model.lags():
            raise InputError("history is for delays, and no layer has one. Leave it out.")
        if seed is not None and not is_noisy:
            raise InputError("seed is for a temperature, and no layer has one. Noise has its own.")
        if is_noisy and any(x is not None for x in (controller, numbers["rtol"], numbers["atol"])):
            raise InputError("A run with a temperature takes fixed steps. Give only dt, if any.")
        if solver is not None:
            check_solver(solver, model, is_noisy)
        if mode == "forward":
            if not isinstance(adjoint, diffrax.ForwardMode | diffrax.DirectAdjoint | None):
                raise InputError('mode="forward" chooses the adjoint. Leave out one of the two.')
            adjoint = adjoint or diffrax.ForwardMode()
        method = cls(
            solver, controller, adjoint, **{n: as_number(n, x) for n, x in numbers.items()}
        )
        if seed is not None or history is not None:
            seed = None if seed is None else as_seed(seed)
            history = None if history is None else as_count(history, "history", 2, MAX_HISTORY)
            method = dataclasses.replace(method, seed=seed, history=history)
        if not is_noisy:
            method._check_steps()
        method._check_adjoint()
        return method

    @property
    def is_adaptive(self) -> bool:
        if self.controller is None:
            return self.dt is None
        return isinstance(self.controller, diffrax.AbstractAdaptiveStepSizeController)

    def edges(self, drive: AbstractInput) -> Float[Array, " edges"]:
        """The input's edges, and then any jumps that the controller was given."""
        jumps = getattr(self.controller, "jump_ts", None)
        return drive.edges() if jumps is None else jnp.append(drive.edges(), jumps)

    def tolerances(self) -> tuple[Any, Any]:
        """`rtol`, and `atol` if it was given."""
        if self.is_adaptive and self.controller is not None:
            return self.controller.rtol, self.controller.atol
        usual = 1e-9 if jnp.result_type(float) == jnp.float64 else 1e-6
        return usual if self.rtol is None else self.rtol, self.atol

    def grid(self, start: Scalar, end: Scalar) -> tuple[Scalar, Callable[[Array], Scalar]]:
        """The longest fixed step, and where the nth ends."""
        if (dt := self.dt) is not None:
            return dt, lambda n: start + n.astype(dt.dtype) * abs(dt)
        points = jnp.sort(jnp.append(jnp.clip(self.controller.ts, start, end), end))
        passed = jnp.sum(points <= start)
        return jnp.diff(points, prepend=start).max(), lambda n: points[passed + n - 1]

    def differentiation(self, variables: int) -> tuple[diffrax.AbstractAdjoint, int | None]:
        """The adjoint, and the bound on steps that it needs in advance."""
        if isinstance(self.adjoint, diffrax.DirectAdjoint):
            return self.adjoint, _MAX_DIRECT_STEPS
        if self.adjoint is None or self.adjoint == diffrax.RecursiveCheckpointAdjoint():
            return diffrax.RecursiveCheckpointAdjoint(min(max(2**22 // variables, 16), 512)), None
        return self.adjoint, None

    def _check_steps(self) -> None:
        name, controller = type(self.controller).__name__, self.controller
        is_tuned = self.rtol is not None or self.atol is not None
        if isinstance(controller, diffrax.AbstractAdaptiveStepSizeController):
            if is_tuned:
                raise InputError(f"The {name} has tolerances of its own. Leave out rtol and atol.")
        elif not isinstance(controller, diffrax.ConstantStepSize | diffrax.StepTo | None):
            raise InputError(
                "stepsize_controller must be adaptive, like diffrax.PIDController(1e-6, 1e-6), or "
                f"a ConstantStepSize or a StepTo, not a {name}."
            )
        elif controller is not None and isinstance(controller, diffrax.StepTo) != (self.dt is None):
            raise InputError("Give dt=... with a ConstantStepSize, and none with a StepTo.")
        if self.is_adaptive:
            if not isinstance(self.solver, diffrax.AbstractAdaptiveSolver | None):
                kind = type(self.solver).__name__
                raise InputError(f"{kind} cannot adapt its step. Give a fixed one with dt=....")
        elif is_tuned and not isinstance(self.solver, diffrax.AbstractImplicitSolver):
            raise InputError("Fixed explicit steps have no tolerance. Give dt, or rtol and atol.")

    def _check_adjoint(self) -> None:
        usable = diffrax.RecursiveCheckpointAdjoint | diffrax.ForwardMode | diffrax.DirectAdjoint
        if not isinstance(self.adjoint, usable | None):
            raise InputError(
                f"adjoint cannot be a {type(self.adjoint).__name__}: only the derivative of the "
                "steps sees edges, mass and friction, and a damped model cannot be run backwards. "
                "Use diffrax's RecursiveCheckpointAdjoint, ForwardMode or DirectAdjoint."
            )
