"""The one door for users' arrays, which may carry a mask, a unit or a type of time."""

import reprlib
import sys
from typing import Any, Literal

import numpy as np

from pcdyn.core.errors import InputError

Unit = Literal["s", "ms", "any"] | None

_BARE = {bool, int, float, str, np.float32, np.float64, np.int32, np.int64}


def as_numbers(value: Any, name: str, unit: Unit = None, gaps: bool = False) -> Any:
    """An array of real numbers, in its own precision. JAX's arrays pass unchanged.

    Args:
        value: Numbers from Python, NumPy, pandas, quantities, Pint or Astropy.
        name: What to call them in an error.
        unit: The unit of time to convert to, or "any" where the unit makes no difference. With
            None, a value that has a unit is refused, since the model's unit is not known.
        gaps: Whether a masked or missing entry becomes NaN. Otherwise it is refused.
    """
    # JAX is slow to import, and without it no value can be one of its arrays.
    jax = sys.modules.get("jax")
    if not (jax and isinstance(value, jax.Array)):
        if isinstance(value, list | tuple) and not set(map(type, value)) <= _BARE:
            value = [as_numbers(item, name, unit, gaps) for item in value]
        traced = jax and isinstance(value, list) and any(map(_is_tracer, value))
        try:
            value = jax.numpy.stack(value) if jax and traced else _bare(value, name, unit, gaps)
        except InputError:
            raise
        except (TypeError, ValueError):
            raise InputError(f"{name} must be a rectangular array of real numbers.") from None
    if value.dtype.kind not in "biuf" and value.dtype.name != "bfloat16":
        given = reprlib.repr(value.tolist()) if isinstance(value, np.ndarray) else value.dtype
        raise InputError(f"{name} must be a real number or an array of them, not {given}.")
    return value


def as_doubles(value: Any, name: str, unit: Unit = None, gaps: bool = False) -> np.ndarray:
    """The same, as a NumPy array of float64."""
    return np.asarray(as_numbers(value, name, unit, gaps), float)


def _is_tracer(value: Any) -> bool:
    return isinstance(value, sys.modules["jax"].core.Tracer)


def _bare(value: Any, name: str, unit: Unit, gaps: bool) -> np.ndarray:
    if type(value).__module__.startswith("pandas") and hasattr(value, "to_numpy"):
        value = _from_pandas(value)
    if any(hasattr(type(value), mark) for mark in ("units", "unit", "dimensions")):
        value = _magnitude(value, name, unit)
    hidden = np.ma.getmask(value) | getattr(value, "mask", False)
    array = np.asarray(value)
    if array.dtype == object and all(type(x).__name__ == "timedelta" for x in array.flat):
        array = array.astype("timedelta64[us]")
    if array.dtype.kind in "mM":
        array = _from_time(array, name, unit)
    if np.any(hidden):
        if not gaps:
            raise InputError(f"{name} has masked entries. Drop them, or fill them with .filled().")
        array = np.where(hidden, np.nan, array)
    return array


def _from_pandas(value: Any) -> Any:
    """Its values. Those of a column with a unit or a nullable type need to be asked for."""
    if getattr(value, "ndim", 0) == 2:
        return np.ma.stack([_from_pandas(column) for _, column in value.items()], axis=1)
    if hasattr(getattr(value, "array", None), "quantity"):
        return value.array.quantity
    if (plain := getattr(getattr(value, "dtype", None), "numpy_dtype", None)) is not None:
        return np.ma.array(value.to_numpy(plain, na_value=0), mask=np.asarray(value.isna()))
    return value.to_numpy()


def _magnitude(quantity: Any, name: str, unit: Unit) -> Any:
    if unit != "any":
        try:
            convert = getattr(quantity, "rescale", None) or quantity.to
            quantity = convert(unit or "")
        except (AttributeError, TypeError, ValueError):
            wanted = f"in {unit}" if unit else "in the model's own units"
            raise InputError(
                f"{name} has a unit, which would be lost. Give plain numbers {wanted}, as "
                'x.rescale("ms").magnitude or x.to("ms").magnitude does.'
            ) from None
    return getattr(quantity, "magnitude", quantity)


def _from_time(array: np.ndarray, name: str, unit: Unit) -> np.ndarray:
    if array.dtype.kind == "M":
        raise InputError(f"{name} holds dates ({array.dtype}). Subtract the date of time zero.")
    if unit not in ("s", "ms"):
        raise InputError(
            f"{name} has a unit of time ({array.dtype}), and the model's unit is not known. "
            'Give plain numbers, as x / np.timedelta64(1, "s") does.'
        )
    return np.asarray(array / np.timedelta64(1, unit))
