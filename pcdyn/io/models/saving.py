"""`save` and `load`: a model with its state, in one file that holds no code."""

import functools
import importlib.metadata
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax

from pcdyn.core.errors import InputError
from pcdyn.core.jsonable import to_jsonable
from pcdyn.core.model import State, as_state
from pcdyn.core.parameters import parameters
from pcdyn.io.models.archive import open_archive, write_archive
from pcdyn.io.models.decoding import Decoder
from pcdyn.io.models.encoding import Encoder
from pcdyn.io.models.migrations import description_from_format_1, state_from_format_1
from pcdyn.io.models.vocabulary import loadable_names
from pcdyn.io.reading import FilePath
from pcdyn.predictive.hierarchy import Hierarchy
from pcdyn.spiking.circuit import Circuit
from pcdyn.systems.system import System


class Saved(NamedTuple):
    """What `load` returns. `state` is None if none was saved."""

    model: Any
    state: State | None


def save(
    path: FilePath,
    model: eqx.Module,
    state: State | None = None,
    *,
    notes: Mapping[str, Any] | None = None,
) -> None:
    """Save a model, and a state to continue from. What `load` could not open is refused.

    A failed save leaves the old file whole.

    Args:
        path: The file, by custom with the suffix ".pcdyn".
        model: A `Hierarchy`, a `System`, a `Circuit`, or any other equinox module. Your own
            classes and functions in it are saved by name, and must be given to `load`.
        state: A run's state. A circuit's learned weights are there, not in the model.
        notes: Anything that fits in JSON. `pcdyn.io.describe` and `pcdyn info` show it.
    """
    if not isinstance(path, str | os.PathLike) or not isinstance(model, eqx.Module):
        raise InputError(
            f"save takes a path and then a model, but got a {type(path).__name__} and a "
            f"{type(model).__name__}."
        )
    state = None if state is None else as_state(state)
    json_notes = _as_json(notes)

    encoder = Encoder()
    descriptions = {"model": encoder.encode(model), "state": encoder.encode(state)}
    _require_loadable(descriptions, encoder)

    manifest = {"summary": _summary(model, state), "notes": json_notes, **descriptions}
    write_archive(path, manifest, encoder.arrays)


def load(path: FilePath, *, custom: Iterable[Any] = ()) -> Saved:
    """Load a saved model and its state. Nothing is unpickled, imported or run from the file.

    Numbers take JAX's present precision, so enable x64 first to keep all of a float64 model's.

    Args:
        path: A file from `save` or `pcdyn train`.
        custom: The classes and functions in it that are not those of pcdyn, `equinox.nn` or
            `jax.nn`.

    Example:
        >>> model, state = load("column.pcdyn")
    """
    known = loadable_names(custom)
    with open_archive(path) as (manifest, read_array):
        # An array that the model and its state shared is one array again.
        @functools.cache
        def get_array(number: int, for_jax: bool) -> Any:
            array = read_array(number)
            return jax.device_put(array) if for_jax else array

        decoder = Decoder(get_array, known)
        if manifest["format"] > 1:
            return _decode(manifest, decoder)

        manifest["model"] = description_from_format_1(manifest["model"], known)
        model, state = _decode(manifest, decoder)
        return Saved(model, state_from_format_1(model, state))


def _decode(descriptions: Mapping[str, Any], decoder: Decoder) -> Saved:
    model = decoder.decode(descriptions["model"])
    state = decoder.decode(descriptions["state"])
    if not (isinstance(model, eqx.Module) and isinstance(state, State | None)):
        raise ValueError("it holds something other than a model and its state")
    return Saved(model, state)


def _require_loadable(descriptions: Mapping[str, Any], encoder: Encoder) -> None:
    """Build the model and the state again from their descriptions, with all of `load`'s checks."""
    decoder = Decoder(lambda number, for_jax: encoder.arrays[number], encoder.named)
    try:
        _decode(descriptions, decoder)
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"Nothing was saved, because it would not load. {error}") from error


def _as_json(notes: Mapping[str, Any] | None) -> dict[str, Any]:
    """The notes as they will be read back."""
    try:
        return json.loads(json.dumps(to_jsonable(dict(notes or {}))))
    except (TypeError, ValueError) as error:
        raise InputError(f"notes must be a dictionary that fits in JSON: {error}.") from None


def _summary(model: eqx.Module, state: State | None) -> dict[str, Any]:
    """What `describe` shows of a file without building its model."""
    parts = model.parts if isinstance(model, Circuit | Hierarchy | System) else {}
    return {
        "pcdyn": importlib.metadata.version("pcdyn"),
        "model": type(model).__name__,
        "parts": {name: type(part).__name__ for name, part in parts.items()},
        "parameters": sum(values.size for values in parameters(model).values()),
        "state_time": None if state is None else to_jsonable(state.time),
    }
