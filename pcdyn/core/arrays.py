"""Users' arrays as plain numbers. A mask, a unit or a type of time is converted or refused.

`np.asarray` would drop each of those without a word, so every array from a user comes through here.
"""

import reprlib
import sys
from typing import Any, Literal

import numpy as np

from pcdyn.core.errors import InputError

Unit = Literal["s", "ms", "any"] | None

# Items of these types carry no mask or unit, so a list of them is converted in one call.
_PLAIN_TYPES = {bool, int, float, str, np.float32, np.float64, np.int32, np.int64}
_REAL_KINDS = "biuf"  # NumPy's codes for Booleans, signed and unsigned integers, and floats.
# The attributes by which the libraries of quantities show a unit.
_UNIT_ATTRIBUTES = ("units", "unit", "dimensions")


def as_numbers(value: Any, name: str, unit: Unit = None, gaps: bool = False) -> Any:
    """An array of real numbers, in its own precision. JAX's arrays pass unchanged.

    Args:
        value: Numbers from Python, NumPy, pandas, quantities, Pint or Astropy.
        name: What to call them in an error.
        unit: The unit of time to convert to, or "any" where the unit makes no difference. With
            None, a value that has a unit is refused, since the model's unit is not known.
        gaps: Whether a masked or missing entry becomes NaN. Otherwise it is refused.
    """
    array = value if _is_jax_array(value) else _to_array(value, name, unit, gaps)
    if array.dtype.kind not in _REAL_KINDS and array.dtype.name != "bfloat16":
        given = reprlib.repr(array.tolist()) if isinstance(array, np.ndarray) else array.dtype
        raise InputError(f"{name} must be a real number or an array of them, not {given}.")
    return array


def as_doubles(value: Any, name: str, unit: Unit = None, gaps: bool = False) -> np.ndarray:
    """Real numbers as a NumPy array of float64. A mask or a unit is converted or refused.

    Args:
        value: Numbers from Python, NumPy, JAX, pandas, quantities, Pint or Astropy.
        name: What to call them in an error.
        unit: The unit of time to convert to, or "any" where the unit makes no difference. With
            None, a value that has a unit is refused.
        gaps: Whether a masked or missing entry becomes NaN. Otherwise it is refused.
    """
    return np.asarray(as_numbers(value, name, unit, gaps), float)


def _is_jax_array(value: Any) -> bool:
    # JAX is slow to import, and without it no value can be one of its arrays.
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.Array)


def _has_tracer(items: list[Any]) -> bool:
    if "jax" not in sys.modules:
        return False
    from pcdyn.core.internals import is_tracer  # It imports JAX.

    return any(map(is_tracer, items))


def _to_array(value: Any, name: str, unit: Unit, gaps: bool) -> Any:
    """A NumPy array or, for a list that holds traced values, a JAX array."""
    if isinstance(value, list | tuple) and not set(map(type, value)) <= _PLAIN_TYPES:
        # Each item may have a mask or a unit of its own.
        value = [as_numbers(item, name, unit, gaps) for item in value]
    try:
        if isinstance(value, list) and _has_tracer(value):
            return sys.modules["jax"].numpy.stack(value)
        return _to_numpy(value, name, unit, gaps)
    except InputError:  # It is a ValueError too, and has a better message.
        raise
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a rectangular array of real numbers.") from None


def _to_numpy(value: Any, name: str, unit: Unit, gaps: bool) -> np.ndarray:
    """Take off the wrappers one by one: pandas, a unit, a type of time, and a mask."""
    if type(value).__module__.startswith("pandas") and hasattr(value, "to_numpy"):
        value = _from_pandas(value)
    if any(hasattr(type(value), attribute) for attribute in _UNIT_ATTRIBUTES):
        value = _from_quantity(value, name, unit)
    is_masked = np.ma.getmask(value) | getattr(value, "mask", False)

    array = np.asarray(value)
    if array.dtype == object and all(type(x).__name__ == "timedelta" for x in array.flat):
        array = array.astype("timedelta64[us]")
    if array.dtype.kind == "M":
        raise InputError(f"{name} holds dates ({array.dtype}). Subtract the date of time zero.")
    if array.dtype.kind == "m":
        array = _from_timedelta(array, name, unit)

    if not np.any(is_masked):
        return array
    if not gaps:
        raise InputError(f"{name} has masked entries. Drop them, or fill them with .filled().")
    return np.where(is_masked, np.nan, array)


def _from_pandas(value: Any) -> Any:
    """The values of a table or a column, with their unit and with a mask where they are missing."""
    is_table = getattr(value, "ndim", 0) == 2
    if is_table:
        columns = [_from_pandas(column) for _, column in value.items()]
        return np.ma.stack(columns, axis=1)

    has_unit = hasattr(getattr(value, "array", None), "quantity")
    if has_unit:
        return value.array.quantity

    # Only pandas' own types, such as the nullable Int64, name a NumPy type that underlies them.
    numpy_dtype = getattr(getattr(value, "dtype", None), "numpy_dtype", None)
    if numpy_dtype is not None:
        filled = value.to_numpy(numpy_dtype, na_value=0)
        return np.ma.array(filled, mask=np.asarray(value.isna()))
    return value.to_numpy()


def _from_quantity(quantity: Any, name: str, unit: Unit) -> Any:
    """The magnitude of a quantity in `unit`. With None, it must be dimensionless."""
    if unit != "any":
        try:
            # The package quantities has `rescale`, where Pint and Astropy have `to`.
            convert = getattr(quantity, "rescale", None) or quantity.to
            quantity = convert(unit or "")
        except (AttributeError, TypeError, ValueError):
            wanted = f"in {unit}" if unit else "in the model's own units"
            raise InputError(
                f"{name} has a unit, which would be lost. Give plain numbers {wanted}, as "
                'x.rescale("ms").magnitude or x.to("ms").magnitude does.'
            ) from None
    return getattr(quantity, "magnitude", quantity)


def _from_timedelta(array: np.ndarray, name: str, unit: Unit) -> np.ndarray:
    if unit not in ("s", "ms"):
        raise InputError(
            f"{name} has a unit of time ({array.dtype}), and the model's unit is not known. "
            'Give plain numbers, as x / np.timedelta64(1, "s") does.'
        )
    return np.asarray(array / np.timedelta64(1, unit))
