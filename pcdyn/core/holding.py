"""Refuses a model that runs another one inside it, and leaves out that one's delays or noise.

A solver asks only the outermost model for its `lags` and its `diffusion`. An inner one may be
reached through a field, a closure or a global, so no search finds it. It reports itself instead,
as its equations are traced.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import jax

from pcdyn.core.errors import InputError
from pcdyn.core.model import AbstractModel, Recalled

Names = tuple[str, ...]


@dataclass
class _Holder:
    """The outermost model, and the identities of the noisy ones that it has moved so far."""

    model: Any
    moved: dict[Names, set[tuple[int, ...]]] = field(default_factory=lambda: defaultdict(set))

    @property
    def has_lags(self) -> bool:
        return isinstance(self.model, AbstractModel) and bool(self.model.lags())

    @property
    def has_noise(self) -> bool:
        return isinstance(self.model, AbstractModel) and self.model.is_stochastic


_HOLDER: ContextVar[_Holder | None] = ContextVar("holder", default=None)
_DIFFUSIONS: ContextVar[Counter[Names] | None] = ContextVar("diffusions", default=None)


@contextmanager
def holding(model: Any) -> Iterator[None]:
    """Trace the equations of `model` in here, so that any model that they use is checked."""
    holder = _Holder(model)
    if not holder.has_noise:
        _refuse_own_noisy_fields(model)
    token = _HOLDER.set(holder)
    try:
        yield
    finally:
        _HOLDER.reset(token)


def require_past(lags: Iterable[str], drive: Any) -> None:
    """Refuse a drive that lacks any of the earlier moments that a model reads."""
    past = drive.past if isinstance(drive, Recalled) else {}
    missing = [name for name in lags if name not in past]
    if missing:
        raise _dropped_delay(missing[0].partition(".")[0])


def report_energy(delayed: Names, heated: Names) -> None:
    """Check a use of the energy of a hierarchy, given its layers with a delay or a temperature."""
    holder = _HOLDER.get()
    if holder is None:
        return
    if delayed and not holder.has_lags:
        raise _dropped_delay(delayed[0])
    if heated and not holder.has_noise:
        raise _dropped_noise(holder.model, heated[0])


def report_motion(model: AbstractModel, noises: Mapping[str, Any]) -> None:
    """Check a use of a model's vector field, given what sets the noise of each noisy layer."""
    holder = _HOLDER.get()
    if holder is None or holder.model is model:
        return
    if model.is_stochastic and not holder.has_noise:
        raise _dropped_noise(holder.model, next(iter(noises), type(model).__name__))
    if not noises:
        return
    # A holder may change a hierarchy before each use, so it is known by its layers' names.
    # Several with the same names each need a call of `diffusion`.
    names = tuple(noises)
    holder.moved[names].add(tuple(map(id, noises.values())))
    if len(holder.moved[names]) > _diffusions_of(holder)[names]:
        raise _dropped_noise(holder.model, names[0])


def report_diffusion(noises: Mapping[str, Any]) -> None:
    """Note that a model was asked for its noise."""
    calls = _DIFFUSIONS.get()
    if calls is not None:
        calls[tuple(noises)] += 1


def _diffusions_of(holder: _Holder) -> Counter[Names]:
    """How often the holder's `diffusion` asks each inner model for its own."""
    calls: Counter[Names] = Counter()
    token = _DIFFUSIONS.set(calls)
    try:
        holder.model.diffusion()
    finally:
        _DIFFUSIONS.reset(token)
    return calls


def _refuse_own_noisy_fields(model: Any) -> None:
    """A user's own model does not report itself, so it is sought among the fields."""

    def is_held(node: Any) -> bool:
        return node is not model and isinstance(node, AbstractModel)

    for held in filter(is_held, jax.tree.leaves(model, is_leaf=is_held)):
        if held.is_stochastic and not held.reports_use:
            raise _dropped_noise(model, type(held).__name__)


def _dropped_delay(layer: str) -> InputError:
    return InputError(
        f"The delay of {layer} would be lost, because its hierarchy is run without its past, as "
        "inside a model of your own. Give that model a lags() that returns the hierarchy's, and "
        "pass its drive on whole. Or use hierarchy.instantaneous(), which has no delays."
    )


def _dropped_noise(holder: Any, source: str) -> InputError:
    name = type(holder).__name__
    return InputError(
        f"{name} would lose the temperature or other noise of {source}, which it runs. Give "
        f"{name} a diffusion() that calls the inner model's. Or leave the noise out, as "
        "hierarchy.instantaneous() does."
    )
