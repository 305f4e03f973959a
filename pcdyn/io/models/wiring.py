"""A projection as it is saved: its rows without the engine's indexes, checked on loading."""

import math
from typing import Any

import equinox as eqx
import numpy as np

from pcdyn.core.counts import MAX_UNITS, as_count, as_shape
from pcdyn.spiking.neurons import check_time
from pcdyn.spiking.projection import Projection, Synapses
from pcdyn.spiking.wiring import Wiring, check_synapses


def wiring_fields(wiring: Wiring) -> dict[str, Any]:
    """The arguments of `build_wiring`."""
    return {
        "source": wiring.sources(np),
        "block": np.asarray(wiring.block, "int32"),
        "sizes": (int(wiring.n_sources), int(wiring.n_targets)),
        "width": int(wiring.width),
        "position": wiring.synapses.position,
        "kernel_row": wiring.kernel_row,
        "kernel_shape": wiring.kernel_shape,
        "lags": wiring.lags,
    }


def build_wiring(
    source: Any,
    block: Any,
    sizes: tuple[int, int],
    width: int,
    position: Any,
    kernel_row: Any,
    kernel_shape: tuple[int, ...] | None,
    lags: int = 1,
) -> Wiring:
    """`Wiring.build`, after checking every index, since compiled code trusts them."""
    rows, kernel_rows = len(source), math.prod(kernel_shape or ())
    check_synapses(max(rows, 0 if kernel_row is None else kernel_rows) * width)

    def indices(values: Any, limit: int, length: int = rows) -> np.ndarray:
        values = np.asarray(values)
        if values.shape != (length,) or values.dtype.kind != "i":
            raise ValueError("a projection's lists of synapses do not match")
        if values.min() < 0 or values.max() >= limit:
            raise ValueError("a synapse lies outside its populations")
        return values

    if max(sizes) > MAX_UNITS or sizes[1] % as_count(width, "A projection's width"):
        raise ValueError("a projection's rows do not fit its populations")
    check_synapses(sizes[0] * as_count(lags, "A projection's number of delays"))
    if kernel_row is not None and kernel_shape is None:
        raise ValueError("a projection's kernels have no shape")
    source, block = indices(source, sizes[0] * lags), indices(block, sizes[1] // width)
    if position is not None:
        position = indices(position, rows * width, len(position))
    # Only rows of one synapse may repeat.
    for places in None if width == 1 else source.astype(np.int64) * sizes[1] + block, position:
        if places is not None and not np.diff(np.sort(places, kind="stable")).all():
            raise ValueError("a synapse is listed twice")
    kernel_row = None if kernel_row is None else indices(kernel_row, kernel_rows)
    kernel_shape = None if kernel_shape is None else as_shape(kernel_shape)
    return Wiring.build(source, block, sizes, width, position, kernel_row, kernel_shape, lags)


def check_projection(synapses: Synapses) -> Synapses:
    """Check what `Projection` does before it makes `Synapses`."""
    shared = (
        "weight",
        "sign",
        "rule",
        "modulator",
        "incoming_total",
        "outgoing_total",
        "short_term",
    )
    for delay in synapses.delays:
        check_time(delay, "delay")
    if (
        list(synapses.delays) != sorted(synapses.delays)
        or len(synapses.delays) != synapses.wiring.lags
    ):
        raise ValueError("a projection's delays do not match its synapses")
    Projection(synapses.source, synapses.target, **{x: getattr(synapses, x) for x in shared})
    if synapses.weight.shape != (synapses.wiring.weights.size,):
        raise ValueError("a projection's weights do not match its synapses")
    if not isinstance(synapses.frozen, bool) or (synapses.rule and synapses.plasticity is None):
        raise ValueError("a projection does not say whether it learns")
    wiring = synapses.wiring.indexed() if synapses.rule else synapses.wiring
    return eqx.tree_at(lambda x: x.wiring, synapses, wiring)
