"""A projection as it is saved: its rows without the engine's indexes, checked on loading."""

import math
from typing import Any

import numpy as np

from pcdyn.core.counts import MAX_UNITS, as_count, as_shape
from pcdyn.spiking.neuron_checks import check_time
from pcdyn.spiking.projection import Projection
from pcdyn.spiking.wired import Synapses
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
    """`Wiring.build`, after checking every index, since compiled code trusts them.

    `pcdyn.spiking.wiring` explains rows and blocks.

    Args:
        source: Each row's source. With several delays, it is source × `lags` + the delay's index.
        block: Each row's block of targets.
        sizes: The numbers of sources and of targets.
        width: The number of targets in a block.
        position: Each synapse's place among the rows, or None if they fill the rows in order.
        kernel_row: With shared kernels, the row of those from which each row takes its weights.
        kernel_shape: The shape of one shared kernel.
        lags: The number of different delays.
    """
    rows = len(source)
    kernel_rows = math.prod(kernel_shape or ())
    largest_row_count = rows if kernel_row is None else max(rows, kernel_rows)
    check_synapses(largest_row_count * width)

    n_sources = sizes[0]
    n_targets = sizes[1]
    if max(sizes) > MAX_UNITS or n_targets % as_count(width, "A projection's width") != 0:
        raise ValueError("a projection's rows do not fit its populations")
    check_synapses(n_sources * as_count(lags, "A projection's number of delays"))
    if kernel_row is not None and kernel_shape is None:
        raise ValueError("a projection's kernels have no shape")

    source = _checked_indices(source, length=rows, limit=n_sources * lags)
    block = _checked_indices(block, length=rows, limit=n_targets // width)
    if position is not None:
        position = _checked_indices(position, length=len(position), limit=rows * width)
        _refuse_repeats(position)
    if width != 1:  # Only rows of one synapse may repeat.
        _refuse_repeats(source.astype(np.int64) * n_targets + block)

    if kernel_row is not None:
        kernel_row = _checked_indices(kernel_row, length=rows, limit=kernel_rows)
    if kernel_shape is not None:
        kernel_shape = as_shape(kernel_shape)
    return Wiring.build(source, block, sizes, width, position, kernel_row, kernel_shape, lags)


def _checked_indices(values: Any, length: int, limit: int) -> np.ndarray:
    """`values`, once they are known to be `length` integers from 0 up to, but without, `limit`."""
    indices = np.asarray(values)
    if indices.shape != (length,) or indices.dtype.kind != "i":
        raise ValueError("a projection's lists of synapses do not match")
    if indices.min() < 0 or indices.max() >= limit:
        raise ValueError("a synapse lies outside its populations")
    return indices


def _refuse_repeats(places: np.ndarray) -> None:
    gaps = np.diff(np.sort(places, kind="stable"))
    if (gaps == 0).any():
        raise ValueError("a synapse is listed twice")


def checked_synapses(synapses: Synapses) -> Synapses:
    """Loaded synapses, after the checks of `Projection`, with the indexes that a run needs."""
    delays = list(synapses.delays)
    for delay in delays:
        check_time(delay, "delay")
    if delays != sorted(delays) or len(delays) != synapses.wiring.lags:
        raise ValueError("a projection's delays do not match its synapses")

    # This is made only for the checks in its constructor.
    Projection(
        synapses.source,
        synapses.target,
        weight=synapses.weight,
        sign=synapses.sign,
        rule=synapses.rule,
        modulator=synapses.modulator,
        incoming_total=synapses.incoming_total,
        outgoing_total=synapses.outgoing_total,
        short_term=synapses.short_term,
        synapse=synapses.continuous,
        delay=max(delays),
        port=synapses.port,
    )

    if synapses.weight.shape != (synapses.wiring.weights.size,):
        raise ValueError("a projection's weights do not match its synapses")
    has_rule = synapses.rule is not None
    if not isinstance(synapses.frozen, bool) or (has_rule and synapses.plasticity is None):
        raise ValueError("a projection does not say whether it learns")

    return synapses.indexed()
