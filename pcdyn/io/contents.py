"""`describe`: what a file holds, for `pcdyn info`."""

from codecs import BOM_UTF16
from pathlib import Path
from typing import Any, Literal

from pcdyn.io.events.recording import SUFFIXES, TEXT_SUFFIXES, event_files, read_events
from pcdyn.io.models.archive import describe_saved, is_saved_model
from pcdyn.io.reading import FilePath, existing_file, reading

# How much of a file's start is searched for the zero bytes that show it to be binary.
_HEAD_BYTES = 4096


def describe(path: FilePath, **event_options: Any) -> dict[str, Any]:
    """Describe an event recording or a folder of them, a recorded response, or a saved model.

    Args:
        path: The file or folder.
        **event_options: Options of `read_events`.

    Returns:
        Plain values, under keys that depend on "kind": "events", "response" or "model".
    """
    if Path(path).is_dir():
        return _describe_events(event_files([path]), event_options)

    path = existing_file(path)
    with reading(path, "a file"):
        kind = _kind_of(path)
    if kind == "model":
        return {"kind": "model", **describe_saved(path)}
    # A user who gives an option of `read_events` has said that the file holds events.
    if kind == "response" and not event_options:
        from pcdyn.io.responses.contents import describe_response  # It imports pandas.

        return describe_response(path)
    return _describe_events([path], event_options)


def _kind_of(path: Path) -> Literal["model", "events", "response"]:
    """What a file holds, by its suffix and, where formats share one, by its start."""
    suffix = path.suffix.lower()
    if suffix == ".pcdyn" or is_saved_model(path):
        return "model"

    if suffix in TEXT_SUFFIXES:
        from pcdyn.io.events.text import holds_events  # It imports pandas.

        has_events = holds_events(path)
    elif suffix == ".dat":  # Prophesee's binary format shares this suffix with text tables.
        has_events = _is_binary(path)
    else:
        has_events = suffix in SUFFIXES
    return "events" if has_events else "response"


def _is_binary(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    return b"\0" in head and not head.startswith(BOM_UTF16)  # UTF-16 has zero bytes too.


def _describe_events(files: list[Path], options: dict[str, Any]) -> dict[str, Any]:
    """The summaries of some event recordings, combined into one."""
    formats = set()
    summaries = []
    for file in files:
        recording = read_events(file, **options)
        formats.add(recording.format)
        summaries.append(recording.summary())

    description = {"kind": "events", "format": ", ".join(sorted(formats)), "files": len(files)}
    for key in summaries[0]:
        description[key] = _combine(key, [summary[key] for summary in summaries])
    return description


def _combine(key: str, values: list[Any]) -> Any:
    """One entry of a summary over all files, from each file's. None is an unknown value."""
    known = [value for value in values if value is not None]
    if not known:
        return None
    if key in ("events", "on_events"):
        return sum(known)
    if key in ("width", "height"):  # The sensor has a size only if all files state the same.
        return known[0] if len(set(values)) == 1 else None
    if key == "first_us":
        return min(known)
    return max(known)  # The last time, and the width and the height that the events cover.
