"""Which parameters a fit may change, and where each lies in its one vector of values."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from pcdyn.core.errors import InputError
from pcdyn.core.parameters import Domain, domains, parameters
from pcdyn.core.paths import listed, select
from pcdyn.fitting.conditions import Condition
from pcdyn.fitting.design import Levels
from pcdyn.fitting.evaluator import Values
from pcdyn.fitting.family import FACTOR, INPUTS, Slot

Patterns = str | Iterable[str]
Places = Int[np.ndarray, "..."]
"""Positions in the vector of values."""

SCALING = "readout."
"""What the path of an observed signal's gain or offset begins with."""
_UNSCALED = {"gain": 1.0, "offset": 0.0}


class Free(NamedTuple):
    """One free parameter.

    Attributes:
        name: What it is reported as.
        paths: The parameters that take its value. Only a tied one has several.
        places: In the shape to report, which with `levels` has a first axis for their labels.
        levels: None if all conditions share it.
    """

    name: str
    paths: tuple[str, ...]
    places: Places
    levels: Levels | None

    def places_in(self, condition: int) -> Places:
        """Those of its values that a condition uses."""
        return self.places if self.levels is None else self.places[self.levels.which[condition]]

    @property
    def is_scaling(self) -> bool:
        """Whether it is a gain or an offset, which no run depends on."""
        return self.paths[0].startswith(SCALING)

    @property
    def is_of_model(self) -> bool:
        """Whether it is the model's own, and neither an input's nor a scaling."""
        return not self.paths[0].startswith((INPUTS, SCALING))


