"""Straight-line Python on scalars, which Numba compiles. Each line gives a name to one expression.

The lines hold only templates, numbers, and names that are made here: no text of a user's.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import jax
import numpy as np

MAX_LINES = 4000
"""Beyond this, a stage takes Numba over half a minute to compile."""
MAX_ENTRIES = 50_000
"""The largest array. Numba does not cache a function with a table of over a megabyte."""

# A function may compute this many times as much as its results need.
_MAX_SURPLUS = 8
# With fewer entries than this, selects are quicker than a table, since they can be vectorised.
_MIN_TABLE = 5
_TYPES = {"bool": "bool_"} | {x: x for x in ["int32", "int64", "uint32", "float32", "float64"]}
# A template of only these characters is an operator, which keeps the type of floats and Booleans.
_OPERATOR_CHARACTERS = set("{01} +-*/<>=!&|^~")

Settled = Mapping[str, bool]
"""The values of some conditions, by name. What they select against is left out of the source."""
NOTHING_SETTLED: Settled = MappingProxyType({})


class UntranslatableError(Exception):
    """The function needs something that a kernel lacks."""


@dataclass(frozen=True)
class Term:
    """A scalar: its name in the lines, or its text and value if it is a known number."""

    text: str
    dtype: np.dtype
    value: Any = None

    @property
    def is_known(self) -> bool:
        return self.value is not None


def type_name(dtype: Any) -> str:
    """How the lines name a type."""
    name = str(np.dtype(dtype)) if isinstance(dtype, type) else str(dtype)
    if name not in _TYPES:
        raise UntranslatableError(f"numbers of type {name}")
    return f"np.{_TYPES[name]}"


def known(values: Any) -> np.ndarray:
    """An array of numbers as terms."""
    # A random key has no NumPy type, so it must be refused before it is converted.
    kind = type_name(values.dtype if isinstance(values, jax.Array) else np.asarray(values).dtype)
    values = np.asarray(values)
    if values.size > MAX_ENTRIES:
        raise UntranslatableError("a large array")
    terms = [Term(f"{kind}({_literal(x)})", x.dtype, x) for x in values.flat]
    return np.array(terms, object).reshape(values.shape)


def number(value: Any, dtype: Any) -> Term:
    """One number as a term."""
    return known(np.asarray(value, dtype)).item()


def _literal(value: np.generic) -> str:
    """The source for a number."""
    return repr(value.item()).replace("inf", "np.inf").replace("nan", "np.nan")


class Lines:
    """Assignments of one scalar each. An expression that comes twice is assigned once.

    Attributes:
        limit: How many lines are worth compiling.
        terms: The term for each expression.
        arguments: The terms that each line reads, by its name.
        selects: The names of the lines that choose between two terms.
    """

    def __init__(self, limit: float = MAX_LINES) -> None:
        self.limit = limit
        self.terms: dict[str, Term] = {}
        self.arguments: dict[str, tuple[Term, ...]] = {}
        self.selects: set[str] = set()
        self._tables: dict[str, str] = {}

    def add(self, template: str, dtype: Any, *args: Term) -> Term:
        """The term for an expression, which is worked out now if its arguments are known."""
        text = template.format(*(x.text for x in args))
        # Numba widens integers, and Python's numbers widen floats.
        if np.dtype(dtype).kind in "iu" or not set(template) <= _OPERATOR_CHARACTERS:
            text = f"{type_name(dtype)}({text})"
        if all(x.is_known for x in args):  # Constant folding. The text holds only numbers.
            with np.errstate(all="ignore"):
                return number(eval(text, {"np": np, "math": math, "select": np.where}), dtype)
        if text not in self.terms:
            self.check_length(len(self.terms) // _MAX_SURPLUS)
            term = Term(f"x{len(self.terms)}", np.dtype(dtype))
            self.terms[text] = term
            self.arguments[term.text] = args
        return self.terms[text]

    def select(self, condition: Term, if_true: Term, if_false: Term) -> Term:
        """One of two terms, without a branch."""
        if condition.is_known:
            return if_true if condition.value else if_false
        if if_true.text == if_false.text:
            return if_true
        chosen = self.add("select({0}, {1}, {2})", if_true.dtype, condition, if_true, if_false)
        self.selects.add(chosen.text)
        return chosen

    def pick(self, index: Term, cases: Sequence[Term]) -> Term:
        """The case with this index, or the nearest if the index is out of range."""
        last = len(cases) - 1
        if index.is_known:
            return cases[min(max(int(index.value), 0), last)]
        if index.dtype == bool:
            return self.select(index, cases[last], cases[0])
        if len(cases) >= _MIN_TABLE and all(case.is_known for case in cases):
            lookup = f"{self._table(cases)}[min(max(np.int64({{0}}), 0), {last})]"
            return self.add(lookup, cases[0].dtype, index)
        chosen = cases[0]
        for place, case in enumerate(cases[1:], 1):
            is_reached = self.add(f"{{0}} >= {place}", "bool", index)
            chosen = self.select(is_reached, case, chosen)
        return chosen

    def _table(self, entries: Sequence[Term]) -> str:
        """The name of a global array of known numbers."""
        listed = ", ".join(_literal(entry.value) for entry in entries)
        definition = f"np.array([{listed}], {type_name(entries[0].dtype)})"
        return self._tables.setdefault(definition, f"table{len(self._tables)}")

    def tables(self) -> list[str]:
        """The definitions of the global arrays that the lines look up."""
        return [f"{name} = {definition}" for definition, name in self._tables.items()]

    def check_length(self, count: int) -> None:
        """Refuse so many lines, if they are over the limit."""
        if count > self.limit:
            raise UntranslatableError(f"over {MAX_LINES:,} operations")

    def needed(self, results: Iterable[Term], settled: Settled = NOTHING_SETTLED) -> set[str]:
        """The names that some terms depend on, with their own."""
        names = {x.text for x in results}
        for name, args in reversed(self.arguments.items()):
            if name in names:
                chosen = self._chosen(name, settled)
                names |= {x.text for x in args} if chosen is None else {chosen.text}
        return names

    def source(self, results: Iterable[Term], settled: Settled = NOTHING_SETTLED) -> list[str]:
        """The lines that some terms need."""
        names = self.needed(results, settled)
        lines = []
        for expression, term in self.terms.items():
            if term.text in names:
                chosen = self._chosen(term.text, settled)
                lines.append(f"{term.text} = {expression if chosen is None else chosen.text}")
        return lines

    def _chosen(self, name: str, settled: Settled) -> Term | None:
        """The value of a line that selects by a settled condition. None for any other line."""
        if name not in self.selects:
            return None
        condition, if_true, if_false = self.arguments[name]
        if condition.text not in settled:
            return None
        return if_true if settled[condition.text] else if_false
