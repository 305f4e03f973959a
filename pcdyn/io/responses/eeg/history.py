"""The filters among the MATLAB commands that EEGLAB and ERPLAB keep as a set's history.

Only ERPLAB's Butterworth filter is interpreted. Any other is merely noticed, and the user is asked.
"""

import re
from typing import Any

import numpy as np

from pcdyn.io.filters import HighPass, LowPass
from pcdyn.io.responses.stated_filters import FilterChain, StatedFilter, UninterpretedFilter

# A call of a function whose name suggests a filter, up to its first closing bracket.
_FILTER_COMMAND = re.compile(
    r"""
    (?<![^\s=;,])   # It starts a statement, and is not part of a file's name.
    \w* (?: filt | _fir[wpml] | smooth | cleanline | zapline
          | clean_(?:drifts|rawdata|artifacts) ) \w*
    \s* \( [^)]* \)?
    """,
    re.IGNORECASE | re.VERBOSE,
)
# `pop_clean_rawdata` filters only through this option.
_HIGHPASS_OFF = re.compile(r"'highpass',\s*'off'", re.IGNORECASE)

# The start of ERPLAB's filter, where its channels are one number or a range such as 1:EEG.nbchan.
_ERPLAB_FILTER = re.compile(
    r"""
    pop_(?:filterp|basicfilter) \( \s* \w+ \s* ,
    [\s\[]* (?P<first>\d+) (?: : (?P<last>\d+|\w+\.nb?chan) )? [\s\]]* ,
    \s* '
    """,
    re.VERBOSE,
)
# A name and its value, as in `'Design', 'butter'` or `'Cutoff', [0.5 30]`.
_OPTION = re.compile(r"'(\w+)'\s*,\s*'?\[?\s*([\w. ]+)")
_ERPLAB_BANDS = {"lowpass": [LowPass], "highpass": [HighPass], "bandpass": [HighPass, LowPass]}
_ERPLAB_DEFAULT_ORDER = 2

# What shows that a command, in lower case, leaves one end of the spectrum alone. EEGLAB's
# 'locutoff' is the lower edge of the passband, and so the cutoff of a high-pass.
_HAS_NO_HIGHPASS = re.compile(
    r"""
    'lowpass' | notch | bandstop | smooth
    | line\w*\(                                         # cleanline or zapline
    | ^[^(]* \( \s*\w+\s* , \s*(\[\s*\]|0)\s* ,         # a lower edge of [] or 0, by position
    | ^(?!.*'locutoff',\s*0*\.?0*[1-9]) .*'hicutoff'    # an upper edge, and no lower one above 0
    """,
    re.VERBOSE,
)
_HAS_NO_LOWPASS = re.compile(
    r"""
    ^clean_drifts | 'highpass'
    | ^(?!.*'hicutoff') .*'locutoff'    # a lower edge, and no upper one
    """,
    re.VERBOSE,
)


def filters_in_history(struct: dict[str, Any], picks: list[int]) -> FilterChain:
    """The filters that an EEG or ERP structure records for the channels at some positions."""
    commands = _filter_commands(struct)
    filters: list[StatedFilter] = []
    for command in commands:
        if not _HIGHPASS_OFF.search(command):
            filters += _erplab_butterworth(command, picks) or [_uninterpreted(command)]

    # ERPLAB marks an average that it filtered, even where a script turned the history off.
    is_marked = np.any(struct.get("isfilt", 0))
    if is_marked and not any("erp" in command.lower() for command in commands):
        filters.append(UninterpretedFilter("ERP.isfilt is set, with no command in the history"))
    return tuple(filters)


def _filter_commands(struct: dict[str, Any]) -> list[str]:
    """The commands in the history that may be filters, each on one line."""
    history = " ".join(str(line) for line in np.ravel(struct.get("history", "")))
    commands = []
    for command in _FILTER_COMMAND.findall(history):
        words = command.replace("...", " ").split()  # MATLAB continues a line with three dots.
        commands.append(" ".join(words))
    return commands


def _erplab_butterworth(command: str, picks: list[int]) -> list[LowPass | HighPass]:
    """The filters of a command, if it is ERPLAB's Butterworth on a range with these channels."""
    call = _ERPLAB_FILTER.match(command)
    options = dict(_OPTION.findall(command))
    if call is None or options.get("Design") != "butter" or not _covers(call, picks):
        return []

    try:
        order = int(options.get("Order", _ERPLAB_DEFAULT_ORDER)) // 2  # It counts both passes.
        cutoffs = sorted(float(cutoff) for cutoff in options["Cutoff"].split())
        bands = _ERPLAB_BANDS[options["Filter"]]
        return [
            band(cutoff, "butterworth", order) for band, cutoff in zip(bands, cutoffs, strict=True)
        ]
    except (KeyError, ValueError):  # A notch, say, or a variable in place of a number.
        return []


def _covers(call: re.Match[str], picks: list[int]) -> bool:
    """Whether a call's range of channels, which count from 1, has all the positions in `picks`."""
    if min(picks) + 1 < int(call["first"]):
        return False
    last = call["last"] or call["first"]
    runs_to_the_end = not last.isdecimal()
    return runs_to_the_end or max(picks) + 1 <= int(last)


def _uninterpreted(command: str) -> UninterpretedFilter:
    """A command's filter, for which the user must give a low-pass, a high-pass or both."""
    if _HAS_NO_LOWPASS.search(command.lower()):
        return UninterpretedFilter(command, needs_lowpass=False)
    if _HAS_NO_HIGHPASS.search(command.lower()):
        return UninterpretedFilter(command, needs_highpass=False)
    return UninterpretedFilter(command)
