"""The filters in FieldTrip's `cfg`, which holds the settings of every step that made the data."""

from typing import Any, NamedTuple

import numpy as np

from pcdyn.io.filters import HighPass, Kind, LowPass
from pcdyn.io.responses.stated_filters import FilterChain, StatedFilter, UninterpretedFilter


class _FilterSettings(NamedTuple):
    """One of FieldTrip's filters.

    Attributes:
        prefix: How its settings begin, as "lp" does in `cfg.lpfilter` and `cfg.lpfreq`.
        bands: What it is made of, in the order of their cutoffs.
        default_order: FieldTrip's default for a Butterworth design.
    """

    prefix: str
    bands: tuple[type[LowPass] | type[HighPass], ...]
    default_order: int


_FILTERS = (
    _FilterSettings("lp", (LowPass,), default_order=6),
    _FilterSettings("hp", (HighPass,), default_order=6),
    _FilterSettings("bp", (HighPass, LowPass), default_order=4),
)
_KINDS_BY_DIRECTION: dict[str, Kind] = {"twopass": "butterworth", "onepass": "causal"}
_OTHER_FILTERS = ("bsfilter", "dftfilter", "medianfilter", "boxcar", "conv")
# A band-pass is a high-pass followed by a low-pass only where its edges are far apart.
_MIN_BAND_RATIO = 10


def filters_in_cfg(cfg: Any) -> FilterChain:
    """The filters in a `cfg`, and in those of the steps before it."""
    if isinstance(cfg, list):  # Data from several sources were appended or averaged.
        chains = {filters_in_cfg(source) for source in cfg}
        if len(chains) > 1:
            return (UninterpretedFilter("the data that were joined had different filters"),)
        return chains.pop() if chains else ()
    if not isinstance(cfg, dict):
        return ()

    # Other fields, such as artfctdef, hold filters that served only to find artefacts.
    filters = [*filters_in_cfg(cfg.get("previous")), *filters_in_cfg(cfg.get("preproc"))]
    for settings in _FILTERS:
        if _setting(cfg, f"{settings.prefix}filter", "no") == "yes":
            filters += _read_filter(cfg, settings)
    for name in _OTHER_FILTERS:
        if str(_setting(cfg, name, "no")) != "no":
            filters.append(UninterpretedFilter(f"cfg.{name}", needs_highpass=False))
    return tuple(filters)


def _read_filter(cfg: dict[str, Any], settings: _FilterSettings) -> list[StatedFilter]:
    """A filter that was on. It is interpreted only if it is certain to be a plain Butterworth."""
    prefix, bands, default_order = settings
    design = _setting(cfg, f"{prefix}filttype", "but")
    kind = _KINDS_BY_DIRECTION.get(_setting(cfg, f"{prefix}filtdir", "twopass"))
    order = int(_setting(cfg, f"{prefix}filtord", default_order))
    cutoffs = sorted(np.ravel(_setting(cfg, f"{prefix}freq", [])).astype(float).tolist())

    is_narrow = len(cutoffs) == 2 and cutoffs[1] < _MIN_BAND_RATIO * cutoffs[0]
    # With this setting, FieldTrip changes the order of a filter that would be unstable.
    may_be_altered = _setting(cfg, f"{prefix}instabilityfix", "no") != "no"
    is_butterworth = design == "but" and len(cutoffs) == len(bands)
    if is_butterworth and kind is not None and not is_narrow and not may_be_altered:
        return [band(cutoff, kind, order) for band, cutoff in zip(bands, cutoffs, strict=True)]

    description = f"cfg.{prefix}filter of type {design!r} at {cutoffs} Hz"
    return [
        UninterpretedFilter(
            description, needs_lowpass=LowPass in bands, needs_highpass=HighPass in bands
        )
    ]


def _setting(cfg: dict[str, Any], name: str, default: Any) -> Any:
    """As in FieldTrip, an empty setting takes its default."""
    value = cfg.get(name)
    return default if value is None or np.size(value) == 0 else value
