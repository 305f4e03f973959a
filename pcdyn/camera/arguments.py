"""The recordings and the column that `train` and `encode` are given, and whether they fit."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

import pcdyn as pc
from pcdyn.core.errors import option_error
from pcdyn.io.events.recording import EventRecording, event_files
from pcdyn.io.reading import FilePath
from pcdyn.spiking.wired import Synapses

Recordings = FilePath | np.ndarray | Iterable[FilePath | np.ndarray]
"""Event files, folders of them or structured arrays: one, or several."""

FileOrArray = Path | np.ndarray

_DIGEST_LENGTH = 16  # The hexadecimal digits of a hash that a saved file keeps.


def as_sources(recordings: Recordings) -> list[FileOrArray]:
    """Files and arrays, with each folder replaced by the event files in it."""
    # An array of objects or strings is a list of recordings, and any other is one recording.
    is_one_array = isinstance(recordings, np.ndarray) and recordings.dtype.kind not in "OU"
    if is_one_array or isinstance(recordings, str | os.PathLike):
        given = [recordings]
    elif isinstance(recordings, Iterable):
        given = list(recordings)
    else:
        given = []
    if not given:
        raise pc.InputError("Give event files, folders of them, or structured arrays.")

    sources = []
    for item in given:
        if isinstance(item, str | os.PathLike):
            sources.extend(event_files([item]))
        else:
            sources.append(item)
    return sources


def recording_digest(source: FileOrArray) -> str:
    """A hash that identifies a recording by its content, wherever it is moved."""
    if isinstance(source, np.ndarray):
        digest = hashlib.sha256(source.tobytes())
    else:
        with source.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
    return digest.hexdigest()[:_DIGEST_LENGTH]


def column_digest(column: pc.Circuit) -> str:
    """A hash that identifies a circuit by its parameters."""
    digest = hashlib.sha256()
    for path, value in pc.parameters(column).items():
        digest.update(path.encode() + np.asarray(value).tobytes())
    return digest.hexdigest()[:_DIGEST_LENGTH]


def input_sensor(column: object) -> tuple[int, int]:
    """The (height, width) of a column's input. Anything that cannot take events is refused."""
    population = column.parts.get("input") if isinstance(column, pc.Circuit) else None
    if not (isinstance(population, pc.SpikeSource) and population.shape[2:] == (2,)):
        raise pc.InputError(
            'This needs a circuit whose "input" is a SpikeSource of shape (height, width, 2), '
            "such as a LIF column or a file from `pcdyn train`."
        )
    return population.shape[0], population.shape[1]


def projections(column: pc.Circuit) -> dict[str, Synapses]:
    """A column's projections, by name."""
    return {name: part for name, part in column.parts.items() if isinstance(part, Synapses)}


def predictive_projections(column: pc.Circuit) -> list[str]:
    """The names of the projections that are a column's predictive inhibition."""
    return [name for name in projections(column) if name in pc.PREDICTIVE]


def require_sensor(recordings: Iterable[EventRecording], sensor: tuple[int, int]) -> None:
    """Refuse any recording whose (height, width) is not the column's `sensor`."""
    column_height, column_width = sensor
    for recording in recordings:
        height, width = recording.known_sensor()
        if (height, width) != sensor:
            raise option_error(
                "{}, but the column takes {}x{}. Make them match with crop= and downsample=.",
                f"{recording.name} gives {width}x{height} pixels",
                column_width,
                column_height,
            )
