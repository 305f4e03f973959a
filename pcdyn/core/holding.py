"""Refuses a model that runs another one inside it, and leaves out that one's delays or noise.

The outer model is the *holder*. A solver asks only that one for its `lags` and its `diffusion`. An
inner one may be reached through a field, a closure or a global, so no search finds it. Instead the
holder's equations are traced inside `holding`, and the inner model reports each use of itself,
through the other public functions here. A hierarchy calls those itself, and `add_reports` makes a
user's model do so.
"""

import functools
import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import jax

from pcdyn.core.errors import InputError
from pcdyn.core.own_code import is_from_library

LayerNames = tuple[str, ...]
Identity = tuple[int, ...]


def _is_model(node: Any) -> bool:
    """Whether this is an `AbstractModel`. This module cannot import it, as it imports this."""
    return hasattr(type(node), "reports_use")


@dataclass
class _Holder:
    """The outermost model, and what it has run so far.

    Attributes:
        model: A continuous model, a circuit or a modulator.
        noisy_models: The noisy inner models whose vector field it has used, by the names of their
            noisy layers. A user's model counts as one layer, with the name of its class.
        running: The classes of the users' inner models whose vector field is under way.
    """

    model: Any
    noisy_models: dict[LayerNames, set[Identity]] = field(default_factory=lambda: defaultdict(set))
    running: list[type] = field(default_factory=list)

    @property
    def has_lags(self) -> bool:
        return _is_model(self.model) and bool(self.model.lags())

    @property
    def has_noise(self) -> bool:
        return _is_model(self.model) and self.model.is_stochastic


_HOLDER: ContextVar[_Holder | None] = ContextVar("holder", default=None)
_DIFFUSION_CALLS: ContextVar[Counter[LayerNames] | None] = ContextVar("diffusions", default=None)


@contextmanager
def holding(model: Any) -> Iterator[None]:
    """Trace the equations of `model` in here, so that any model that they use is checked."""
    holder = _Holder(model)
    if not holder.has_noise:
        _refuse_noisy_fields(model)
    token = _HOLDER.set(holder)
    try:
        yield
    finally:
        _HOLDER.reset(token)


def require_past(lags: Iterable[str], drive: Any) -> None:
    """Refuse a drive that lacks any of the earlier moments that a model reads."""
    past = getattr(drive, "past", {})  # Only a `Recalled` drive has one.
    missing = [name for name in lags if name not in past]
    if missing:
        layer = missing[0].partition(".")[0]
        raise _lost_delay_error(layer)


def report_energy(delayed: LayerNames, heated: LayerNames) -> None:
    """Check a use of the energy of a hierarchy, given its layers with a delay or a temperature."""
    holder = _HOLDER.get()
    if holder is None:
        return
    if delayed and not holder.has_lags:
        raise _lost_delay_error(delayed[0])
    if heated and not holder.has_noise:
        raise _lost_noise_error(holder.model, heated[0])


def report_motion(model: Any, noises: Mapping[str, Any]) -> None:
    """Check a use of a model's vector field, given what sets the noise of each noisy layer."""
    holder = _HOLDER.get()
    if holder is None or holder.model is model:
        return
    if model.is_stochastic and not holder.has_noise:
        source = next(iter(noises), type(model).__name__)
        raise _lost_noise_error(holder.model, source)
    if not noises:
        return

    # The holder has noise, but that may be its own or another model's, so its `diffusion` must call
    # this one's. It may change a hierarchy before each use, so the two calls are matched by the
    # names of the layers. Hierarchies with the same names are told apart by their arrays, and each
    # needs a call of its own.
    names = tuple(noises)
    identity = tuple(map(id, noises.values()))
    holder.noisy_models[names].add(identity)
    if len(holder.noisy_models[names]) > _count_diffusion_calls(holder)[names]:
        raise _lost_noise_error(holder.model, names[0])


def report_diffusion(noises: Mapping[str, Any]) -> None:
    """Note that a model was asked for its noise."""
    calls = _DIFFUSION_CALLS.get()
    if calls is not None:
        calls[tuple(noises)] += 1


