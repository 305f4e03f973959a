"""A projection's wiring as it is saved: the rows alone, without the engine's indexes."""

import math
from typing import Any

import numpy as np

from pcdyn.core.counts import MAX_UNITS
from pcdyn.spiking.wiring import Wiring, check_synapses


def wiring_fields(wiring: Wiring) -> dict[str, Any]:
    """The arguments of `build_wiring`."""
    return {
        "source": wiring.source,
        "block": wiring.block,
        "sizes": (int(wiring.n_sources), int(wiring.n_targets)),
        "width": int(wiring.width),
        "position": wiring.synapses.position,
        "kernel_row": wiring.kernel_row,
        "kernel_shape": wiring.kernel_shape,
    }


def build_wiring(
    source: Any,
    block: Any,
    sizes: tuple[int, int],
    width: int,
    position: Any,
    kernel_row: Any,
    kernel_shape: tuple[int, ...] | None,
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

    if max(sizes) > MAX_UNITS or sizes[1] % width:
        raise ValueError("a projection's rows do not fit its populations")
    return Wiring.build(
        indices(source, sizes[0]),
        indices(block, sizes[1] // width),
        sizes,
        width,
        None if position is None else indices(position, rows * width, len(position)),
        None if kernel_row is None else indices(kernel_row, kernel_rows),
        kernel_shape,
    )
