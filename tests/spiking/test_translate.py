"""The translator against JAX, compiled, on ordinary and on extreme numbers."""

import functools
import math

import hypothesis.extra.numpy as arrays
import jax
import jax.numpy as jnp
import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

from pcdyn.core.compiling import equations
from pcdyn.spiking.engine.machine import select
from pcdyn.spiking.engine.translate import TEMPLATES, Lines, Term, UntranslatableError

UNARY = (
    "abs sign floor ceil sqrt cbrt exp exp2 expm1 log log1p sin cos tan sinh cosh tanh asin acos"
)
UNARY += " atan asinh acosh atanh neg square rsqrt logistic erf erfc is_finite"
COMPARING = "eq ne lt le gt ge max min"


def of_floats(x, y):
    small = jnp.stack([x, y, 1.5])
    return [
        *(getattr(lax, name)(x) for name in UNARY.split()),
        *(
            getattr(lax, name)(x, y)
            for name in f"add sub mul div rem pow atan2 {COMPARING}".split()
        ),
        *(lax.integer_pow(x, n) for n in (0, 3, 4, -2)),
        *(lax.round(x, way) for way in lax.RoundingMethod),
        lax.clamp(-jnp.ones_like(x), x, abs(y)),
        jax.jvp(lambda x: x * x + x, (x,), (jnp.ones_like(x),))[1],
        x.astype("int32"),
        x.astype(bool),
        ~(x > y) ^ (x > 0) | (y > 0) & (x < 1),
        lax.cond(x > y, lambda: x, lambda: -y),
        jnp.where(x > 0, y, jnp.inf),
        (jnp.array([[0, 1, 0], [1, 0, 0]], x.dtype) @ jnp.nan_to_num(small.clip(-9, 9)))[
            ::-1
        ].max(),
        small.at[2].set(x)[jnp.array([2, 2])].sum(),
        lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] * 0.5), (0, x))[1],
    ]


def of_integers(x, y):
    bits = x.astype("uint32")
    return [
        *(getattr(lax, name)(x, y) for name in f"add sub mul div rem {COMPARING}".split()),
        *(-x, abs(x), ~x, x & y, x | y, x ^ y, x // 7, x % 7, x.astype("float32")),
        *(bits * np.uint32(0x85EBCA6B), bits >> 13, bits >> y.astype("uint32"), bits < 5),
        lax.select_n(x % 3, x, y, -y),
    ]


@functools.cache
def compiled(function, dtype):
    lines, names = Lines(), [np.array(Term(name, np.dtype(dtype))) for name in "ab"]
    traced = jax.make_jaxpr(function)(*np.ones(2, dtype))
    results = [x.item() for x in lines.call(traced, names)]
    stores = [f"out[{k}] = {x.text}" for k, x in enumerate(results)]
    space = {"np": np, "math": math, "select": select}
    exec("\n    ".join(["def f(a, b, out):", *lines.source(results), *stores]), space)
    return numba.njit(space["f"], error_model="numpy"), jax.jit(function)


def numbers(dtype):
    if dtype == "int32":
        return arrays.from_dtype(np.dtype(dtype)) | st.integers(-40, 40)
    special = st.sampled_from([0.0, 0.5, -2.5, 1.0, np.inf, -np.inf, np.nan, 3e9])
    return special | st.integers(-30_000, 30_000).map(lambda n: n / 1024)


@pytest.mark.parametrize(
    ("function", "dtype"), [(of_floats, "float32"), (of_floats, "float64"), (of_integers, "int32")]
)
@given(data=st.data())
def test_every_primitive_gives_what_jax_gives(function, dtype, data):
    with jax.enable_x64(dtype == "float64"):
        ours, theirs = compiled(function, dtype)
        for pair in data.draw(st.lists(st.tuples(numbers(dtype), numbers(dtype)), min_size=20)):
            expected = np.array([float(x) for x in theirs(*np.array(pair, dtype))])
            ours(*np.array(pair, dtype), found := np.empty_like(expected))
            error = {"float32": 2e-5, "float64": 1e-12, "int32": 0}[dtype]
            wrong = np.flatnonzero(~np.isclose(found, expected, error, error * 1e-30, True))
            assert not wrong.size, (pair, wrong, found[wrong], expected[wrong])


def test_no_template_goes_untested():
    traces = [jax.make_jaxpr(of_floats)(1.0, 1.0), jax.make_jaxpr(of_integers)(1, 1)]
    used = {x.primitive.name for traced in traces for x in equations(traced.jaxpr)}
    assert {name if isinstance(name, str) else name[0] for name in TEMPLATES} <= used


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.arange(5.0)[x.astype(int)],
        lambda x: lax.while_loop(lambda x: x < 9, lambda x: 2 * x, x),
        lambda x: jnp.sort(jnp.stack([x, -x]))[0],
        lambda x: jax.debug.print("{}", x),
        lambda x: x.astype("float16"),
    ],
)
def test_the_rest_is_refused(function):
    with pytest.raises(UntranslatableError):
        Lines().call(jax.make_jaxpr(function)(1.0), [np.array(Term("a", np.dtype("float32")))])
