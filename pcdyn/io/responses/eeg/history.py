"""The filters among the MATLAB commands that EEGLAB and ERPLAB keep as a set's history.

Only ERPLAB's Butterworth filter is interpreted. Any other is merely noticed, and the user is asked.
"""

import re
from typing import Any

import numpy as np

from pcdyn.io.filters import HighPass, LowPass
from pcdyn.io.responses.stated_filters import Stated, Unread

_NAME = r"\w*(?:filt|_fir[wpml]|smooth|cleanline|zapline|clean_(?:drifts|rawdata|artifacts))\w*"
_COMMAND = re.compile(rf"(?<![^\s=;,]){_NAME}\s*\([^)]*\)?", re.IGNORECASE)
_ERPLAB = re.compile(
    r"pop_(?:filterp|basicfilter)\(\s*\w+\s*,[\s\[]*(\d+)(?::(\d+|\w+\.nb?chan))?[\s\]]*,\s*'"
)
_OPTION = re.compile(r"'(\w+)'\s*,\s*'?\[?\s*([\w. ]+)")

# Words by which a command shows that it leaves one end of the spectrum alone.
_NO_HIGHPASS = re.compile(
    r"'lowpass'|notch|bandstop|smooth|line\w*\(|^[^(]*\(\s*\w+\s*,\s*(\[\s*\]|0)\s*,"
    r"|^(?!.*'locutoff',\s*0*\.?0*[1-9]).*'hicutoff'"
)
_NO_LOWPASS = re.compile(r"^clean_drifts|'highpass'|^(?!.*'hicutoff').*'locutoff'")


def filters_in(struct: dict[str, Any], picks: list[int]) -> Stated:
    """The filters that an EEG or ERP structure records for the channels at some positions."""
    history = " ".join(map(str, np.ravel(struct.get("history", ""))))
    commands = [" ".join(x.replace("...", " ").split()) for x in _COMMAND.findall(history)]
    found = []
    for command in commands:
        if not re.search(r"(?i)'highpass',\s*'off'", command):
            found += _butterworth(command, picks) or [_unread(command)]
    # ERPLAB marks an average that it filtered, even where a script turned the history off.
    if np.any(struct.get("isfilt", 0)) and not any("erp" in x.lower() for x in commands):
        found.append(Unread("ERP.isfilt is set, with no command in the history"))
    return tuple(found)


def _butterworth(command: str, picks: list[int]) -> list[LowPass | HighPass]:
    """The filters of a command, if it is ERPLAB's Butterworth on a range with these channels."""
    call = _ERPLAB.match(command)
    options = dict(_OPTION.findall(command))
    if call is None or options.get("Design") != "butter":
        return []
    first = int(call[1])
    last = call[2] or call[1]
    if min(picks) + 1 < first or (last.isdecimal() and max(picks) + 1 > int(last)):
        return []

    sides = {"lowpass": [LowPass], "highpass": [HighPass], "bandpass": [HighPass, LowPass]}
    try:
        order = int(options.get("Order", 2)) // 2  # ERPLAB counts both passes.
        cutoffs = sorted(map(float, options["Cutoff"].split()))
        pairs = zip(sides[options["Filter"]], cutoffs, strict=True)
        return [side(cutoff, "butterworth", order) for side, cutoff in pairs]
    except (KeyError, ValueError):  # A notch, say, or a variable in place of a number.
        return []


def _unread(command: str) -> Unread:
    words = command.lower()
    needs_lowpass = not _NO_LOWPASS.search(words)
    needs_highpass = not needs_lowpass or not _NO_HIGHPASS.search(words)
    return Unread(command, needs_lowpass, needs_highpass)
