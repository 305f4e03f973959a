"""The header of a .npy stream, so that its size is known before any of it is allocated."""

from typing import IO

import numpy as np

from pcdyn.core.errors import InputError

# A record of a few numbers is smaller. Anything larger is text.
_MAX_ITEM_BYTES = 256


def npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and type of the array that follows, which holds plain numbers."""
    version = np.lib.format.read_magic(file)
    if version == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(file)

    if dtype.hasobject or dtype.itemsize > _MAX_ITEM_BYTES:
        raise InputError("It holds pickled objects or text, not numbers. Save plain arrays.")
    if min(shape, default=0) < 0:
        raise ValueError(f"an array has the shape {shape}")
    return shape, dtype
