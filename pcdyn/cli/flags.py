"""Rewording the library's messages, so that they name flags in place of Python arguments."""

import re
from typing import Any

from pcdyn.core.errors import Message

_KEYWORD_ARGUMENT = re.compile(
    r"""
    \b (?P<name> [a-z_]+ ) =
    (?:
        True                                 # resume=True is a flag with no value.
      | "? (?P<value> \w+ | \{.*?\} ) "?     # A word, a number, or a field for str.format.
    )?                                       # The value may be left out, as in sweep=.
    """,
    re.VERBOSE,
)


def with_flags(message: Any) -> Any:
    """A `Message` with each argument as its flag, so `time_unit="ms"` becomes `--time-unit ms`.

    Only the template is reworded. The values may be a user's own text, such as a file called
    "sweep=2.csv". Anything that is not a `Message` is returned as it is.
    """
    if not isinstance(message, Message):
        return message
    template = _KEYWORD_ARGUMENT.sub(_as_flag, message.template)
    values = [with_flags(value) for value in message.values]  # One message may quote another.
    return template.format(*values)


def _as_flag(argument: re.Match[str]) -> str:
    flag = "--" + argument["name"].replace("_", "-")
    return f"{flag} {argument['value']}" if argument["value"] else flag
