"""What a jump in a `Jet` does to a model's variables: the limit of ever steeper ramps.

The derivative of a jump is a Dirac impulse, so a model that reads it moves at once. Write y⁽ᵏ⁾ for
term k of a jet, Δ for the size of a jump, and Bₖ for the derivative of the vector field by y⁽ᵏ⁾.
The limit is known in two cases.

- A linear model without lags, whose Jacobian is A, moves by Σₖ Σⱼ Aʲ Bₖ₊₁₊ⱼ Δy⁽ᵏ⁾.
- If only the term below the highest jumps, and the vector field is affine in the highest, the
  variables follow the flow of B Δ for one unit of time. That is Marcus's rule.

In any other case, a steeper ramp need not bring the variables nearer to any point.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import optimistix as optx
from jaxtyping import Array, Bool, Int

from pcdyn.core.continuous.flat import Scalar, Vector
from pcdyn.core.internals import used_arguments
from pcdyn.core.jets import Jet, is_jet

# A change within so many rounding units of a term's size is no jump. The two sides of an edge are
# read several units of the clock apart.
_ROUNDING_UNITS = 16
_MAX_FLOW_STEPS = 1024


class Objection(enum.IntEnum):
    """Why a jump has no effect that can be given."""

    NONE = 0
    TOO_ROUGH = 1  # A term jumps that is two or more below the highest.
    NOT_AFFINE = 2
    COINCIDES = 3  # The effect depends on which of two things jumps first.
    RUNS_AWAY = 4  # Marcus's flow could not be followed.


class Kick(NamedTuple):
    """The change in the variables, which is 0 if there is an `Objection`."""

    change: Vector
    objection: Int[Array, ""]


class Parted(NamedTuple):
    """A drive taken apart into its jets and its other arrays."""

    jets: list[Jet]
    others: list[Array]


def parted(drive: Any) -> Parted:
    """The jets and the other arrays of a drive."""
    nodes = jax.tree.leaves(drive, is_leaf=is_jet)
    return Parted([x for x in nodes if is_jet(x)], [x for x in nodes if not is_jet(x)])


def rejoined(parts: Parted, like: Any) -> Any:
    """The drive that is made of these parts, and has the structure of `like`."""
    jets = iter(parts.jets)
    others = iter(parts.others)
    return jax.tree.map(lambda x: next(jets if is_jet(x) else others), like, is_leaf=is_jet)


class Accuracy(NamedTuple):
    """The tolerances of a run, and the adjoint that its derivatives go through."""

    rtol: Scalar
    atol: Scalar
    adjoint: diffrax.AbstractAdjoint

    def differ(self, first: Vector, second: Vector) -> Bool[Array, ""]:
        """Whether two results are further apart than errors of rounding or of a solver explain."""
        return ~(abs(first - second).max() <= jnp.sqrt(self.rtol) * abs(second).max() + self.atol)


class _Reads(NamedTuple):
    """What a derivative of the vector field depends on, going by its trace."""

    variables: bool
    jets: list[Jet]
    others: list[bool]

    @property
    def moving_parts(self) -> bool:
        """Whether it reads anything that changes during an impulse."""
        return self.variables or any(jax.tree.leaves(self.jets))

    @property
    def highest_terms(self) -> bool:
        return any(jet.terms[-1] for jet in self.jets)


class JumpRule:
    """Finds the `Kick` of any jump in one model's drive.

    Args:
        slope: The model's vector field.
        y: Variables of the right shape.
        drive: A drive of the right shapes, with about the largest size of each term of a jet.
        accuracy: That of the run.
        has_lags: Whether the model reads its past.
        are_others_stepwise: Whether the inputs that are no jets change only at edges.
    """

    def __init__(
        self,
        slope: Callable[[Vector, Parted], Vector],
        y: Vector,
        drive: Parted,
        accuracy: Accuracy,
        has_lags: bool,
        are_others_stepwise: bool,
    ) -> None:
        self.slope = slope
        self.accuracy = accuracy
        self.usual_sizes = drive.jets

        # The sum for a linear model takes A and the Bₖ to be constant around the jump.
        jacobian = _reads(self._change_in_slope, (y, drive.jets), y, drive)
        is_constant = are_others_stepwise or not any(jacobian.others)
        self.is_linear = is_constant and not (jacobian.moving_parts or has_lags)

        self.coefficients: list[_Reads] = []
        if not self.is_linear:
            for place, jet in enumerate(drive.jets):
                self.coefficients.append(_reads(self._push, {place: jet.terms[-1]}, y, drive))

    def kick(self, t: Scalar, y: Vector, before: Parted, after: Parted) -> Kick:
        """What happens to the variables `y` as the drive jumps at the time `t`."""
        sides = zip(before.jets, after.jets, self.usual_sizes, strict=True)
        jumps = [self._jump(t, *jets) for jets in sides]
        objection = self._objection(y, before, after, jumps)
        jumps = jax.tree.map(lambda x: jnp.where(objection == Objection.NONE, x, 0), jumps)

        if not any(coefficient.moving_parts for coefficient in self.coefficients):
            return Kick(self._linear_change(y, after, jumps), objection)
        change, was_followed = self._marcus_change(y, after, jumps)
        objection = jnp.where(was_followed, objection, Objection.RUNS_AWAY).astype("int32")
        return Kick(jnp.where(was_followed, change, 0), objection)

    def _change_in_slope(self, changes: tuple[Vector, list[Jet]], y: Vector, at: Parted) -> Vector:
        """A dy + Σₖ Bₖ dy⁽ᵏ⁾, for these changes in the variables and in the jets."""

        def slope(y: Vector, jets: list[Jet]) -> Vector:
            return self.slope(y, at._replace(jets=jets))

        return jax.jvp(slope, (y, at.jets), changes)[1]

    def _push(self, impulses: dict[int, Array], y: Vector, at: Parted) -> Vector:
        """B Δ, for impulses of these sizes in the highest terms of the jets at these places."""

        def slope(highest: dict[int, Array]) -> Vector:
            jets = list(at.jets)
            for place, term in highest.items():
                jets[place] = Jet((*jets[place].terms[:-1], term))
            return self.slope(y, at._replace(jets=jets))

        highest = {place: at.jets[place].terms[-1] for place in impulses}
        return jax.jvp(slope, (highest,), (impulses,))[1]

    def _linear_change(self, y: Vector, at: Parted, jumps: list[Jet]) -> Vector:
        """The change if no coefficient moves during the impulse."""
        if not self.is_linear:
            return self._push(_impulses(jumps), y, at)

        # The sum over j, by Horner's rule.
        change = jnp.zeros_like(y)
        highest_order = max(len(jump.terms) for jump in jumps) - 1
        for shift in range(highest_order, 0, -1):
            raised = [_raised(jump, shift) for jump in jumps]
            change = self._change_in_slope((change, raised), y, at)
        return change

    def _marcus_change(
        self, y: Vector, after: Parted, jumps: list[Jet]
    ) -> tuple[Vector, Bool[Array, ""]]:
        """The change along Marcus's flow, and whether the solver could follow that."""

        def push(share: Any, change: Vector, args: None) -> Vector:
            jets = jax.tree.map(lambda end, jump: end - (1 - share) * jump, after.jets, jumps)
            return self._push(_impulses(jumps), y + change, after._replace(jets=jets))

        rtol, atol, adjoint = self.accuracy
        solution: Any = diffrax.diffeqsolve(
            diffrax.ODETerm(push),
            diffrax.Tsit5(),
            t0=0.0,
            t1=1.0,
            dt0=1.0,
            y0=jnp.zeros_like(y),
            stepsize_controller=diffrax.PIDController(rtol, atol, norm=optx.max_norm),
            adjoint=adjoint,
            max_steps=_MAX_FLOW_STEPS,
            throw=False,
        )
        return solution.ys[0], diffrax.is_okay(solution.result)

    def _objection(
        self, y: Vector, before: Parted, after: Parted, jumps: list[Jet]
    ) -> Int[Array, ""]:
        """Why this jump has no known limit, if it has none."""
        y, before, after, jumps = jax.lax.stop_gradient((y, before, after, jumps))
        # For each jet, whether each term but the highest jumps.
        jumped = [jnp.stack([(term != 0).any() for term in jump.terms[:-1]]) for jump in jumps]

        # Each objection overrides those before it.
        objection = jnp.int32(Objection.NONE)
        if after.others:
            earlier = self._linear_change(y, after._replace(others=before.others), jumps)
            later = self._linear_change(y, after, jumps)
            coincides = jnp.concatenate(jumped).any() & self.accuracy.differ(earlier, later)
            objection = jnp.where(coincides, Objection.COINCIDES, objection)
        for coefficient, terms in zip(self.coefficients, jumped, strict=False):
            if coefficient.highest_terms:
                objection = jnp.where(terms.any(), Objection.NOT_AFFINE, objection)
            objection = jnp.where(terms[:-1].any(), Objection.TOO_ROUGH, objection)
        return objection.astype("int32")

    def _jump(self, t: Scalar, before: Jet, after: Jet, usual: Jet) -> Jet:
        """The change in each term of a jet, with 0 for what is only rounding.

        The powers of a stiff A would vastly enlarge that.
        """
        rounding = _ROUNDING_UNITS * jnp.finfo(t.dtype).eps
        sizes = jax.tree.map(lambda a, b: jnp.maximum(abs(a), abs(b)), before, after).terms
        *changes, highest = map(jnp.subtract, after.terms, before.terms)

        terms = []
        for order, change in enumerate(changes):
            # A rounded time moves a term at the rate of the next one.
            size = jnp.maximum(sizes[order], usual.terms[order]) + abs(t) * sizes[order + 1]
            is_rounding = abs(change) <= rounding * size
            # The derivative stays, as by the amplitude of a step that is 0 so far.
            terms.append(change - jax.lax.stop_gradient(jnp.where(is_rounding, change, 0)))
        return Jet((*terms, highest))


def _impulses(jumps: list[Jet]) -> dict[int, Array]:
    """The size of the impulse in each jet's highest term: the jump in the term below it."""
    return {place: jump.terms[-2] for place, jump in enumerate(jumps)}


def _raised(jet: Jet, shift: int) -> Jet:
    """The jet with each term moved so many orders up, and 0 in the lowest."""
    zeros = (jnp.zeros_like(jet.terms[0]),) * shift
    return Jet((*zeros, *jet.terms)[: len(jet.terms)])


def _reads(product: Callable[..., Vector], direction: Any, y: Vector, drive: Parted) -> _Reads:
    """What ``product(direction, y, drive)`` reads of its last two arguments."""
    arguments = (direction, y, drive)
    is_used = used_arguments(jax.make_jaxpr(product)(*arguments).jaxpr)
    _, reads_variables, reads_drive = jax.tree.unflatten(jax.tree.structure(arguments), is_used)
    return _Reads(reads_variables, reads_drive.jets, reads_drive.others)
