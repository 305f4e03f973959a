"""How an option selects columns, channels or sweeps: by name, by pattern or by number."""

from collections.abc import Container, Sequence
from fnmatch import fnmatchcase
from typing import LiteralString

from pcdyn.core.errors import InputError, option_error
from pcdyn.core.labels import folded
from pcdyn.io.reading import shorten

Choice = str | int | Sequence[str | int]
"""A name, a pattern or a number. Several go in a list, or in text with commas."""

MAX_LISTED = 12
"""The most names that a message shows."""

# Glob patterns for what may follow a name, so that "vm" finds "Vm (mV)", or else "Vm_mV".
_BRACKETED_UNIT = "[ _][([]*"
_ANY_UNIT = "[ _/(]*"


def choose(choice: Choice, names: Sequence[str], option: LiteralString) -> list[int]:
    """The positions among `names` that a choice selects. `option` names it in an error."""
    if isinstance(choice, list | tuple | range) and len(choice) > 0:
        positions = []
        for part in choice:
            positions += choose(part, names, option)
        return list(dict.fromkeys(positions))

    positions = find(choice, names)
    if positions:
        return positions
    # Text is split only after it has failed as a whole, because a name may have a comma.
    if "," in str(choice):
        return choose(str(choice).split(","), names, option)
    raise option_error(option + "{!r} names none of these, or several: {}.", choice, listing(names))


def choose_one(choice: Choice, names: Sequence[str], option: LiteralString) -> int:
    """As `choose`, for an option that takes a single name."""
    positions = choose(choice, names, option)
    if len(positions) > 1:
        raise option_error(
            option + "{!r} matches several. Give a number: {}.", choice, listing(names)
        )
    return positions[0]


def find(choice: Choice, names: Sequence[str]) -> list[int]:
    """The positions that one name, pattern or number from 1 selects, if any."""
    # The exact spelling comes first, since a name may have a twin in another letter case.
    if choice in names:
        return [n for n, name in enumerate(names) if name == choice]

    wanted = _as_typed(str(choice))
    typed_names = [_as_typed(name) for name in names]
    if isinstance(choice, str) and wanted in typed_names:
        return [n for n, name in enumerate(typed_names) if name == wanted]

    if wanted.isdecimal() and 1 <= int(wanted) <= len(names):
        return [int(wanted) - 1]

    may_match_several = "*" in wanted
    for pattern in (wanted, wanted + _BRACKETED_UNIT, wanted + _ANY_UNIT):
        matches = [n for n, name in enumerate(typed_names) if fnmatchcase(name, pattern)]
        if len(matches) == 1 or (matches and may_match_several):
            return matches
    return []


def _as_typed(name: str) -> str:
    """A name without its letter case, and with the u that people type for µ."""
    return folded(name).replace("μ", "u")


def listing(names: Sequence[str], numbered: bool = True) -> str:
    """Names for a message, with the numbers by which they can be chosen."""
    entries = [repr(shorten(name)) for name in names[:MAX_LISTED]]
    if numbered:
        entries = [f"{number}: {entry}" for number, entry in enumerate(entries, 1)]
    if len(names) > MAX_LISTED:
        entries.append("…")
    return ", ".join(entries)


def numbers_among(choice: Choice, known: Container[int]) -> list[int]:
    """The distinct numbers of a list or of text such as "0,2". Empty if any is not `known`."""
    parts = choice if isinstance(choice, list | tuple | range) else str(choice).split(",")
    if not all(str(part).strip().isdecimal() and int(part) in known for part in parts):
        return []
    return list(dict.fromkeys(int(part) for part in parts))


def choose_sweeps(sweep: Choice | None, count: int) -> list[int]:
    """The positions, from 0, that `sweep` selects among `count` sweeps."""
    if sweep is None or sweep == "all":
        return list(range(count))
    positions = numbers_among(sweep, range(count))
    if not positions:
        raise option_error("sweep= must be from 0 to {}, or 'all', but got {!r}.", count - 1, sweep)
    return positions


def different_stimuli(count: int, has_numbers: bool = False) -> InputError:
    """The error for `count` sweeps with different stimuli, from which none was chosen."""
    by_number = ", or with sweep_number=" if has_numbers else ""
    return option_error(
        "Its {} sweeps have different stimuli. Choose one with sweep=N, from 0 to {}"
        + by_number
        + ', or take them together with sweep="all".',
        count,
        count - 1,
    )


def split_choice(choice: Choice, names: Sequence[str]) -> list[Choice]:
    """The items of a list, or of text such as "Fz,Cz". One of `names` may itself have a comma."""
    if isinstance(choice, list | tuple | range) and len(choice) > 0:
        return [part for item in choice for part in split_choice(item, names)]
    if not isinstance(choice, str):
        return [choice]
    if any(folded(choice) == folded(name) for name in names):
        return [choice.strip()]
    return [part.strip() for part in choice.split(",")]
