"""A call of the kernel that JAX can differentiate in reverse mode.

Its derivative is an operation of its own, which JAX only ever transposes. With `jax.custom_vjp`,
each member of a `vmap` would get its own gradient of the weights, for JAX to sum afterwards. This
operation has its own rule for `vmap`, and so knows which arrays the members share.
"""

import functools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pcdyn.core.derivatives import IrreversibleError
from pcdyn.core.faults import is_traced
from pcdyn.core.internals import is_symbolic_zero, linear_argument_type, new_primitive
from pcdyn.spiking.engine.kernel import host
from pcdyn.spiking.engine.kernel.backward.host import pull_back
from pcdyn.spiking.engine.kernel.backward.reversal import Reversal
from pcdyn.spiking.engine.kernel.callbacks import call_host
from pcdyn.spiking.engine.kernel.calling import call_kernel
from pcdyn.spiking.engine.kernel.jobs import FAILURE, NEXT_SAMPLE
from pcdyn.spiking.engine.kernel.program import Program
from pcdyn.spiking.engine.kernel.translation.lines import UntranslatableError
from pcdyn.spiking.engine.step.keys import Arrays, Key, Kind

# What a call only adds to. A backward pass has no use for their values.
_ONLY_WRITTEN = (Kind.RECORDING, Kind.SPIKE_LIST, Kind.SPIKE_LIST_LENGTH)
_FAILED = "The kernel's backward pass was interrupted, or failed. The log has any cause."


class _Signature(NamedTuple):
    """The derivative's arguments are a call's arrays and then the tangents of some of them.

    Attributes:
        program: What the call runs.
        arrays: The keys of the former.
        perturbed: The keys of those that have the latter.
        results: The keys of the results that have tangents.
    """

    program: Program
    arrays: tuple[Key, ...]
    perturbed: tuple[Key, ...]
    results: tuple[Key, ...]


def advance(arrays: Arrays, call: host.Call) -> Arrays:
    """`host.advance` as a function of JAX's."""
    return _reversible_call(arrays, call=call)


_reversible_call = eqx.filter_custom_jvp(call_kernel)


@_reversible_call.def_jvp
def _call_with_tangents(primals: tuple[Arrays], tangents: tuple[Any], *, call: host.Call) -> Any:
    (arrays,) = primals
    found = call_kernel(arrays, call=call)
    needed = {key: x for key, x in arrays.items() if key.kind not in _ONLY_WRITTEN}
    needed.setdefault(NEXT_SAMPLE, jnp.int32(0))
    given = {key: x for key, x in tangents[0].items() if x is not None}
    perturbed = {key: x for key, x in given.items() if key in needed}
    floats = {key: x for key, x in found.items() if x.dtype.kind == "f"}

    signature = _Signature(call.program, tuple(needed), tuple(perturbed), tuple(floats))
    shapes = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in floats.values())
    results = _derivative.bind(
        *needed.values(), *perturbed.values(), signature=signature, shapes=shapes
    )
    result_tangents = dict(zip(floats, results, strict=True))
    # A later piece of a run fills in rows of a recording that were 0 before.
    for key in given.keys() - perturbed.keys():
        result_tangents[key] += given[key]
    return found, {key: result_tangents.get(key) for key in found}


def _batched(
    arguments: Sequence[Array],
    axes: Sequence[int | None],
    *,
    signature: _Signature,
    shapes: tuple[jax.ShapeDtypeStruct, ...],
) -> tuple[list[Array], list[int]]:
    """Every argument gets a new first axis, whose length is 1 if the members share it."""
    pairs = list(zip(arguments, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    moved = [
        jnp.expand_dims(x, 0) if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs
    ]
    shapes = tuple(jax.ShapeDtypeStruct((size, *x.shape), x.dtype) for x in shapes)
    return _derivative.bind(*moved, signature=signature, shapes=shapes), [0] * len(shapes)


def _transposed(
    cotangents: Sequence[Any], *arguments: Any, signature: _Signature, **_: Any
) -> list[Array | None]:
    """The backward pass."""
    n_arrays = len(signature.arrays)
    arrays = dict(zip(signature.arrays, arguments[:n_arrays], strict=True))
    types = zip(signature.perturbed, map(linear_argument_type, arguments[n_arrays:]), strict=True)
    wanted = {key: jax.ShapeDtypeStruct(x.shape, x.dtype) for key, x in types if x is not None}
    # A result that the loss does not use has a cotangent that is known to be 0.
    pairs = zip(signature.results, cotangents, strict=True)
    used = {key: cotangent for key, cotangent in pairs if not is_symbolic_zero(cotangent)}

    reversal = _reversal(signature.program, frozenset(wanted), frozenset(used))
    wanted = {key: shape for key, shape in wanted.items() if key in reversal.active}
    gradients = {}
    if wanted:
        arrays |= {key.tangent: x for key, x in used.items() if key in reversal.active}
        results = wanted | {FAILURE: jax.ShapeDtypeStruct((), np.int32)}
        gradients = dict(call_host(functools.partial(pull_back, reversal, wanted), arrays, results))
        failure = gradients.pop(FAILURE)
        if is_traced(failure):
            gradients = eqx.error_if(gradients, failure != 0, _FAILED)
    return [None] * n_arrays + [gradients.get(key) for key in signature.perturbed]


@functools.lru_cache(maxsize=32)  # Outside `jit`, each gradient is transposed anew.
def _reversal(program: Program, perturbed: frozenset[Key], used: frozenset[Key]) -> Reversal:
    try:
        return Reversal(program, perturbed, used)
    except UntranslatableError as error:
        warnings.warn(
            f"The kernel cannot reverse code whose derivative uses {error}, so this gradient runs "
            "on the masked engine, which can be much slower. If you accept that, pass "
            'engine="masked".',
            stacklevel=2,
        )
        raise IrreversibleError from error


def _never(*_: Any, **__: Any) -> Any:
    raise AssertionError("`tangent_by_mode` uses this derivative only to transpose it.")


_derivative = new_primitive(
    "kernel_derivative",
    evaluate=_never,
    result_shapes=lambda *_, shapes, **__: shapes,
    batch=_batched,
    jvp=_never,
    transpose=_transposed,
)
