"""Calling the kernel from JAX: eagerly, under `jit` and `vmap`, and in forward mode."""

from functools import partial
from typing import Any

import equinox as eqx

from pcdyn.core.faults import is_traced
from pcdyn.spiking.engine.kernel import host
from pcdyn.spiking.engine.kernel.callbacks import call_host
from pcdyn.spiking.engine.kernel.jobs import SAMPLE_STEPS
from pcdyn.spiking.engine.step.keys import Arrays, Kind


def advance(arrays: Arrays, call: host.Call) -> Arrays:
    """`host.advance` as a function of JAX's. It gives NumPy's arrays if nothing is traced."""
    function = _differentiable_call if is_traced(arrays) else call_kernel
    return function(arrays, call=call)


def call_kernel(arrays: Arrays, *, call: host.Call) -> Any:
    """The same, without any derivative."""
    results = call.result_shapes(len(arrays[SAMPLE_STEPS]))
    return call_host(partial(host.advance, call), arrays, results)


_differentiable_call = eqx.filter_custom_jvp(call_kernel)


@_differentiable_call.def_jvp
def _call_with_tangents(primals: tuple[Arrays], tangents: tuple[Any], *, call: host.Call) -> Any:
    """Forward mode is one call, in which each stage also carries the derivatives."""
    (arrays,) = primals
    given = {key: tangent for key, tangent in tangents[0].items() if tangent is not None}
    results = call.result_shapes(n_samples=0)

    # Any float that changes may come to depend on what is perturbed, but spikes are held.
    changing = [key for key, shape in results.items() if shape.dtype.kind == "f"]
    perturbed = frozenset(key for key in [*given, *changing] if key.kind != Kind.SPIKES)
    call.program.translate(perturbed)

    with_tangents = arrays | {key.tangent: x for key, x in given.items() if key in perturbed}
    found = call_kernel(with_tangents, call=call._replace(perturbed=perturbed))
    return {key: found[key] for key in results}, {key: found.get(key.tangent) for key in results}
