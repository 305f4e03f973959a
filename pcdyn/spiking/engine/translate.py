"""From a function that JAX traced on scalars to lines of Python that Numba compiles.

Arrays of a few numbers become that many scalars, and loops of a known length are unrolled. The
lines hold only the templates below, numbers, and names that are made here.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.extend.core as jex
import numpy as np

_AS_IN_NUMPY = "abs sign floor ceil sqrt cbrt exp exp2 expm1 log log1p sin cos tan sinh cosh tanh"
_INVERSES = "sin cos tan sinh cosh tanh"
_OPERATORS = {"add": "+", "add_any": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_OPERATORS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_AWAY = "np.trunc({0}) + np.sign({0}) * (abs({0} - np.trunc({0})) >= 0.5)"
_WHOLE = "np.sign({0}) * (abs(np.int64({0})) %s abs(np.int64({1})))"

TEMPLATES = {
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in _OPERATORS.items()},
    **{name: f"np.{name}({{0}})" for name in _AS_IN_NUMPY.split()},
    **{f"a{name}": f"np.arc{name}({{0}})" for name in _INVERSES.split()},
    "neg": "-{0}",
    "not": "~{0}",
    "square": "{0} * {0}",
    "max": "np.maximum({0}, {1})",
    "min": "np.minimum({0}, {1})",
    "clamp": "np.minimum(np.maximum({1}, {0}), {2})",
    "rsqrt": "1 / np.sqrt({0})",
    "logistic": "1 / (1 + np.exp(-{0}))",
    "erf": "math.erf({0})",
    "erfc": "math.erfc({0})",
    "atan2": "np.arctan2({0}, {1})",
    "is_finite": "np.isfinite({0})",
    ("div", "f"): "{0} / {1}",
    ("div", "i"): f"select({{1}} == 0, np.int64(-1), np.sign({{1}}) * {_WHOLE % '//'})",
    ("rem", "f"): "np.fmod({0}, {1})",
    ("rem", "i"): f"select({{1}} == 0, np.int64({{0}}), {_WHOLE % '%'})",
    ("pow", "f"): "np.power({0}, {1})",
    ("shift_right_logical", "u"): "({0} >> ({1} & 63)) * ({1} < 64)",
}
"""An expression for each primitive, or for a primitive and the kind of its first argument."""

_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}
_SAME = {"copy", "copy_p", "stop_gradient", "name", "optimization_barrier"}
# These only move numbers about, so running one on labels shows what it does.
_MOVES = {"slice", "dynamic_slice", "dynamic_update_slice", "concatenate", "split", "pad", "rev"}
_MOVES |= {"gather", "scatter", "transpose", "stack", "unstack", "tile"}
_MOVES |= {"maybe_set", "select_if_vmap", "nonbatchable"}  # In diffrax's Runge-Kutta steps.
_REDUCTIONS = {f"reduce_{name}": name for name in ("max", "min", "and", "or")}
_REDUCTIONS |= {"reduce_sum": "add", "reduce_prod": "mul"}
_TYPES = {"bool": "bool_"} | {x: x for x in ["int32", "int64", "uint32", "float32", "float64"]}
MOST_LINES = 4000


class UntranslatableError(Exception):
    """The function needs something that a kernel lacks."""


@dataclass(frozen=True)
class Term:
    """A scalar: its name in the lines, or its text and value if it is a known number."""

    text: str
    dtype: np.dtype
    value: Any = None


def type_name(dtype: Any) -> str:
    """How the lines name a type."""
    if str(dtype) not in _TYPES:
        raise UntranslatableError(f"numbers of type {dtype}")
    return f"np.{_TYPES[str(dtype)]}"


def known(values: Any) -> np.ndarray:
    """An array of numbers as terms."""

    def term(value: Any) -> Term:
        text = repr(value.item()).replace("inf", "np.inf").replace("nan", "np.nan")
        return Term(f"{kind}({text})", value.dtype, value)

    kind = type_name(values.dtype if isinstance(values, jax.Array) else np.asarray(values).dtype)
    if (values := np.asarray(values)).size > MOST_LINES:
        raise UntranslatableError("a large array")
    return np.array([term(x) for x in values.flat], object).reshape(values.shape)


class Lines:
    """Assignments of one scalar each, up to the `most` that are worth compiling.

    Several times as many may be added, since the results need only some of them.
    """

    def __init__(self, most: float = MOST_LINES) -> None:
        self.most = most
        self.terms: dict[str, Term] = {}
        self.arguments: dict[str, tuple[Term, ...]] = {}

    def add(self, template: str, dtype: Any, *args: Term) -> Term:
        """The term for an expression, which is worked out now if its arguments are known."""
        text = template.format(*(x.text for x in args))
        # Numba widens integers, and Python's numbers widen floats.
        if np.dtype(dtype).kind in "iu" or not set(template) <= set("{01} +-*/<>=!&|^~"):
            text = f"{type_name(dtype)}({text})"
        if args and all(x.value is not None for x in args):
            with np.errstate(all="ignore"):
                names = {"np": np, "math": math, "select": np.where}
                return known(np.asarray(eval(text, names), dtype)).item()
        if text not in self.terms:
            self.check_length(len(self.terms) // 8)
            self.terms[text] = Term(f"x{len(self.terms)}", np.dtype(dtype))
            self.arguments[self.terms[text].text] = args
        return self.terms[text]

    def check_length(self, count: int) -> None:
        if count > self.most:
            raise UntranslatableError(f"over {MOST_LINES:,} operations")

    def needed(self, results: Iterable[Term]) -> set[str]:
        """The names that some terms depend on, with their own."""
        names = {x.text for x in results}
        for name, args in reversed(self.arguments.items()):
            names |= {x.text for x in args} if name in names else set()
        return names

    def source(self, results: Iterable[Term]) -> list[str]:
        """The lines that some terms need."""
        names = self.needed(results)
        return [f"{x.text} = {text}" for text, x in self.terms.items() if x.text in names]

    def call(self, function: Any, args: Sequence[np.ndarray], consts: Any = None) -> list[Any]:
        """Translate a jaxpr, given an array of terms for each argument."""
        jaxpr = getattr(function, "jaxpr", function)
        consts = map(known, getattr(function, "consts", ())) if consts is None else consts
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

        def read(x: Any) -> np.ndarray:
            aval: Any = x.aval
            return known(np.asarray(x.val, aval.dtype)) if isinstance(x, jex.Literal) else values[x]

        for equation in jaxpr.eqns:
            results = self._equation(equation, list(map(read, equation.invars)))
            values |= zip(equation.outvars, (np.asarray(x, object) for x in results), strict=True)
        return list(map(read, jaxpr.outvars))

    def _equation(self, equation: jex.JaxprEqn, args: list[np.ndarray]) -> Sequence[Any]:
        name, options = equation.primitive.name, equation.params
        if name in _CALLS:
            return self.call(options.get("jaxpr") or options["call_jaxpr"], args)
        if name in _SAME:
            return args
        if name == "while":
            return self._unrolled(args, **options)
        if name == "cond":
            cases = (self.call(branch, args[1:]) for branch in options["branches"])
            return [_each(self._select, args[0], *values) for values in zip(*cases, strict=True)]
        made: Any = equation.outvars[0].aval if equation.outvars else None
        if made is None or math.prod(made.shape) > MOST_LINES:
            raise UntranslatableError(name if made is None else "a large array")
        if name == "squeeze" or (name == "reshape" and options.get("dimensions") is None):
            return [args[0].reshape(made.shape)]
        if name == "broadcast_in_dim":
            new = tuple(set(range(len(made.shape))) - set(options["broadcast_dimensions"]))
            return [np.broadcast_to(np.expand_dims(args[0], new), made.shape)]
        if name in _REDUCTIONS:
            return [self._reduced(_REDUCTIONS[name], args[0], options["axes"])]
        if name == "dot_general" and not options["dimension_numbers"][1][0]:
            return [self._contracted(args[0], args[1], options["dimension_numbers"][0])]
        if (scalar := self._scalar(name, options, made.dtype, args)) is not None:
            return [_each(scalar, *args)]
        return _run_on_labels(equation, args)

    def _scalar(self, name: str, options: Any, dtype: Any, args: list[np.ndarray]) -> Any:
        """A function of terms, if the primitive is elementwise."""
        if not args or not args[0].size:
            return None
        given = args[0].flat[0].dtype
        if name == "select_n":
            return self._select
        if name == "integer_pow":
            return functools.partial(self._power, options["y"])
        template = TEMPLATES.get(name) or TEMPLATES.get((name, given.kind))
        if name == "round":
            is_even = options["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN
            template = "np.rint({0})" if is_even else _AWAY
        if name == "convert_element_type":
            if given == dtype:
                return lambda x: x
            template = "({0} != 0)" if dtype.kind == "b" else "({0})"
            if given.kind == "f" and dtype.kind in "iu":  # Out of range, XLA takes the nearest.
                low, high = np.iinfo(dtype).min, min(np.iinfo(dtype).max, 2**63 - 1024)
                clipped = f"min(max(np.float64({{0}}), {low}.0), {high}.0)"
                template = f"select({{0}} == {{0}}, {clipped}, 0.0)"
        return template and functools.partial(self.add, template, dtype)

    def _select(self, which: Term, *cases: Term) -> Term:
        if which.value is not None:
            return cases[np.clip(int(which.value), 0, len(cases) - 1)]
        chosen = cases[0]
        for number, case in enumerate(cases[1:], 1):
            holds = which if which.dtype == bool else self.add(f"{{0}} >= {number}", "bool", which)
            if case.text != chosen.text:
                chosen = self.add("select({0}, {1}, {2})", case.dtype, holds, case, chosen)
        return chosen

    def _power(self, exponent: int, x: Term) -> Term:
        one = known(x.dtype.type(1)).item()
        times = functools.partial(self.add, "{0} * {1}", x.dtype)
        if exponent < 0:
            return self.add("{0} / {1}", x.dtype, one, self._power(-exponent, x))
        if exponent < 2:
            return x if exponent else one
        even = self._power(exponent // 2, times(x, x))
        return times(x, even) if exponent % 2 else even

    def _reduced(self, name: str, values: np.ndarray, axes: Sequence[int]) -> np.ndarray:
        if not values.size:
            raise UntranslatableError("an empty array")
        join = np.frompyfunc(
            functools.partial(self.add, TEMPLATES[name], values.flat[0].dtype), 2, 1
        )
        for axis in sorted(axes, reverse=True):
            values = np.asarray(join.reduce(values, axis), object)
        return values

    def _contracted(self, left: np.ndarray, right: np.ndarray, axes: Any) -> np.ndarray:
        count = len(axes[0])
        left = np.moveaxis(left, axes[0], range(count))
        right = np.moveaxis(right, axes[1], range(count))
        spread = np.expand_dims(right, tuple(range(count, left.ndim)))
        left = left.reshape(left.shape + (1,) * (right.ndim - count))
        products = _each(lambda a, b: self.add("{0} * {1}", a.dtype, a, b), left, spread)
        return self._reduced("add", products, range(count))

    def _unrolled(self, args: list[np.ndarray], **loop: Any) -> list[np.ndarray]:
        first, second = loop["cond_nconsts"], loop["cond_nconsts"] + loop["body_nconsts"]
        carry = args[second:]
        for _ in range(MOST_LINES):
            goes_on = self.call(loop["cond_jaxpr"], args[:first] + carry)[0].item().value
            if goes_on is None:
                break
            if not goes_on:
                return carry
            carry = self.call(loop["body_jaxpr"], args[first:second] + carry)
        raise UntranslatableError("a loop of unknown length")


def _each(function: Any, *args: np.ndarray) -> np.ndarray:
    return np.asarray(np.frompyfunc(function, len(args), 1)(*args), object)


def _run_on_labels(equation: jex.JaxprEqn, args: list[np.ndarray]) -> list[np.ndarray]:
    """Run a primitive on known numbers, or with a label in place of each float that it moves."""
    name, terms, given = equation.primitive.name, [None], []
    is_known = [all(x.value is not None for x in arg.flat) for arg in args]
    for arg, variable, is_given in zip(args, equation.invars, is_known, strict=True):
        dtype = np.dtype(variable.aval.dtype)  # pyright: ignore[reportAttributeAccessIssue]
        if all(is_known) or (is_given and dtype.kind != "f"):
            given.append(np.array([x.value for x in arg.flat], dtype).reshape(arg.shape))
        elif name in _MOVES and dtype.kind == "f":
            given.append(
                np.arange(len(terms), len(terms) + arg.size, dtype=dtype).reshape(arg.shape)
            )
            terms += arg.flat
        else:
            raise UntranslatableError(name)
    if equation.effects:
        raise UntranslatableError(name)
    with jax.ensure_compile_time_eval():
        results = equation.primitive.bind(*map(jax.device_put, given), **equation.params)

    def looked_up(result: Any) -> np.ndarray:
        if all(is_known) or result.dtype.kind != "f":
            return known(result)
        if not np.all(np.asarray(result) > 0):
            raise UntranslatableError("an index that is out of range")
        return np.array(terms, object)[np.asarray(result).astype(int)]

    return [looked_up(x) for x in (results if equation.primitive.multiple_results else [results])]