def add_reports(cls: type) -> None:
    """Make the vector field and the diffusion of a user's class of models report their use."""
    wrappers = {"vector_field": _reporting_motion, "diffusion": _reporting_diffusion}
    for name, wrap in wrappers.items():
        method = inspect.getattr_static(cls, name)
        is_users = inspect.isfunction(method) and not is_from_library(method)
        if is_users and not hasattr(method, "is_reporting"):  # A parent's may be wrapped already.
            wrapper: Any = functools.wraps(method)(wrap(method))
            wrapper.is_reporting = True
            setattr(cls, name, wrapper)


def _reporting_motion(vector_field: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        holder = _HOLDER.get()
        # A model that calls `super()`, or a changed copy of itself, does not hold another.
        if holder is None or type(self) in (type(holder.model), *holder.running):
            return vector_field(self, *args, **kwargs)

        _require_own_past(self, [*args, *kwargs.values()])
        if self.is_stochastic:
            report_motion(self, {type(self).__name__: self})
        holder.running.append(type(self))
        try:
            return vector_field(self, *args, **kwargs)
        finally:
            holder.running.pop()

    return wrapper


def _reporting_diffusion(diffusion: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        report_diffusion({type(self).__name__: self})
        return diffusion(self, *args, **kwargs)

    return wrapper


def _require_own_past(model: Any, arguments: list[Any]) -> None:
    """`require_past` for a user's model, whose drive is one of the arguments of its method."""
    past = {name for argument in arguments for name in getattr(argument, "past", {})}
    if not past.issuperset(model.lags()):
        name = type(model).__name__
        if _is_in_circuit():
            raise InputError(
                f"The delay of {name} would be lost, because a circuit keeps no past for a model "
                "inside its parts. Leave the delay out, or put it in a Projection."
            )
        raise InputError(
            f"The delay of {name} would be lost, because another model runs it without its past. "
            f"Give that model a lags() that returns {name}'s, and pass its drive on whole."
        )


def _count_diffusion_calls(holder: _Holder) -> Counter[LayerNames]:
    """How often the holder's `diffusion` asks each inner model for its own."""
    calls: Counter[LayerNames] = Counter()
    token = _DIFFUSION_CALLS.set(calls)
    try:
        holder.model.diffusion()
    finally:
        _DIFFUSION_CALLS.reset(token)
    return calls


def _refuse_noisy_fields(model: Any) -> None:
    """Seek users' noisy models among the fields, since they report only their vector field."""

    def is_held(node: Any) -> bool:
        return node is not model and _is_model(node)

    for node in jax.tree.leaves(model, is_leaf=is_held):
        if is_held(node) and node.is_stochastic and not node.reports_use:
            raise _lost_noise_error(model, type(node).__name__)


def _is_in_circuit() -> bool:
    """Whether the holder is a circuit or a part of one, which cannot be given `lags`."""
    holder = _HOLDER.get()
    return holder is not None and not _is_model(holder.model)


def _lost_delay_error(layer: str) -> InputError:
    if _is_in_circuit():
        return InputError(
            f"The delay of {layer} would be lost, because a circuit keeps no past for a hierarchy "
            "inside its parts. Use error_time, or hierarchy.instantaneous(), which has no delays."
        )
    return InputError(
        f"The delay of {layer} would be lost, because its hierarchy is run without its past, as "
        "inside a model of your own. Give that model a lags() that returns the hierarchy's, and "
        "pass its drive on whole. Or use hierarchy.instantaneous(), which has no delays."
    )


def _lost_noise_error(holder: Any, source: str) -> InputError:
    name = type(holder).__name__
    if not _is_model(holder):
        return InputError(
            f"{name} would lose the temperature or other noise of {source}, because the equations "
            "of a circuit's parts have no noise. Leave it out, as hierarchy.instantaneous() does, "
            "and give the circuit Noise as an input."
        )
    return InputError(
        f"{name} would lose the temperature or other noise of {source}, which it runs. Give "
        f"{name} a diffusion() that calls the inner model's. Or leave the noise out, as "
        "hierarchy.instantaneous() does."
    )
