"""The usual spelling of a unit that a header gives in capitals: "mV" for "MV".

Capitals hide the difference between milli and mega, and between seconds and siemens. In recordings
from neurons only one reading is plausible for most units. For the rest, the column's name may
settle it. A unit that stays in doubt is left as it is written.
"""

# These are the only plausible readings of their capitals: nobody records megavolts or petaamperes.
# "MHZ" and "MM" are missing, because mHz and MHz both occur, and so do mm and mM.
_USUAL_UNITS = (
    *("mV", "uV", "µV", "nV"),
    *("mA", "uA", "µA", "nA", "pA", "fA"),
    *("nS", "pS"),
    *("uF", "µF", "nF", "pF", "fF"),
    *("Ohm", "kOhm", "MOhm", "GOhm", "kΩ"),
    *("Hz", "kHz", "spikes"),
    *("fT", "pT"),
    *("cm", "cm2", "cm²", "deg", "dB", "a.u."),
)
_TIME_UNITS = ("s", "ms", "us", "µs", "ns", "ps", "sec", "min")

# Each of these words in a column's name says what it measures, and so which units it may have.
_UNITS_BY_WORD = {
    **dict.fromkeys(("conductance", "g"), ("mS", "uS", "µS")),
    **dict.fromkeys(("time", "latency", "interval", "duration", "lifetime"), _TIME_UNITS),
    **dict.fromkeys(("pressure", "sound"), ("Pa", "kPa")),
}


def usual_spelling(unit: str, words: list[str]) -> str:
    """A unit such as "PA" or "MV/MS" in its usual letter case.

    Args:
        unit: The unit, in capitals.
        words: The words of the column's name, in lower case.
    """
    named_units = [each for word in words for each in _UNITS_BY_WORD.get(word, ())]
    numerator, *denominators = unit.split("/")

    parts = [_first_match(numerator, [*named_units, *_USUAL_UNITS])]
    for denominator in denominators:
        # What follows a slash is a time, as in "spikes/s", and not a conductance.
        parts.append(_first_match(denominator, [*_TIME_UNITS, *_USUAL_UNITS]))
    return "/".join(parts)


def _first_match(capitals: str, spellings: list[str]) -> str:
    """The first of the spellings that has these capitals, or else the capitals themselves."""
    for spelling in spellings:
        if spelling.upper() == capitals.upper():  # Some programs leave a µ as it is.
            return spelling
    return capitals