@dataclass(frozen=True)
class FreeValues:
    """All free parameters, with each value's start and the ends of its domain."""

    parameters: tuple[Free, ...]
    start: Values
    low: Values
    high: Values

    @property
    def slots(self) -> tuple[Slot, ...]:
        """Where one condition's values go in a run."""
        return tuple(Slot(free.paths, np.shape(free.places_in(0))) for free in self._of_runs)

    def places_in(self, condition: int) -> Places:
        """Those of the values that fill the slots in a condition."""
        parts = [np.ravel(free.places_in(condition)) for free in self._of_runs]
        return np.concatenate([np.zeros(0, int), *parts])

    def scaling_place(self, signal: str, kind: str, condition: int) -> int | None:
        """That of a signal's "gain" or "offset" in a condition, if it is free."""
        for free in self.parameters:
            if f"{SCALING}{signal}.{kind}" in free.paths:
                return int(free.places_in(condition))
        return None

    def by_name(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """Each parameter's part of the last axis."""
        return {free.name: np.asarray(values[..., free.places]) for free in self.parameters}

    def names_at(self, places: Places) -> tuple[str, ...]:
        """The parameters that have a value at any of these places."""
        return tuple(free.name for free in self.parameters if np.isin(free.places, places).any())

    @property
    def _of_runs(self) -> list[Free]:
        return [free for free in self.parameters if not free.is_scaling]


class _Choice(NamedTuple):
    """A free parameter that has no places yet. `shape` is that of its value in one condition."""

    paths: tuple[str, ...]
    shape: tuple[int, ...]
    levels: Levels | None = None


def free_values(
    model: Any,
    conditions: list[Condition],
    scalable: Sequence[str],
    free: Patterns,
    separate: Patterns,
    tied: Patterns,
    by: dict[str, Levels],
) -> FreeValues:
    """What `fit`'s patterns select. The signals that are `scalable` may have a gain and offset."""
    catalogue = _Catalogue(model, conditions, scalable)
    chosen: dict[str, _Choice] = {}
    for pattern, levels in [*_with_levels(free, separate, len(conditions)), *by.items()]:
        for name, choice in catalogue.matches(pattern).items():
            chosen[name] = choice._replace(levels=levels)

    for pattern in listed(tied):
        paths = tuple(choice.paths[0] for choice in catalogue.matches(pattern).values())
        twice = [path for other in chosen.values() for path in other.paths if path in paths]
        if twice:
            raise InputError(
                f"{twice[0]} is tied by {pattern!r} and also named apart. Name it once."
            )
        chosen[pattern] = _Choice(paths, shape=())

    if not chosen:
        raise InputError(
            f'Name the parameters to fit, as in free=["{next(iter(parameters(model)), "*")}"]. '
            "pcdyn.parameters(model) lists them."
        )
    return _laid_out(chosen, catalogue)


def _with_levels(free: Patterns, separate: Patterns, count: int) -> list[tuple[Any, Levels | None]]:
    """Each pattern with its levels. An input's parameters are separate wherever that can be."""
    by_condition = Levels(list(range(count)), np.arange(count))
    of_inputs = by_condition if count > 1 else None
    found = []
    for patterns, levels in (free, None), (separate, by_condition):
        for pattern in listed(patterns):
            found.append((pattern, of_inputs if str(pattern).startswith(INPUTS) else levels))
    return found


class _Catalogue:
    """Every parameter that could be free: the model's and their factors, the inputs', scalings."""

    def __init__(self, model: Any, conditions: list[Condition], scalable: Sequence[str]) -> None:
        self._of_model = parameters(model)
        self._of_inputs = [parameters({"inputs": one.inputs}) for one in conditions]
        self._domains = domains(model) | domains({"inputs": conditions[0].inputs})
        self._scalable = scalable
        # A factor must keep its parameter inside the domain, whatever the value of either.
        self._factors = {
            path + FACTOR: np.array(1.0)
            for path, domain in domains(model).items()
            if domain.low in (0, -math.inf) and domain.high == math.inf
        }
        self._domains |= dict.fromkeys(self._factors, Domain(0, strict=True))

    def matches(self, pattern: Any) -> dict[str, _Choice]:
        """Those that a pattern selects, by the name to report."""
        signal, _, kind = str(pattern).rpartition(".")
        if kind in _UNSCALED and signal in ("", *self._scalable) and pattern not in self._of_model:
            return self._scalings(pattern, [signal] if signal else self._scalable, kind)

        each = self._of_inputs if str(pattern).startswith(INPUTS) else [self._of_model]
        if str(pattern).endswith(FACTOR):  # No other pattern selects one, so "*" does not.
            each = [self._factors | self._of_model]
        found = {}
        for path in select([pattern], each[0], "parameter"):
            shape = each[0][path].shape
            if any(path not in own or own[path].shape != shape for own in each):
                raise InputError(
                    f"To fit {path}, give every condition an input that has it, in one shape."
                )
            found[path] = _Choice((path,), shape)
        return found

    def value(self, path: str, condition: int) -> np.ndarray:
        """The one that the user gave."""
        if path.startswith(SCALING):
            return np.array(_UNSCALED[path.rpartition(".")[-1]])
        known = self._of_inputs[condition] if path.startswith(INPUTS) else self._of_model
        return np.asarray((self._factors | known)[path], float)

    def domain(self, path: str) -> Domain:
        return self._domains.get(path, Domain())

    @staticmethod
    def _scalings(pattern: str, signals: Sequence[str], kind: str) -> dict[str, _Choice]:
        if not signals:
            raise InputError(f"A Readout has weights and a baseline of its own. Leave out {kind}.")
        names = [pattern] if len(signals) == 1 else [f"{signal}.{kind}" for signal in signals]
        choices = [_Choice((f"{SCALING}{signal}.{kind}",), ()) for signal in signals]
        return dict(zip(names, choices, strict=True))


def _laid_out(chosen: dict[str, _Choice], catalogue: _Catalogue) -> FreeValues:
    frees = []
    start, low, high = [], [], []
    for name, (paths, shape, levels) in chosen.items():
        # Each label starts from the value in the first condition that has it.
        firsts = [0] if levels is None else np.unique(levels.which, return_index=True)[1]
        given = [catalogue.value(paths[0], int(condition)) for condition in firsts]
        full_shape = shape if levels is None else (len(firsts), *shape)
        count = math.prod(full_shape)
        frees.append(Free(name, paths, len(start) + np.arange(count).reshape(full_shape), levels))

        start += np.ravel([value if shape else value.mean() for value in given]).tolist()
        low += [max(catalogue.domain(path).low for path in paths)] * count
        high += [min(catalogue.domain(path).high for path in paths)] * count
    return FreeValues(tuple(frees), *np.array([start, low, high], float))
