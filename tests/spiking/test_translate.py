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
from pcdyn.spiking.engine.kernel.runtime.machine import select
from pcdyn.spiking.engine.kernel.translation.arithmetic import TEMPLATES
from pcdyn.spiking.engine.kernel.translation.lines import Lines, Term, UntranslatableError
from pcdyn.spiking.engine.kernel.translation.translate import translate

UNARY = (
    "abs sign floor ceil sqrt cbrt exp exp2 expm1 log log1p sin cos tan sinh cosh tanh asin acos"
)
UNARY += " atan asinh acosh atanh neg square rsqrt logistic erf erfc is_finite"
COMPARING = "eq ne lt le gt ge max min"


def of_floats(x, y):
    small = jnp.stack([x, y, 1.5])
    knots = np.linspace(-20, 20, 41)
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
        jax.jvp(jnp.tanh, (x.clip(-1, 1),), (jnp.ones_like(x),))[1],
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
        lax.fori_loop(0, 1, lambda i, z: z * y + i, x),
        lax.scan(lambda c, z: (c / 2 + z, c), x, small, reverse=True)[1][0],
        jnp.select([x > 1, y > x], [y, -x], 3.0),
        jnp.interp(x, knots, np.exp(knots / 9)),
        jnp.interp(x, jnp.array([0.0, 1.0, 4.0]), small, left=-1.0),
        *(jnp.searchsorted(knots, x, side) for side in ("left", "right")),
        *(jnp.argmax(small), jnp.argmin(small)),
        jnp.array([1, -1]) @ small[:2],
        small.at[jnp.array([1, 7])].get(mode="fill", fill_value=2).sum(),
    ]


def of_integers(x, y):
    bits = x.astype("uint32")
    return [
        *(getattr(lax, name)(x, y) for name in f"add sub mul div rem {COMPARING}".split()),
        *(-x, abs(x), ~x, x & y, x | y, x ^ y, x // 7, x % 7, x.astype("float32")),
        *(bits * np.uint32(0x85EBCA6B), bits >> 13, bits >> y.astype("uint32"), bits < 5),
        lax.select_n(x % 3, x, y, -y),
        *(lax.div(bits, y.astype("uint32")), lax.rem(bits, y.astype("uint32"))),
        jnp.arange(12).reshape(3, 4)[x, y],
    ]


@functools.cache
def compiled(function, dtype):
    lines, names = Lines(), [np.array(Term(name, np.dtype(dtype))) for name in "ab"]
    traced = jax.make_jaxpr(function)(*np.ones(2, dtype))
    results = [x.item() for x in translate(lines, traced, names)]
    stores = [f"out[{k}] = {x.text}" for k, x in enumerate(results)]
    space = {"np": np, "math": math, "select": select}
    exec("\n".join(lines.tables()), space)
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
    used |= {"lt_to", "le_to"}  # In `searchsorted`, which JAX 0.12 does not open up.
    if jax.__version_info__ < (0, 12):
        used.add("one_minus_square")  # Only later does the derivative of tanh use it.
    assert {name if isinstance(name, str) else name[0] for name in TEMPLATES} <= used


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.arange(5.0).at[x.astype(int)].set(x),
        lambda x: lax.while_loop(lambda x: x < 9, lambda x: 2 * x, x),
        lambda x: jnp.sort(jnp.stack([x, -x]))[0],
        lambda x: jax.debug.print("{}", x),
        lambda x: x.astype("float16"),
    ],
)
def test_the_rest_is_refused(function):
    with pytest.raises(UntranslatableError):
        translate(
            Lines(), jax.make_jaxpr(function)(1.0), [np.array(Term("a", np.dtype("float32")))]
        )


def random_program(seed):
    """A few chains of operations on small arrays of Booleans, integers and floats.

    The numbers are small multiples of 1/4, so that no result depends on rounding.
    """
    types = ["bool", "int32", "uint32", "float32"]

    def program(x, y):
        rng = np.random.default_rng(seed)

        def choose(options):
            return options[rng.integers(len(options))]

        def tame(a):
            return a if a.dtype == bool else jnp.clip(a, 0 if a.dtype == "uint32" else -9, 9)

        def index(a):
            return a.astype("int32")

        operations = [
            lambda a, b: a * b,
            lambda a, b: a + b,
            lambda a, b: jnp.maximum(a, b),
            lambda a, b: a < b,
            lambda a, b: a.astype(b.dtype),
            lambda a, b: jnp.where(a, b, a[::-1]),
            lambda a, b: (a @ b) * a,
            lambda a, b: jnp.outer(a, b) @ b,
            lambda a, b: jnp.einsum("ij,ij->i", jnp.outer(a, a), jnp.outer(b, a)),
            lambda a, b: a[index(b)],
            lambda a, b: a.at[index(b)].get(mode="fill", fill_value=1),
            lambda a, b: jnp.outer(a, b)[:, index(b)][1],
            lambda a, b: jnp.take_along_axis(jnp.outer(a, b), index(b)[:, None], 1, "clip")[:, 0],
            lambda a, b: a.at[1].set(b[2].astype(a.dtype)),
            lambda a, b: jnp.concatenate([a[1:], b[:1]]),
            lambda a, b: jnp.select([a > 1, b > 0], [a, b], 2),
            lambda a, b: jnp.argmax(jnp.stack([a, b, a[::-1]]), 0),
            lambda a, b: jnp.cumsum(np.arange(3)) * a.sum() // (1 + abs(b)),
            lambda a, b: lax.scan(lambda c, z: (c + z, c), a[0] * b[0] * 1, a * b * 1)[1],
            lambda a, b: lax.cond(a[0] > b[0], lambda: a * b, lambda: a + b),
        ]
        vector = jnp.stack([x, y, x - y])
        pool = [vector.astype(x) for x in types]
        pool += [jnp.asarray(rng.integers(0, 12, 3) / 4, x) for x in types]
        for _ in range(16):
            pool.append(tame(choose(operations)(choose(pool), choose(pool))))
        return [entry for result in pool[8:] for entry in result]

    return program


@pytest.mark.parametrize("seed", range(4))
def test_programs_of_mixed_types_give_what_jax_gives(seed):
    ours, theirs = compiled(random_program(seed), "float32")
    for pair in np.random.default_rng(seed).integers(-16, 16, (100, 2)).astype("float32") / 4:
        expected = np.array(theirs(*pair), float)
        ours(*pair, found := np.empty_like(expected))
        np.testing.assert_allclose(found, expected, rtol=1e-6, err_msg=str(pair))
