"""`describe`: what a file holds, for `pcdyn info`."""

from codecs import BOM_UTF16
from pathlib import Path
from typing import Any

from pcdyn.io.events.recording import SUFFIXES, TEXT_SUFFIXES, event_files, read_events
from pcdyn.io.models.archive import describe_saved, is_saved_model
from pcdyn.io.reading import FilePath, existing_file, reading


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
        kind = _kind(path)
    if kind == "model":
        return {"kind": "model", **describe_saved(path)}
    if kind == "response" and not event_options:
        from pcdyn.io.responses.contents import describe_response  # It imports pandas.

        return describe_response(path)
    return _describe_events([path], event_options)


def _kind(path: Path) -> str:
    suffix = path.suffix.lower()
    if suffix == ".pcdyn" or is_saved_model(path):
        return "model"
    if suffix in TEXT_SUFFIXES:
        from pcdyn.io.events.text import holds_events

        return "events" if holds_events(path) else "response"
    if suffix == ".dat":  # Prophesee's binary format shares this suffix with text tables.
        with path.open("rb") as file:
            start = file.read(4096)
        return "events" if b"\0" in start and not start.startswith(BOM_UTF16) else "response"
    return "events" if suffix in SUFFIXES else "response"


def _describe_events(files: list[Path], options: dict[str, Any]) -> dict[str, Any]:
    formats, summaries = set(), []
    for file in files:
        recording = read_events(file, **options)
        formats.add(recording.format)
        summaries.append(recording.summary())

    def common(values: list[Any]) -> Any:
        return values[0] if len(values) == len(files) and len(set(values)) == 1 else None

    totals = {"events": sum, "on_events": sum, "first_us": min, "width": common, "height": common}
    found = {"kind": "events", "format": ", ".join(sorted(formats)), "files": len(files)}
    for key in summaries[0]:
        values = [summary[key] for summary in summaries if summary[key] is not None]
        found[key] = totals.get(key, max)(values) if values else None
    return found
