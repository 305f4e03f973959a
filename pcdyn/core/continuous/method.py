"""The arguments of `simulate` that say how to step through a continuous run."""

import dataclasses
import math
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pcdyn.core.arrays import as_numbers
from pcdyn.core.continuous import stiffness
from pcdyn.core.continuous.control import Grid
from pcdyn.core.continuous.flat import Scalar
from pcdyn.core.continuous.history import MAX_HISTORY, MIN_HISTORY
from pcdyn.core.continuous.solvers import check_solver
from pcdyn.core.counts import as_count, as_seed
from pcdyn.core.errors import InputError
from pcdyn.core.faults import is_traced
from pcdyn.core.inputs import AbstractInput
from pcdyn.core.model import AbstractModel

MAX_STEPS = 10**9
"""Steps are counted in 32 bits."""

_FLOAT32_RTOL = 1e-6
_FLOAT64_RTOL = 1e-9

# DirectAdjoint needs a bound on the steps, and its cost rises at each power of 16.
_MAX_DIRECT_STEPS = 16**4
# Reverse mode keeps about so many numbers in its checkpoints, within limits on their count.
_CHECKPOINTED_NUMBERS = 2**22
_MIN_CHECKPOINTS = 16
_MAX_CHECKPOINTS = 512

_MUST_BE_POSITIVE = ("every", "dt", "atol", "max_steps")
_MUST_NOT_BE_NEGATIVE = ("duration", "rtol")


def as_number(name: str, value: Any) -> Any:
    """The argument `name` as one finite number in its range. None stays None.

    The result is an array, so that a new value does not compile again.
    """
    if value is None:
        return None
    array = as_numbers(value, name)
    if array.ndim:
        raise InputError(f"{name} must be one number, but has shape {array.shape}.")
    if is_traced(array):
        return jnp.asarray(array, float)

    number = float(array)
    if not math.isfinite(number):
        raise InputError(f"{name} must be finite, but got {number}.")
    if name in _MUST_BE_POSITIVE and number <= 0:
        raise InputError(f"{name} must be above 0, but got {number:g}.")
    if name in _MUST_NOT_BE_NEGATIVE and number < 0:
        raise InputError(f"{name} must be at least 0, but got {number:g}.")
    if name == "max_steps" and number > MAX_STEPS:
        raise InputError(f"max_steps can be at most {MAX_STEPS:,}. Run in pieces with state=....")
    return np.asarray(number)


