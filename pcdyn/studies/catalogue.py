"""The studies that come with pcdyn. Each is imported when it is asked for."""

import pkgutil

from pcdyn.studies.study import Study
from pcdyn.support import unknown

# Where each study is declared, as "module:variable" within `protocols`.
_DEFAULT = {
    "step-response": "step_response:STEP_RESPONSE",
    "circuit-lif": "circuits:CIRCUIT_LIF",
    "circuit-izhikevich": "circuits:CIRCUIT_IZHIKEVICH",
    "column-lif": "columns:COLUMN_LIF",
    "column-segments": "columns:COLUMN_SEGMENTS",
    "column-izhikevich": "columns:COLUMN_IZHIKEVICH",
    "oriented-control": "oriented:ORIENTED_CONTROL",
    "field": "field:FIELD",
    "surprise": "surprise:SURPRISE",
    "rounding": "rounding:ROUNDING",
}
_ONLY_WHEN_NAMED = {
    "natural-tuning": "natural_tuning:NATURAL_TUNING",
    "end-stopping": "end_stopping:END_STOPPING",
    "mismatch": "mismatch:MISMATCH",
    "suppression": "suppression:SUPPRESSION",
    "field-conductance": "field_conductance:FIELD_CONDUCTANCE",
}
_ALL = _DEFAULT | _ONLY_WHEN_NAMED

DEFAULT = tuple(_DEFAULT)
"""The names of the studies that run when none is named."""


def get(name: str) -> Study:
    """The built-in study of this name."""
    if name not in _ALL:
        raise unknown("study", name, _ALL)
    return pkgutil.resolve_name(f"pcdyn.studies.protocols.{_ALL[name]}")
