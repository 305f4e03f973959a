"""What the name of a column or a series says of its channel, and of its trial."""

import re
from typing import NamedTuple

BRACKETS_AT_END = re.compile(r"[(\[（]([^()\[\]]*)[)\]）]$")

_TRIAL_NUMBER = re.compile(
    r"""
    (?<![^\W\d_])                                       # the start of a word
    (trial|sweep|epoch|trace|repeat|repetition|rep)s?
    [\s_.#-]* (no\.?\s*)?
    (?P<number>\d+)
    """,
    re.IGNORECASE | re.VERBOSE,
)
# The 10-20 system and its extensions, without I1 and I2, which may be currents.
_ELECTRODE = re.compile(
    r"(EEG[ _]?)?((Fp|AF|F|FT|FC|T|C|TP|CP|P|PO|O|A|M)(z|\d\d?h?)|Iz|Nz)([ _][uµμm]?V)?",
    re.IGNORECASE,
)


class NameParts(NamedTuple):
    """The parts of a name such as "Fz trial 2 (µV)", which are Fz and 2. Either may be empty."""

    channel: str
    trial: str


def split_name(name: str) -> NameParts:
    """The channel and the trial that a name stands for."""
    number = _TRIAL_NUMBER.search(name)
    if number is None:
        return NameParts(without_unit(name), trial="")
    rest = name[: number.start()] + name[number.end() :]
    channel = BRACKETS_AT_END.sub("", rest).strip(" _-.,:/()[]")
    return NameParts(channel, trial=number["number"])


def without_unit(name: str) -> str:
    """A name without the unit in brackets at its end, unless that is all of it."""
    return BRACKETS_AT_END.sub("", name).rstrip(" _") or name


def is_electrode(channel: str) -> bool:
    """Whether a channel has the standard name of a place on the scalp, such as Cz or PO7."""
    return _ELECTRODE.fullmatch(channel) is not None