@jax.tree_util.register_dataclass  # An equinox module takes longer to make than a short run does.
@dataclasses.dataclass(frozen=True)
class ContinuousOptions:
    """How to step through a continuous run, and how to differentiate it.

    `simulate` documents the fields, and calls `controller` its `stepsize_controller`. None stands
    for the default. The fields hold whatever the user gave until `checked` has made them arrays.
    """

    solver: diffrax.AbstractSolver | None
    controller: Any
    adjoint: diffrax.AbstractAdjoint | None
    dt: Any
    rtol: Any
    atol: Any
    max_steps: Any
    seed: Int[Array, ""] | None
    history: int | None
    throw: bool = True
    step_kinds: stiffness.StepKinds = stiffness.StepKinds.BOTH

    def checked(self, model: AbstractModel, mode: str) -> "ContinuousOptions":
        """These options, checked against each other and the model, with the adjoint for `mode`."""
        self._check_against(model)
        adjoint = _adjoint_for(mode, self.adjoint)
        checked = ContinuousOptions(
            solver=self.solver,
            controller=self.controller,
            adjoint=adjoint,
            dt=as_number("dt", self.dt),
            rtol=as_number("rtol", self.rtol),
            atol=as_number("atol", self.atol),
            max_steps=as_number("max_steps", self.max_steps),
            seed=None if self.seed is None else as_seed(self.seed),
            history=_as_history(self.history),
            throw=self.throw,
        )
        if not model.is_stochastic:
            checked._check_controller()
            checked._check_solver_suits_steps()
        checked._check_adjoint()
        return checked

    @property
    def is_adaptive(self) -> bool:
        return stiffness.is_adaptive(self.controller, self.dt)

    def edges(self, drive: AbstractInput) -> Float[Array, " edges"]:
        """The input's edges, and then any jumps that the controller was given."""
        jumps = getattr(self.controller, "jump_ts", None)
        return drive.edges() if jumps is None else jnp.append(drive.edges(), jumps)

    def tolerances(self) -> tuple[Any, Any]:
        """`rtol`, and `atol` or None if that was not given."""
        if self.is_adaptive and self.controller is not None:
            return self.controller.rtol, self.controller.atol
        if self.rtol is not None:
            return self.rtol, self.atol
        is_float64 = jnp.result_type(float) == jnp.float64
        return (_FLOAT64_RTOL if is_float64 else _FLOAT32_RTOL), self.atol

    def grid(self, start: Scalar, end: Scalar) -> tuple[Scalar, Grid]:
        """The longest fixed step, and where each ends: by `dt`, or else by a `diffrax.StepTo`."""
        dt = self.dt
        if dt is not None:
            # A traced dt may be negative. That is a fault, but its steps must still end.
            return dt, lambda n: start + n.astype(dt.dtype) * abs(dt)

        points = jnp.sort(jnp.append(jnp.clip(self.controller.ts, start, end), end))
        passed = jnp.sum(points <= start)
        longest = jnp.diff(points, prepend=start).max()
        return longest, lambda n: points[passed + n - 1]

    def differentiation(self, checkpoint_size: int) -> tuple[diffrax.AbstractAdjoint, int | None]:
        """The adjoint, and any bound on the steps that it needs in advance.

        `checkpoint_size` is how many numbers the solver carries from step to step.
        """
        if isinstance(self.adjoint, diffrax.DirectAdjoint):
            return self.adjoint, _MAX_DIRECT_STEPS
        # Without a bound on the steps, this adjoint must be told how many checkpoints to keep.
        if self.adjoint is None or self.adjoint == diffrax.RecursiveCheckpointAdjoint():
            affordable = _CHECKPOINTED_NUMBERS // checkpoint_size
            checkpoints = min(max(affordable, _MIN_CHECKPOINTS), _MAX_CHECKPOINTS)
            return diffrax.RecursiveCheckpointAdjoint(checkpoints), None
        return self.adjoint, None

    @property
    def _has_tolerance(self) -> bool:
        return self.rtol is not None or self.atol is not None

    def _check_against(self, model: AbstractModel) -> None:
        is_noisy = model.is_stochastic
        if self.history is not None and not model.lags():
            raise InputError("history is for delays, and no layer has one. Leave it out.")
        if self.seed is not None and not is_noisy:
            raise InputError("seed is for a temperature, and no layer has one. Noise has its own.")
        if is_noisy and (self.controller is not None or self._has_tolerance):
            raise InputError("A run with a temperature takes fixed steps. Give only dt, if any.")
        if self.solver is not None:
            check_solver(self.solver, model, is_noisy)

    def _check_controller(self) -> None:
        controller = self.controller
        if controller is None:
            return
        name = type(controller).__name__
        if isinstance(controller, diffrax.AbstractAdaptiveStepSizeController):
            if self._has_tolerance:
                raise InputError(f"The {name} has tolerances of its own. Leave out rtol and atol.")
        elif isinstance(controller, diffrax.ConstantStepSize | diffrax.StepTo):
            needs_dt = not isinstance(controller, diffrax.StepTo)
            has_dt = self.dt is not None
            if needs_dt != has_dt:
                raise InputError("Give dt=... with a ConstantStepSize, and none with a StepTo.")
        else:
            raise InputError(
                "stepsize_controller must be adaptive, like diffrax.PIDController(1e-6, 1e-6), or "
                f"a ConstantStepSize or a StepTo, not a {name}."
            )

    def _check_solver_suits_steps(self) -> None:
        if self.is_adaptive:
            if not isinstance(self.solver, diffrax.AbstractAdaptiveSolver | None):
                name = type(self.solver).__name__
                raise InputError(f"{name} cannot adapt its step. Give a fixed one with dt=....")
        elif self._has_tolerance and not isinstance(self.solver, diffrax.AbstractImplicitSolver):
            raise InputError("Fixed explicit steps have no tolerance. Give dt, or rtol and atol.")

    def _check_adjoint(self) -> None:
        usable = diffrax.RecursiveCheckpointAdjoint | diffrax.ForwardMode | diffrax.DirectAdjoint
        if not isinstance(self.adjoint, usable | None):
            raise InputError(
                f"adjoint cannot be a {type(self.adjoint).__name__}: only the derivative of the "
                "steps sees edges, mass and friction, and a damped model cannot be run backwards. "
                "Use diffrax's RecursiveCheckpointAdjoint, ForwardMode or DirectAdjoint."
            )


def _adjoint_for(
    mode: str, adjoint: diffrax.AbstractAdjoint | None
) -> diffrax.AbstractAdjoint | None:
    if mode != "forward":
        return adjoint
    if not isinstance(adjoint, diffrax.ForwardMode | diffrax.DirectAdjoint | None):
        raise InputError('mode="forward" chooses the adjoint. Leave out one of the two.')
    return adjoint or diffrax.ForwardMode()


def _as_history(history: int | None) -> int | None:
    return None if history is None else as_count(history, "history", MIN_HISTORY, MAX_HISTORY)
