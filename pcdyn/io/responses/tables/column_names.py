"""What a column's name says: its role, its unit, and whether it is one of several trials."""

import re
from typing import Literal

from pcdyn.core.errors import option_error
from pcdyn.io.reading import SECONDS, seconds_per, shorten
from pcdyn.io.responses.channel_names import BRACKETS_AT_END, is_electrode, split_name
from pcdyn.io.responses.tables.capital_units import usual_spelling

Role = Literal["time", "stimulus", "response"]

_WORDS_BY_ROLE: dict[Role, tuple[str, ...]] = {
    "time": ("time", "times", "timestamp", "timestamps", "seconds"),
    "stimulus": ("stimulus", "stim", "input", "command", "cmd"),
    "response": ("response", "resp", "output", "trial", "sweep", "trace"),
}
_COUNTER = r"[ _]?(id|index|number|no\.?|#)?"
_TRIAL_LABEL = re.compile("(trial|sweep|repeat)" + _COUNTER, re.IGNORECASE)
_EPOCH_LABEL = re.compile("epoch" + _COUNTER, re.IGNORECASE)

_WORD = re.compile(r"[^\W\d_]+")
# The place between the words of "TimeMs". It takes two small letters, so that "mV" stays whole.
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z]{2})(?=[A-Z])")

_SI_UNIT = re.compile(r"[yzafpnuµμmckMG]?(?:V|A|S|Hz|Ohm)")
# The space in "Vm (m V)", between a prefix and its unit.
_SPACE_INSIDE_UNIT = re.compile(r"(?<=[ (\[][pnuµmkPNUMK]) (?=[VAS][)\]]?$)")
# Sodium's current, conductance or reversal potential. "I_NA" may stand for I_Na as well as I_nA.
_SODIUM = re.compile(r"[IGE][\s_]NA")


def role_of(name: str) -> Role | None:
    """The role that the first telling word of a name gives its column, if any."""
    words = _words(name)
    # A lone t is the time, as in "t in ms", but "T7" is an electrode.
    if words[:1] == ["t"] and set(words[1:]) <= {"in", *SECONDS} and not _has_digit(name):
        return "time"
    for word in words:
        for role, telling_words in _WORDS_BY_ROLE.items():
            if word in telling_words:
                return role
    return None


def is_trial_label(name: str) -> bool:
    """Whether a column says which trial each row belongs to, as "trial" or "sweep_id" does."""
    return _TRIAL_LABEL.fullmatch(name) is not None


def is_epoch_label(name: str) -> bool:
    """Whether a column says the same in the words of EEG, as in the tables that MNE exports."""
    return _EPOCH_LABEL.fullmatch(name) is not None


def are_channels(names: list[str]) -> bool:
    """Whether names are plainly those of like channels or their trials, and none a stimulus's."""
    channels = [split_name(name).channel for name in names]
    are_electrodes = bool(channels) and all(is_electrode(channel) for channel in channels)
    return are_electrodes or are_repeats(channels)


def are_repeats(names: list[str]) -> bool:
    """Whether names differ only by a number, as trials do, and a mean and its error do not."""
    stems = {tuple(_words(name)) for name in names}
    # "column 2" and "column 3" are what a table without a header gets, and say nothing.
    are_unnamed = len(names) > 1 and stems == {("column",)}
    return len(stems) == 1 and not are_unnamed


def unit_of(name: str) -> str:
    """The unit in a name such as "Vm (mV)", "Vm / mV" or "rate_spikes_per_s", or "".

    A name in capitals gives its unit's usual spelling, so "VM (MV)" gives "mV" too.
    """
    name = _SPACE_INSIDE_UNIT.sub("", name)
    is_in_capitals = name.replace("µ", "").isupper()  # Some programs leave a µ as it is.

    def spelt(unit: str) -> str:
        return usual_spelling(unit, _words(name)) if is_in_capitals else unit

    bracketed = BRACKETS_AT_END.search(name)
    if bracketed:
        return spelt(bracketed[1].strip())

    words = re.split(r"[\s_/]+", name)
    if len(words) > 3 and words[-2].lower() == "per":
        return spelt(f"{words[-3]}/{words[-1]}")
    last_word = spelt(words[-1])
    if len(words) > 1 and _SI_UNIT.fullmatch(last_word) and not _SODIUM.fullmatch(name):
        return last_word
    return ""


def seconds_per_unit(name: str, time_unit: str | None) -> float:
    """The length of a time column's unit: that of `time_unit`, or else the one in its name."""
    if time_unit is not None:
        return seconds_per(time_unit)

    stated = {SECONDS[word] for word in _words(name) if word in SECONDS}
    # A number beside the unit, as in "time (10 ms)", may be a scale.
    if len(stated) != 1 or _has_digit(name):
        raise option_error(
            "The name of column {!r} does not settle the unit of time. "
            'Give time_unit="s" or time_unit="ms".',
            shorten(name),
        )
    return stated.pop()


def _words(name: str) -> list[str]:
    """The runs of letters in a name, in lower case."""
    return _WORD.findall(_CAMEL_CASE_BOUNDARY.sub(" ", name).lower())


def _has_digit(name: str) -> bool:
    return re.search(r"\d", name) is not None
