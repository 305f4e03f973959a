"""Each private name of JAX or equinox that pcdyn relies on. A failure here says what moved."""

import re
from pathlib import Path

import diffrax
import jax
import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.ad_checkpoint import checkpoint_name

import pcdyn
from pcdyn.core import internals
from pcdyn.core.compiling import equations


def only_equation(function, *args):
    (equation,) = jax.make_jaxpr(function)(*args).jaxpr.eqns
    return equation


def with_custom_jvp(function):
    custom = jax.custom_jvp(function)
    custom.defjvp(lambda primals, tangents: (function(*primals), tangents[0]))
    return custom


def with_custom_vjp(function):
    custom = jax.custom_vjp(function)
    custom.defvjp(lambda x: (function(x), None), lambda _, cotangent: (cotangent,))
    return custom


def test_no_other_module_names_them():
    private = re.compile(r"jax\.core\b|jax\.interpreters|\._src\b|equinox\.internal|diffrax\._")
    files = Path(pcdyn.__file__).parent.rglob("*.py")
    naming = [path.name for path in files if private.search(path.read_text(encoding="utf-8"))]
    assert naming == ["internals.py"]


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, with_custom_jvp, with_custom_vjp])
def test_calls(wrap):
    equation = only_equation(wrap(jax.lax.sin), 1.0)
    assert equation.primitive.name in internals.CALL_PRIMITIVES
    called = internals.called_jaxpr(equation)
    assert [x.primitive.name for x in called.eqns] == ["sin"]


@pytest.mark.parametrize("function", [jnp.copy, lambda x: checkpoint_name(x, "x")])
def test_identities(function):
    equation = only_equation(function, jnp.ones(2))
    assert equation.primitive.name in internals.IDENTITY_PRIMITIVES


def test_equinoxs_primitives_in_a_runge_kutta_step():
    def step(y):
        solver = diffrax.Tsit5(scan_kind="lax")
        term = diffrax.ODETerm(lambda t, y, args: -y)
        state = solver.init(term, 0.0, 0.1, y, None)
        return solver.step(term, 0.0, 0.1, y, None, state, True)[0]

    names = {x.primitive.name for x in equations(jax.make_jaxpr(step)(1.0).jaxpr)}
    assert names >= internals.EQUINOX_SELECTIONS | {"nonbatchable"}


def test_high_level_primitives_expand():
    traced = jax.make_jaxpr(jnp.searchsorted)(jnp.arange(4.0), 2.5)
    names = {x.primitive.name: x for x in equations(traced.jaxpr)}
    if internals.HIGH_LEVEL_PRIMITIVE in names:
        expanded = internals.expanded(names[internals.HIGH_LEVEL_PRIMITIVE])
        assert jex.jaxpr_as_fun(expanded)(jnp.arange(4.0), 2.5) == [3]
    else:  # This JAX writes the search out itself.
        assert "scan" in names


def test_the_length_of_a_symbolic_axis():
    shape = jax.ShapeDtypeStruct(export.symbolic_shape("n"), "float32")
    traced = jax.make_jaxpr(lambda x: x / x.size)(shape)
    assert internals.AXIS_LENGTH_PRIMITIVE in {x.primitive.name for x in equations(traced.jaxpr)}


def test_tracers():
    assert jax.jit(internals.is_tracer)(1.0)
    assert not internals.is_tracer(jnp.ones(()))


def test_the_refusal_of_forward_mode():
    with pytest.raises(TypeError) as caught:
        jax.jacfwd(with_custom_vjp(jnp.sin))(1.0)
    assert internals.is_forward_mode_refusal(caught.value)
    assert not internals.is_forward_mode_refusal(TypeError("another"))


def test_used_arguments():
    traced = jax.make_jaxpr(lambda x, y: jax.jit(lambda x, y: 2 * y)(jnp.sin(x), y))(1.0, 2.0)
    assert internals.used_arguments(traced.jaxpr) == [False, True]


def test_a_new_primitive_obeys_its_rules():
    """It gives (2x, 3x), and its transpose rule counts 5 for each result that is used."""

    def transpose(cotangents, x):
        assert internals.linear_argument_type(x).shape == ()
        return [sum(5 * c for c in cotangents if not internals.is_symbolic_zero(c))]

    primitive = internals.new_primitive(
        "multiples",
        evaluate=lambda x: [2 * x, 3 * x],
        result_shapes=lambda x: [x, x],
        batch=lambda args, axes: (primitive.bind(*args), [axes[0], axes[0]]),
        jvp=lambda args, tangents: (primitive.bind(*args), primitive.bind(*tangents)),
        transpose=transpose,
    )

    def first(x):
        return primitive.bind(x)[0]

    np.testing.assert_array_equal(jax.jit(jax.vmap(first))(jnp.arange(2.0)), [0, 2])
    assert jax.jacfwd(first)(jnp.ones(())) == 2
    assert jax.grad(first)(jnp.ones(())) == 5
    assert internals.linear_argument_type(jnp.ones(())) is None
