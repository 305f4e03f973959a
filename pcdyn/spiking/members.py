"""Picking out the members of a circuit by their kind."""

from collections.abc import Mapping
from typing import Any


def named(parts: Mapping[str, Any], kind: Any) -> dict[str, Any]:
    """The parts that are instances of a class, or of a union of classes, under their names."""
    return {name: part for name, part in parts.items() if isinstance(part, kind)}
