"""Keeps a failed run from harming the other members of a `vmap`, for ``throw=False``.

Its numbers become NaN, and its derivatives 0. Forward mode needs only `blanked`. Reverse mode needs
more: a cotangent of 0 turns into NaN on its way back through a run that holds NaN, and is then
added to the gradient of every parameter that the members share. So the derivative is also cut where
it leaves the run, while each member still has its own.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Bool, PyTree

from pcdyn.core.derivatives import without_derivatives
from pcdyn.core.faults import Diagnosis, is_traced
from pcdyn.core.result import Result
from pcdyn.core.trains import SpikeList

T = TypeVar("T")

Diagnosed = tuple[T, Diagnosis]
"""What a run gives, and what went wrong in it."""


def blanked(result: Result, diagnosis: Diagnosis) -> Result:
    """The result with its diagnosis and, if the run failed, with NaN and without spikes.

    The sample times, the clock and the statistics stay, and so do the state's integers.
    """
    result = dataclasses.replace(result, diagnosis=diagnosis)
    succeeded = diagnosis.succeeded
    if not is_traced(succeeded) and succeeded:
        return result  # This spares a copy of every array.

    def nan_if_failed(leaf: Any) -> Any:
        return jnp.where(succeeded, leaf, jnp.nan) if eqx.is_inexact_array(leaf) else leaf

    def empty_if_failed(spikes: SpikeList) -> SpikeList:
        # An entry whose count is 0 is padding.
        return dataclasses.replace(spikes, entries=jnp.where(succeeded, spikes.entries, 0))

    state = result.state
    flow, held = jax.tree.map(nan_if_failed, (state.flow, state.held))
    return dataclasses.replace(
        result,
        recordings={path: nan_if_failed(x) for path, x in result.recordings.items()},
        state=dataclasses.replace(state, flow=flow, held=held),
        spikes={path: empty_if_failed(spikes) for path, spikes in result.spikes.items()},
    )


def zero_unless(succeeded: Bool[Array, ""], derivatives: T) -> T:
    """These tangents or cotangents of a run's arguments, or zeros if it failed."""
    return jax.tree.map(lambda x: jnp.where(succeeded, x, 0), derivatives)


def batched_like(arguments: PyTree, results: T) -> T:
    """The results, which `vmap` then batches along their first axis if it batches any argument.

    JAX assumes that a function and its custom derivative batch their results alike. Where they do
    not, `grad` of `vmap` mixes up axes. So every result is selected by a value that is always True,
    and is batched whenever any argument is. XLA removes these selects.
    """
    arrays = jax.lax.stop_gradient(eqx.filter(arguments, eqx.is_array))
    true = sequential_vmap(lambda _: jnp.array(True))(jax.tree.leaves(arrays))
    return jax.tree.map(lambda x: jax.lax.select(true, x, x), results)


def contained(run: Callable[[], Diagnosed[T]], allows_forward_mode: bool) -> Diagnosed[T]:
    """Call a run, which then adds nothing to the gradient of what it closes over if it fails.

    Its results must be arrays, and `batched_like` its arguments.
    """
    # This is a pytree, whose leaves are the arrays that the function closed over.
    closure = eqx.filter_closure_convert(run)
    return _in_either_mode(closure) if allows_forward_mode else _in_reverse_mode(closure)


# For a run that allows both modes. A tangent must be cut before the run, which costs one more run.


@eqx.filter_custom_jvp
def _in_either_mode(run: Callable[[], Diagnosed[T]]) -> Diagnosed[T]:
    return run()


@_in_either_mode.def_jvp
def _with_cut_tangents(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
    (run,) = primals
    _, diagnosis = without_derivatives(run)()
    return eqx.filter_jvp(lambda run: run(), primals, zero_unless(diagnosis.succeeded, tangents))


# For a run that allows only reverse mode. The forward pass has already shown whether it failed.


@eqx.filter_custom_vjp
def _in_reverse_mode(run: Callable[[], Diagnosed[T]]) -> Diagnosed[T]:
    return run()


@_in_reverse_mode.def_fwd
def _forward_pass(is_perturbed: PyTree[bool], run: Any) -> tuple[Any, Any]:
    """The results, and for the backward pass the run's derivative and whether it succeeded."""
    perturbed, fixed = eqx.partition(run, is_perturbed)

    def floats_and_rest(perturbed: Any) -> tuple[Any, Any]:
        return eqx.partition(eqx.combine(perturbed, fixed)(), eqx.is_inexact_array)

    floats, derivative, rest = jax.linearize(floats_and_rest, perturbed, has_aux=True)
    results, diagnosis = eqx.combine(floats, rest)
    return (results, diagnosis), (derivative, diagnosis.succeeded)


@_in_reverse_mode.def_bwd
def _backward_pass(saved: Any, cotangents: Any, is_perturbed: PyTree[bool], run: Any) -> Any:
    derivative, succeeded = saved

    # A result that the loss does not use has a cotangent of None. Zeros in its place would give
    # NaN where its derivative is infinite, as that of a norm is at 0.
    def used_results(tangents: Any) -> Any:
        return jax.tree.map(
            lambda cotangent, tangent: None if cotangent is None else tangent,
            cotangents,
            derivative(tangents),
            is_leaf=lambda leaf: leaf is None,
        )

    (gradient,) = jax.linear_transpose(used_results, eqx.filter(run, is_perturbed))(cotangents)
    return zero_unless(succeeded, gradient)
