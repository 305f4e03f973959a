"""What a file says of the filters that a response went through, and what the user must add."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from pcdyn.core.errors import Message, option_error
from pcdyn.io.filters import HighPass, LowPass
from pcdyn.io.reading import shorten
from pcdyn.io.responses.options import Options

# A filter whose cutoff is this many times further out changes little of what another one passes.
_MIN_CUTOFF_RATIO = 3
_MAX_DESCRIPTION_LENGTH = 120

_Filter = TypeVar("_Filter", LowPass, HighPass)
# As `Message`s, the command line rewords these into its own flags.
_OPTION_NAMES = {LowPass: Message("lowpass="), HighPass: Message("highpass=")}


@dataclass(frozen=True)
class UninterpretedFilter:
    """A filter that a file records, and that pcdyn does not interpret.

    Attributes:
        description: What the file says of it.
        needs_lowpass: Whether the user must say which low-pass to model.
        needs_highpass: Likewise for the high-pass.
    """

    description: str
    needs_lowpass: bool = True
    needs_highpass: bool = True


StatedFilter = LowPass | HighPass | UninterpretedFilter
FilterChain = tuple[StatedFilter, ...]
"""All the filters that a file records for one trial."""


def filters_to_model(
    chains: Sequence[FilterChain], options: Options
) -> tuple[LowPass | None, HighPass | None]:
    """A response's filters: the user's if given, or else those stated for each of its trials."""
    chains = list(dict.fromkeys(chains))
    _require_uninterpreted_given(chains, options)

    if options.lowpass is None:
        lowpass = _common_filter(chains, LowPass)
    else:
        lowpass = LowPass.of(options.lowpass)
    if options.highpass is None:
        highpass = _common_filter(chains, HighPass)
    else:
        highpass = HighPass.of(options.highpass)
    return lowpass, highpass


def _require_uninterpreted_given(chains: Sequence[FilterChain], options: Options) -> None:
    """Refuse to drop a filter that was not interpreted, until the user has said what it was."""
    need_lowpass = []
    need_highpass = []
    for chain in chains:
        for stated in chain:
            if not isinstance(stated, UninterpretedFilter):
                continue
            description = shorten(stated.description, _MAX_DESCRIPTION_LENGTH)
            if stated.needs_lowpass and options.lowpass is None:
                need_lowpass.append(description)
            if stated.needs_highpass and options.highpass is None:
                need_highpass.append(description)

    if need_lowpass and need_highpass:
        missing_options = Message("lowpass= and highpass=")
    elif need_lowpass:
        missing_options = _OPTION_NAMES[LowPass]
    elif need_highpass:
        missing_options = _OPTION_NAMES[HighPass]
    else:
        return
    raise option_error(
        "It records a filter that pcdyn does not interpret: {}. A filter can pass for mass, so "
        "give {}. Both lowpass= and highpass= take a cutoff in Hz, or 0 for none.",
        "; ".join(dict.fromkeys(need_lowpass + need_highpass)),
        missing_options,
    )


def _common_filter(chains: Sequence[FilterChain], band: type[_Filter]) -> _Filter | None:
    """The low-pass, or the high-pass, that all trials went through."""
    distinct = list(dict.fromkeys(_narrowest_filter(chain, band) for chain in chains))
    if len(distinct) > 1:
        cutoffs = ["none" if found is None else f"{found.cutoff:g} Hz" for found in distinct]
        raise option_error(
            "The trials went through different filters: {}. Fit them apart, or give {}.",
            " and ".join(cutoffs),
            _OPTION_NAMES[band],
        )
    return distinct[0]


def _narrowest_filter(chain: FilterChain, band: type[_Filter]) -> _Filter | None:
    """Among a chain's low-passes or high-passes, the one beside which the others hardly matter."""
    filters = [stated for stated in chain if isinstance(stated, band)]
    if not filters:
        return None

    filters.sort(key=lambda stated: stated.cutoff, reverse=band is HighPass)
    if len(filters) > 1:
        cutoffs = (filters[0].cutoff, filters[1].cutoff)
        if max(cutoffs) < _MIN_CUTOFF_RATIO * min(cutoffs):
            raise option_error(
                "It was filtered at {:g} Hz and again at {:g} Hz, and pcdyn models one such "
                "filter. Give the nearest with {}.",
                *cutoffs,
                _OPTION_NAMES[band],
            )
    return filters[0]
