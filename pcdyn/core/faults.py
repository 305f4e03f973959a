"""Failures that are found inside compiled code, and raised outside it.

Compiled code returns a `Diagnosis` beside its result. Called eagerly, that becomes an ordinary
exception that quotes the offending values. Under the caller's own `jit` or `vmap` it becomes a
run-time error with the same cause and remedy. With ``throw=False``, it goes into the `Result`
instead: see `containment`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from pcdyn.core.errors import SimulationError
from pcdyn.core.internals import is_tracer

T = TypeVar("T")

# Every diagnosis has room for this many quoted values, since compiled code needs fixed shapes.
_MAX_VALUES = 2
_NO_FAULT = -1
_COLLECTION: ContextVar[list["Diagnosis"] | None] = ContextVar("faults", default=None)


def is_traced(*trees: object) -> bool:
    """Whether any leaf is being traced, so that Python cannot look at its value."""
    return any(is_tracer(leaf) for leaf in jax.tree.leaves(trees))


def is_staged(*trees: object) -> bool:
    """Whether any leaf is traced for more than a derivative, as under `jit` or `vmap`."""
    tracers = [leaf for leaf in jax.tree.leaves(trees) if is_tracer(leaf)]
    if not tracers:
        return False
    # Stopping the gradient of a value that is traced only for a derivative gives its number back.
    return is_traced(jax.lax.stop_gradient(tracers))


@dataclass(frozen=True)
class Fault:
    """Something that may have gone wrong.

    Its message reads "cause (detail). remedy".

    Attributes:
        occurred: Whether it did. In an array, any true entry counts.
        cause: What went wrong, without a full stop.
        remedy: What the user can do, as a sentence.
        detail: A format string for `values`. It is left out under the caller's `jit`.
        values: Up to two scalars.
        error: The class of the exception.
        is_fatal: Whether it is raised even with ``throw=False``, since no value is to blame.
    """

    occurred: ArrayLike
    cause: str
    remedy: str
    detail: str = ""
    values: tuple[ArrayLike, ...] = ()
    error: type[Exception] = SimulationError
    is_fatal: bool = False


class _Wording(NamedTuple):
    """The parts of a `Fault` that are not arrays."""

    cause: str
    detail: str
    remedy: str
    error: type[Exception]
    is_fatal: bool


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Diagnosis:
    """Which of several faults occurred, in a form that compiled code can return.

    Attributes:
        index: That of the first fault that occurred, or -1 for none.
        values: Those that its message quotes.
        messages: The wording of every fault, whether it occurred or not.
    """

    index: Int[Array, ""]
    values: Float[Array, " values"]
    messages: tuple[_Wording, ...] = eqx.field(static=True)

    @property
    def succeeded(self) -> Bool[Array, ""]:
        """Whether no fault occurred."""
        return jnp.equal(self.index, _NO_FAULT)

    def exception(self) -> Exception | None:
        """The error for the fault that occurred, if one did. Nothing may be traced."""
        index = int(self.index)
        if index == _NO_FAULT:
            return None
        message = self.messages[index]
        detail = ""
        if message.detail:
            values = np.asarray(self.values).tolist()
            detail = f" ({message.detail.format(*values)})"
        return message.error(f"{message.cause}{detail}. {message.remedy}")

    def enforce(self, result: T) -> T:
        """Return `result`, or raise the fault. Inside `collected`, the fault is only noted."""
        collection = _COLLECTION.get()
        if collection is not None:
            collection.append(self)
            return result
        if is_traced(self.index):
            return self._checked_at_run_time(result)

        exception = self.exception()
        if exception is not None:
            raise exception
        return result

    def enforce_if_fatal(self, result: T) -> T:
        """As `enforce`, but only for a fault that `is_fatal`."""
        fatal = [index for index, message in enumerate(self.messages) if message.is_fatal]
        if not fatal:
            return result
        index = jnp.where(jnp.isin(self.index, np.array(fatal)), self.index, _NO_FAULT)
        return Diagnosis(index, self.values, self.messages).enforce(result)

    def _checked_at_run_time(self, result: T) -> T:
        """`result`, such that compiled code which uses it fails if a fault occurred."""
        texts = [f"{message.cause}. {message.remedy}" for message in self.messages]
        occurred = self.index >= 0
        # equinox needs some text, and a valid index, even where nothing occurred.
        return eqx.branched_error_if(result, occurred, jnp.maximum(self.index, 0), texts or [""])


def diagnose(faults: Sequence[Fault]) -> Diagnosis:
    """Find the first fault that occurred. List causes before their consequences."""
    first = jnp.int32(_NO_FAULT)
    quoted = [jnp.zeros(())] * _MAX_VALUES
    # Backwards, so that an earlier fault overwrites a later one.
    for index, fault in reversed(list(enumerate(faults))):
        occurred = jnp.any(fault.occurred)
        first = jnp.where(occurred, index, first)
        for place, value in enumerate(jax.lax.stop_gradient(fault.values)):
            quoted[place] = jnp.where(occurred, value, quoted[place])

    messages = tuple(_Wording(x.cause, x.detail, x.remedy, x.error, x.is_fatal) for x in faults)
    return Diagnosis(first, jnp.stack(quoted), messages)


@contextmanager
def collected() -> Iterator[list[Diagnosis]]:
    """Gather diagnoses without raising them, for a caller that can recover, as an optimiser can."""
    collection: list[Diagnosis] = []
    token = _COLLECTION.set(collection)
    try:
        yield collection
    finally:
        _COLLECTION.reset(token)
