"""What every reader shares: a file that exists, and errors that name it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pcdyn.core.errors import InputError, Message, option_error

FilePath = str | os.PathLike[str]

# The limits of a table. That on columns is also Excel's.
MAX_BYTES = 500_000_000
MAX_CELLS = 50_000_000
MAX_COLUMNS = 16_384

MAX_DETAIL_LENGTH = 160
"""How much of another library's error a message quotes."""

NUMERIC_KINDS = "biuf"
"""NumPy's `dtype.kind` of Booleans, signed and unsigned integers, and floats."""

SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("ms", "msec", "millisecond", "milliseconds"), 1e-3),
    # Unicode has both a micro sign and a Greek mu.
    **dict.fromkeys(("us", "µs", "μs", "usec", "microsecond", "microseconds"), 1e-6),
    **dict.fromkeys(("ns", "nanosecond", "nanoseconds"), 1e-9),
    **dict.fromkeys(("min", "minute", "minutes"), 60.0),
}
"""The length of each unit of time in seconds, by each of its spellings in lower case."""


def seconds_per(time_unit: str) -> float:
    """The length in seconds of the unit that `time_unit` names."""
    if str(time_unit).lower() not in SECONDS:
        raise option_error("time_unit= must be s, ms, us, ns or min, but got {!r}.", time_unit)
    return SECONDS[time_unit.lower()]


def require_table_size(size: int = 0, rows: int = 0, columns: int = 0) -> None:
    """Refuse a table with too many bytes, cells or columns."""
    if size > MAX_BYTES or rows * columns > MAX_CELLS or columns > MAX_COLUMNS:
        found = f"{size / 1e6:,.0f} MB" if size else f"{rows:,} rows of {columns:,} cells"
        raise InputError(
            f"The table has {found}, and the limit is {MAX_CELLS:,} cells in {MAX_COLUMNS:,} "
            f"columns and {MAX_BYTES / 1e6:.0f} MB. Give each sample a row, and cut the rest."
        )


def float_array(values: Any, subject: str) -> np.ndarray:
    """A copy of a user's numbers, with NaN for those that are masked. `subject` starts an error."""
    try:
        if np.iscomplexobj(values):
            raise TypeError("they are complex")
        return np.ma.array(values, dtype=float, copy=True).filled(np.nan)
    except (TypeError, ValueError) as error:
        detail = shorten(str(error), MAX_DETAIL_LENGTH)
        raise InputError(f"{subject} must be an array of real numbers ({detail}).") from None


def existing_file(path: FilePath) -> Path:
    """`path`, once it is known to be a regular file with something in it."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"Expected the path of a file, not a {type(path).__name__}.")
    path = Path(path)
    with reading(path, "a file"):
        if not path.exists():
            raise InputError("There is no such file. Check the path.")
        if not path.is_file():
            raise InputError("This is a folder or a device. Give the path of a file.")
        if path.stat().st_size == 0:
            raise InputError("The file is empty. Export or copy it again.")
    return path


@contextlib.contextmanager
def reading(path: object, kind: str) -> Iterator[None]:
    """Put the file's name on every error, and turn a parser's own into an `InputError`.

    Only an error that came from a parser or the system has a `__cause__` afterwards. `describe`
    tells a damaged file from an ambiguous one by that.

    Args:
        path: The file, or whatever else the message should start with.
        kind: What it is being read as, such as "a table".
    """
    try:
        yield
    except InputError as error:
        raise InputError(Message("{}: {}", path, error.args[0])) from error.__cause__
    except PermissionError as error:
        raise InputError(f"{path}: Permission to read it was denied.") from error
    except BaseException as error:
        # A panic in a Rust library arrives as a BaseException, of a class that cannot be imported.
        is_panic = type(error).__name__ == "PanicException"
        if not (isinstance(error, Exception) or is_panic):
            raise
        on_one_line = " ".join(str(error).split())
        detail = shorten(on_one_line or type(error).__name__, MAX_DETAIL_LENGTH)
        raise InputError(
            f"{path}: Cannot read this as {kind} ({detail}). "
            "It may be truncated or corrupt: export or copy it again."
        ) from error


def shorten(text: str, length: int = 40) -> str:
    """A file's own text, cut to fit in a message."""
    return text if len(text) <= length else text[: length - 1] + "…"
