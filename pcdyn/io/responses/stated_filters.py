"""What a file says of the filters that a response went through, and what the user must add."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from pcdyn.core.errors import Message, option_error
from pcdyn.io.filters import HighPass, LowPass
from pcdyn.io.reading import shorten

# A filter whose cutoff is this many times further out changes little of what another one passes.
MIN_SEPARATION = 3

_Filter = TypeVar("_Filter", LowPass, HighPass)
_OPTIONS = {LowPass: Message("lowpass="), HighPass: Message("highpass=")}


@dataclass(frozen=True)
class Unread:
    """A filter that a file records, and that pcdyn does not interpret.

    Attributes:
        words: What the file says of it.
        needs_lowpass: Whether the user must say which low-pass to model.
        needs_highpass: Likewise for the high-pass.
    """

    words: str
    needs_lowpass: bool = True
    needs_highpass: bool = True


Stated = tuple[LowPass | HighPass | Unread, ...]
"""All the filters that a file records for one response."""


class Given(NamedTuple):
    """The user's filters. None leaves it to the file, and 0 says that there was none."""

    lowpass: float | LowPass | None = None
    highpass: float | HighPass | None = None


def settle(stated: Iterable[Stated], given: Given) -> tuple[LowPass | None, HighPass | None]:
    """The filters of a response, from those that the file states for each trial and the user's."""
    chains = list(dict.fromkeys(stated))
    _require_given([x for chain in chains for x in chain if isinstance(x, Unread)], given)

    lowpass, highpass = given
    return (
        _stated(chains, LowPass) if lowpass is None else LowPass.of(lowpass),
        _stated(chains, HighPass) if highpass is None else HighPass.of(highpass),
    )


def _require_given(unread: list[Unread], given: Given) -> None:
    """Refuse to drop a filter that was not interpreted, until the user has said what it was."""
    lows = [x for x in unread if x.needs_lowpass and given.lowpass is None]
    highs = [x for x in unread if x.needs_highpass and given.highpass is None]
    if not lows and not highs:
        return
    if lows and highs:
        needed = Message("lowpass= and highpass=")
    else:
        needed = _OPTIONS[LowPass if lows else HighPass]
    raise option_error(
        "It records a filter that pcdyn does not interpret: {}. A filter can pass for mass, so "
        "give {}. Both lowpass= and highpass= take a cutoff in Hz, or 0 for none.",
        "; ".join(dict.fromkeys(shorten(x.words, 120) for x in lows + highs)),
        needed,
    )


def _stated(chains: list[Stated], side: type[_Filter]) -> _Filter | None:
    """The low-pass, or the high-pass, that all trials went through."""
    found = list(dict.fromkeys(_dominant(chain, side) for chain in chains))
    if len(found) > 1:
        raise option_error(
            "The trials went through different filters: {}. Fit them apart, or give {}.",
            " and ".join("none" if x is None else f"{x.cutoff:g} Hz" for x in found),
            _OPTIONS[side],
        )
    return found[0]


def _dominant(chain: Stated, side: type[_Filter]) -> _Filter | None:
    """Among a chain's low-passes or high-passes, the one beside which the others hardly matter."""
    filters = [x for x in chain if isinstance(x, side)]
    filters.sort(key=lambda x: x.cutoff, reverse=side is HighPass)
    cutoffs = [x.cutoff for x in filters[:2]]
    if len(cutoffs) == 2 and max(cutoffs) < MIN_SEPARATION * min(cutoffs):
        raise option_error(
            "It was filtered at {:g} Hz and again at {:g} Hz, and pcdyn models one such filter. "
            "Give the nearest with {}.",
            *cutoffs,
            _OPTIONS[side],
        )
    return filters[0] if filters else None
