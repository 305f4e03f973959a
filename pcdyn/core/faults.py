"""Failures that are found inside compiled code, and raised outside it.

Compiled code returns a `Diagnosis` beside its result. Called eagerly, that becomes an ordinary
exception that quotes the offending values. Under the caller's own `jit` or `vmap` it becomes a
run-time error with the same cause and remedy.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from pcdyn.core.errors import SimulationError
from pcdyn.core.internals import is_tracer

T = TypeVar("T")
_MAX_VALUES = 2
_COLLECTION: ContextVar[list["Diagnosis"] | None] = ContextVar("faults", default=None)


def is_traced(*trees: object) -> bool:
    """Whether any leaf is being traced, so that Python cannot look at its value."""
    return any(is_tracer(leaf) for leaf in jax.tree.leaves(trees))


def is_staged(*trees: object) -> bool:
    """Whether any leaf is traced for more than a derivative, as under `jit` or `vmap`."""
    if not is_traced(leaves := jax.tree.leaves(trees)):
        return False
    return is_traced(jax.lax.stop_gradient(list(filter(is_traced, leaves))))


@dataclass(frozen=True)
class Fault:
    """Something that may have gone wrong.

    The message reads "cause (detail). remedy". `detail` is a format string for up to two scalar
    `values`, and is left out under the caller's `jit`.
    """

    occurred: ArrayLike
    cause: str
    remedy: str
    detail: str = ""
    values: tuple[ArrayLike, ...] = ()
    error: type[Exception] = SimulationError


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Diagnosis:
    """The first of several faults that occurred, or -1, and the values that it quotes."""

    index: Int[Array, ""]
    values: Float[Array, " values"]
    messages: tuple[tuple[str, str, str, type[Exception]], ...] = eqx.field(static=True)

    def enforce(self, result: T) -> T:
        """Return `result`, or raise the fault."""
        if (collection := _COLLECTION.get()) is not None:
            collection.append(self)
            return result
        if is_traced(self.index):
            texts = [f"{cause}. {remedy}" for cause, _, remedy, _ in self.messages] or [""]
            return eqx.branched_error_if(result, self.index >= 0, jnp.maximum(self.index, 0), texts)
        if (index := int(self.index)) < 0:
            return result
        cause, detail, remedy, error = self.messages[index]
        detail = f" ({detail.format(*np.asarray(self.values).tolist())})" if detail else ""
        raise error(f"{cause}{detail}. {remedy}")


def diagnose(faults: Sequence[Fault]) -> Diagnosis:
    """Find the first fault that occurred. List causes before their consequences."""
    first, values = jnp.int32(-1), [jnp.zeros(())] * _MAX_VALUES
    for index, fault in reversed(list(enumerate(faults))):
        first = jnp.where(occurred := jnp.any(fault.occurred), index, first)
        for place, value in enumerate(jax.lax.stop_gradient(fault.values)):
            values[place] = jnp.where(occurred, value, values[place])
    messages = tuple((f.cause, f.detail, f.remedy, f.error) for f in faults)
    return Diagnosis(first, jnp.stack(values), messages)


@contextmanager
def collected() -> Iterator[list[Diagnosis]]:
    """Gather diagnoses without raising them, for a caller that can recover, as an optimiser can."""
    token = _COLLECTION.set(collection := [])
    try:
        yield collection
    finally:
        _COLLECTION.reset(token)
