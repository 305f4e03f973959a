"""The options that commands share, and the flags that stand for the library's arguments."""

import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from pcdyn.core.errors import Message

Command = Callable[..., None]
EventFiles = Annotated[list[Path], typer.Argument(help="Event files, or folders of them.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
OutOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Write report.html and results.json here.")
]
_ARGUMENT = re.compile(r'\b(?P<name>[a-z_]+)=(?:True|"?(?P<value>\w+|\{.*?\})"?)?')


def with_flags(text: Any) -> Any:
    """Text from the library, with `time_unit="ms"` as `--time-unit ms`. Its values stay as is."""

    def flag(argument: re.Match[str]) -> str:
        return f"--{argument['name'].replace('_', '-')} {argument['value'] or ''}".rstrip()

    if not isinstance(text, Message):
        return text
    return _ARGUMENT.sub(flag, text.template).format(*map(with_flags, text.values))


def passing_on(**options: tuple[type, str, str]) -> Callable[[Command], Command]:
    """Add options, each a (type, metavar, help). A command's `**` takes those that are set."""
    added = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[kind | None, typer.Option(metavar=metavar, help=text)],
        )
        for name, (kind, metavar, text) in options.items()
    ]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def call(**values: Any) -> None:
            command(**{name: value for name, value in values.items() if value is not None})

        *own, _ = inspect.signature(command).parameters.values()
        call.__signature__ = inspect.Signature([*own, *added])  # pyright: ignore[reportAttributeAccessIssue]
        return call

    return decorate


reads_events = passing_on(
    sensor=(str, "WxH", "The sensor's size, if the file has none."),
    crop=(str, "WxH+LEFT+TOP", "Keep only the events in this window."),
    downsample=(int, "N", "After cropping, merge N x N pixels into one."),
    time_unit=(str, "UNIT", "s, ms, us or ns, for text and array files."),
    camera=(int, "N", "The camera to read, in a file with several."),
)
