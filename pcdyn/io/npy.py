"""The header of a .npy stream, so that its size is known before any of it is allocated."""

from typing import IO

import numpy as np

from pcdyn.core.errors import InputError

_LARGEST_ITEM = 256


def npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and type of the array that follows, which holds plain numbers."""
    npy = np.lib.format
    read = (
        npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    )
    shape, _, dtype = read(file)
    if dtype.hasobject or dtype.itemsize > _LARGEST_ITEM:
        raise InputError("It holds pickled objects or text, not numbers. Save plain arrays.")
    if min(shape, default=0) < 0:
        raise ValueError(f"an array has the shape {shape}")
    return shape, dtype
