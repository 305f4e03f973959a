"""What a part keeps when it joins a system, and how parts are connected."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import expm

import pcdyn as pc

STEP = pc.Step(on=0.2, off=1.1)


class Leak(pc.AbstractModel):
    size: tuple[int, ...] = ()

    def initial_flow(self):
        return {"x": jnp.zeros(self.size)}

    def vector_field(self, flow, drive):
        return {"x": drive - flow["x"]}


class Rotor(pc.AbstractModel):
    """It takes no input, and its flow is a bare array."""

    def initial_flow(self):
        return jnp.array([1.0, 0.0])

    def vector_field(self, flow, drive):
        return jnp.array([-flow[1], flow[0]])


class Mixer(pc.AbstractModel):
    """It declares no inputs, and its observable depends on them."""

    def initial_flow(self):
        return {"x": 0.0}

    def vector_field(self, flow, drive):
        return {"x": drive["pair"][0] * drive["scale"]}

    def observables(self, flow, drive):
        return {"x": flow["x"], "swapped": drive["pair"][::-1]}


def layer(**options):
    return pc.Hierarchy(u=pc.Massless(**options))


FEATURES = {
    "delays and error neurons": pc.Hierarchy(
        u=pc.Massive(0.05, delay=0.04), v=pc.Massless(delay=0.07, error_time=0.1)
    ),
    "temperature": pc.Hierarchy(u=pc.Massive(0.1, temperature=0.3)),
    "adaptation": layer(predict=0.5, prior=pc.Gaussian()).adapting({"u.predict.theta": 2.0}),
    "tiny masses in a wide layer": pc.Hierarchy(u=pc.Massive(1e-7, size=40)),
}


@pytest.mark.slow
@pytest.mark.parametrize("hierarchy", FEATURES.values(), ids=FEATURES)
def test_a_hierarchy_runs_in_nested_systems_as_it_does_alone(hierarchy):
    alone = pc.simulate(hierarchy, STEP, until=2.0, every=0.25)
    nested = pc.System(head=pc.System(brain=hierarchy))
    run = pc.simulate(nested, STEP, until=2.0, every=0.25)
    assert run.stats["steps"] == alone.stats["steps"]
    for path, recording in alone.recordings.items():
        np.testing.assert_allclose(run[f"head.brain.{path}"], recording, atol=1e-5, err_msg=path)

    if hierarchy.adaptation:
        learned = pc.parameters(nested.learned(run.state))["head.brain.u.predict.theta"]
        assert learned == pytest.approx(float(alone.state["u.predict.theta"]), rel=1e-5)


@pytest.mark.slow
def test_the_gradient_by_a_tiny_mass_survives_beside_another_part():
    def final(mass):
        brain = pc.Hierarchy(u=pc.Massive(mass))
        system = pc.System(brain=brain, arm=Leak(), connect={"arm": "brain.u.state"})
        return pc.simulate(system, 1.0, ts=[1.0], mode="forward")["arm.x"][0]

    # The transform of the derivative at m = 0 is −s / (s + 1)³.
    def expected(t):
        return (t**2 / 2 - t) * np.exp(-t)

    assert jax.jacfwd(final)(1e-8) == pytest.approx(expected(1.0), rel=1e-3)


@pytest.mark.slow
def test_two_copies_of_a_part_get_independent_noise():
    warm = layer(temperature=0.5, size=200)
    run = pc.simulate(pc.System(a=warm, b=warm), ts=[5.0, 10.0, 15.0])
    a, b = run["a.u.state"].ravel(), run["b.u.state"].ravel()
    assert [a.var(), b.var()] == pytest.approx([0.5, 0.5], rel=0.2)
    assert abs(np.corrcoef(a, b)[0, 1]) < 0.15


def linear_system(forward, back, of_goal):
    return pc.System(
        brain=layer(size=3),
        body=Leak((2,)),
        connect={
            "brain": pc.Output("goal", gain=of_goal) - pc.Output("body.x", gain=back) + 0.5,
            "body": pc.Output("brain.u.error", gain=forward),
        },
    )


@pytest.mark.slow
@given(st.integers(0, 1000))
def test_matrices_give_the_matrix_exponential(seed):
    rng = np.random.default_rng(seed)
    forward, back, of_goal = (rng.normal(0, 0.5, shape) for shape in [(2, 3), (3, 2), (3, 4)])
    goal = rng.normal(size=4)
    run = pc.simulate(linear_system(forward, back, of_goal), goal, ts=[1.0])

    # The variables are u, x and the constant 1.
    error = np.hstack([-np.eye(3), -back, (of_goal @ goal + 0.5)[:, None]])
    generator = np.vstack([error, forward @ error - np.eye(2, 6, 3), np.zeros(6)])
    expected = expm(generator)[:5, -1]
    found = np.hstack([run["brain.u.state"][0], run["body.x"][0]])
    np.testing.assert_allclose(found, expected, atol=2e-4)


def test_shapes_pass_through_parts_that_declare_none():
    system = pc.System(
        last=Leak((2,)),
        mixer=Mixer(),
        rotor=Rotor(),
        connect={"last": "mixer.swapped", "mixer.pair": "rotor", "mixer.scale": "scale"},
    )
    assert system.input_shapes() == {"scale": ()}
    run = pc.simulate(system, {"scale": 3.0, "rotor": 0.0}, ts=[1.0])
    assert run["mixer.x"][0] == pytest.approx(3 * np.sin(1.0), rel=1e-4)
    driven_by_sine = (np.sin(1.0) - np.cos(1.0) + np.exp(-1.0)) / 2
    assert run["last.x"][0, 0] == pytest.approx(driven_by_sine, rel=1e-4)


def test_a_matrix_of_one_row_or_column_feeds_a_part_that_declares_no_shapes():
    class Integrator(pc.AbstractModel):
        start: jax.Array = pc.parameter(0.0)

        def initial_flow(self):
            return {"x": self.start}

        def vector_field(self, flow, drive):
            return {"x": drive}

    system = pc.System(
        pair=Integrator(np.zeros(2)),
        one=Integrator(),
        triple=Integrator(np.zeros(3)),
        connect={
            "pair": pc.Output("rate", gain=[1.0, 2.0]),
            "one": pc.Output("pair.x", gain=[[4.0, 1.0]]),
            "triple": pc.Output("one.x", gain=[[1.0], [2.0], [3.0]]),
        },
    )
    run = pc.simulate(system, 1.0, ts=[1.0])
    assert run["one.x"][0] == pytest.approx(3.0, rel=1e-4)  # 6t integrates to 3t², and then to t³.
    np.testing.assert_allclose(run["triple.x"][0], [1.0, 2.0, 3.0], rtol=1e-4)


def test_named_inputs_are_given_by_path_or_as_a_dictionary():
    senses = pc.Hierarchy(u=pc.Massless(below=("sight", "sound", "touch")))
    system = pc.System(brain=senses, skin=Leak(), connect={"brain.touch": "skin.x"})
    by_path = {"brain.sight": 3.0, "brain.sound": 6.0, "skin": 9.0}
    nested = {"brain": {"sight": 3.0, "sound": 6.0}, "skin": 9.0}
    for inputs in (by_path, nested):
        assert pc.modes(system, inputs).state["brain.u.state"] == pytest.approx(6.0)
    with pytest.raises(pc.InputError, match=r"No input is given for brain\.sound"):
        pc.simulate(system, {"brain.sight": 1.0, "skin": 1.0}, until=1.0)


def test_outputs_add_subtract_and_scale():
    output = 1 - 2 * (pc.Output("a", gain=3.0, offset=1.0) - "b") + ("c" - pc.Output("a")) - 4
    a, b, c = 2.0, 5.0, 11.0
    values = {"a": jnp.array(a), "b": jnp.array(b), "c": jnp.array(c)}
    assert output(values) == 1 - 2 * (3 * a + 1 - b) + (c - a) - 4
    assert ((pc.Output("a") + "b") / 2)(values) == (a + b) / 2


def reading_through(function, order):
    brain = pc.Hierarchy(u=pc.Generalised(order=order))
    return pc.System(brain=brain, connect={"brain": pc.Output("goal", through=function)})


@pytest.mark.parametrize(("function", "order"), [(jnp.sign, 2), (lambda x: x > 40, 2), (abs, 3)])
def test_a_function_whose_impulses_a_generalised_layer_would_miss_is_refused(function, order):
    with pytest.raises(pc.InputError, match="jumps or bends too sharply"):
        reading_through(function, order)


def test_a_switch_in_a_part_is_refused_only_where_it_is_an_impulse():
    class Sliding(pc.AbstractModel):
        def initial_flow(self):
            return {"x": 0.0}

        def vector_field(self, flow, drive):
            return {"x": drive - jnp.sign(flow["x"] - 0.3)}

        def observables(self, flow, drive):
            return {"x": flow["x"], "contact": jnp.where(flow["x"] > 0.5, 1.0, 0.0)}

    def reading(path, order):
        brain = pc.Hierarchy(u=pc.Generalised(order=order))
        return pc.System(arm=Sliding(), brain=brain, connect={"brain": path})

    reading("arm.x", order=2)
    with pytest.raises(pc.InputError, match=r"The slope of arm\.x jumps"):
        reading("arm.x", order=3)
    with pytest.raises(pc.InputError, match=r"arm\.contact jumps"):
        reading("arm.contact", order=2)


def test_the_rounding_of_a_smooth_function_is_not_taken_for_a_jump():
    assert reading_through(lambda x: jnp.tanh(300 * x - 111), 5).input_orders() == {"goal": 5}


@pytest.mark.slow
def test_a_generalised_layer_takes_a_step_through_a_function_with_a_kink():
    system = reading_through(lambda x: x * (x > 0), order=2)
    run = pc.simulate(system, pc.Step(on=1.0, baseline=-1.0, amplitude=3.0), ts=[1.0])
    assert run["brain.u.state_1"][0] == pytest.approx(1.0, rel=1e-3)  # 2s²/γ times a jump of 2.


def test_damping_ratios_are_taken_where_the_whole_system_rests():
    curved = pc.Hierarchy(u=pc.Massive(0.1, predict=jnp.tanh))
    system = pc.System(
        arm=Leak(), head=pc.System(brain=curved), connect={"head": 0.5 * pc.Output("arm.x")}
    )
    stiffness = (1 - 0.6**2) ** 2  # tanh(u) rests at 0.6, where its slope is 1 − 0.6².
    expected = {"head.brain.u": pytest.approx(1 / (2 * np.sqrt(0.1 * stiffness)), rel=1e-4)}
    assert system.damping_ratios(1.2) == expected


def test_modes_have_damping_ratios_only_where_the_forces_allow():
    def pair(gain):
        unit = pc.Hierarchy(u=pc.Massive(0.25))
        connect = {"a": pc.Output("b.u.state", gain=0.36), "b": pc.Output("a.u.state", gain=gain)}
        return pc.System(a=unit, b=unit, connect=connect)

    stiffnesses = np.array([1.6, 0.4])  # 1 ± √(0.36 × 1).
    np.testing.assert_allclose(pc.modes(pair(1.0)).damping_ratios, stiffnesses**-0.5, rtol=1e-5)
    assert pc.modes(pair(-1.0)).damping_ratios is None


def test_a_system_drives_a_circuit_as_its_equations_do():
    system = pc.System(
        brain=layer(friction=4.0), arm=Leak(), connect={"arm": pc.Output("brain.u.state", gain=2.0)}
    )
    drive = pc.Output("arm.x") + pc.Output("brain.u.error")
    part = pc.Coupled("cells", system, reads=None, drives={"cells": drive})
    circuit = pc.Circuit(cells=pc.LIF(1), model=part)
    run = pc.simulate(circuit, {"model": 1.0}, until=5.0, dt=0.01, record="model.current.cells")
    x = 2 - 8 / 3 * np.exp(-5 / 4) + 2 / 3 * np.exp(-5.0)
    assert run["model.current.cells"][-1] == pytest.approx(x + np.exp(-5 / 4), rel=5e-3)


@pytest.mark.slow
def test_a_saved_system_goes_on_as_it_would_have(tmp_path):
    system = pc.System(
        brain=layer(temperature=0.1),
        arm=Leak(),
        connect={
            "brain": "goal" - pc.Output("arm.x", delay=0.3, through=jax.nn.tanh),
            "arm": "brain.u.state",
        },
    )
    first = pc.simulate(system, STEP, ts=[1.0])
    pc.save(tmp_path / "loop.pcdyn", system, first.state)
    loaded, state = pc.load(tmp_path / "loop.pcdyn", custom=[Leak])
    assert repr(loaded) == repr(system)
    expected = pc.simulate(system, STEP, ts=[2.0], state=first.state)
    assert pc.simulate(loaded, STEP, ts=[2.0], state=state)["arm.x"] == expected["arm.x"]


@pytest.mark.slow
def test_a_changed_global_in_a_part_or_a_function_is_noticed():
    factors = {"part": 1.0, "through": 1.0}

    class Scaled(Leak):
        def vector_field(self, flow, drive):
            return {"x": factors["part"] * drive}

    output = pc.Output("goal", through=lambda x: factors["through"] * x)
    system = pc.System(arm=Scaled(), connect={"arm": output})
    results = []
    for change in ({}, {"part": 2.0}, {"through": 3.0}):
        factors |= change
        results.append(pc.simulate(system, 1.0, ts=[1.0])["arm.x"][0])
    assert results == pytest.approx([1.0, 2.0, 6.0])


class Wrapper(pc.AbstractModel):
    inner: pc.AbstractModel

    def initial_flow(self):
        return self.inner.initial_flow()

    def vector_field(self, flow, drive):
        return self.inner.vector_field(flow, drive)


class Doubling(Leak):
    def as_input(self, inputs):
        return 2 * super().as_input(inputs)


SMOOTH = pc.Hierarchy(u=pc.Generalised())


def two(connect):
    return pc.System(a=layer(), b=layer(), connect=connect)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (
            lambda: two({"a": "b.u.error", "b": "a.u.velocity"}),
            r"a\.u\.velocity → b → b\.u\.error → a → a\.u\.velocity is a loop with no delay",
        ),
        (lambda: two({"a": pc.Output("a.u.error", delay=0.0)}), "loop with no delay"),
        (
            lambda: pc.System(a=layer(temperature=1), b=SMOOTH, connect={"b": "a.u.state"}),
            "derivative of a.u.state. White noise",
        ),
        (
            lambda: pc.System(a=SMOOTH, connect={"a": pc.Output("a.u.state_1", delay=0.1)}),
            "its own past time derivatives",
        ),
        (lambda: two({"a": "b.u.stat"}), r"Did you mean 'b\.u\.state'"),
        (lambda: two({"a": "b"}), "Unknown observable 'b'"),
        (lambda: two({"a": "c.u.state"}), "Unknown part 'c'"),
        (lambda: two({"a": "B"}), "differs from the part b only in letter case"),
        (lambda: two({"c": "b.u.state"}), "Unknown part to connect 'c'"),
        (lambda: two({"a.sight": "b.u.state"}), "Unknown input of a 'sight'"),
        (lambda: two({"a": "x", "a.input": "y"}), "does not say which input"),
        (lambda: two({"a": pc.Step()}), "not a Step"),
        (lambda: two({"a": pc.Output("b.u.state", gain=[1, 2])}), r"\(2,\), but a takes \(\)"),
        (lambda: two({"a": pc.Output("b.u.state", through=lambda x: x[1])}), "through= fails"),
        (lambda: linear_system(np.ones((3, 2)), np.ones((3, 2)), 1.0), "a column for each"),
        (lambda: linear_system(np.ones((4, 3)), np.ones((3, 2)), 1.0), r"body fails .* \(4,\)"),
        (lambda: pc.System(a=pc.Massless()), "a must be a Hierarchy"),
        (lambda: pc.System(a=layer(), connections={"a": "x"}), "as connect="),
        (lambda: two({"a": "input.goal"}), 'Leave out the "input."'),
        (lambda: pc.System(arm=Doubling()), "as_input of arm changes its input"),
        (lambda: pc.System(), "needs a part"),
        (lambda: pc.Output("a") * pc.Output("b"), "only by one number"),
        (lambda: pc.Output("a", delay=-1.0), "at least 0"),
        (lambda: pc.Coupled("cells", layer(), gate=pc.Output("u.error", delay=1)), "no delay"),
        (lambda: pc.Hierarchy(v1=pc.Massless(), v2=pc.Massless(below="V1")), "letter case"),
        (
            lambda: pc.simulate(Wrapper(two({"a": pc.Output("b.u.state", delay=1)})), until=1),
            "would be lost",
        ),
        (lambda: pc.simulate(Wrapper(pc.System(a=layer(temperature=1))), until=1), "would lose"),
        (
            lambda: pc.simulate(
                pc.System(a=Wrapper(layer(temperature=1)), b=layer(temperature=1)), until=1
            ),
            "would lose",
        ),
    ],
)
def test_a_mistake_is_named(attempt, message):
    with pytest.raises(pc.InputError, match=message):
        attempt()


def test_a_saved_hierarchy_whose_names_differ_only_in_case_still_opens(tmp_path):
    hierarchy = pc.Hierarchy(X=pc.Massless()).with_layers({"X": pc.Massless(below="x")})
    pc.save(tmp_path / "old.pcdyn", hierarchy)
    assert pc.load(tmp_path / "old.pcdyn").model.below == {"X": ("x",)}


def test_a_part_without_declared_shapes_takes_an_array_from_outside():
    run = pc.simulate(
        pc.System(mixer=Mixer(), connect={"mixer.pair": "pair", "mixer.scale": "scale"}),
        {"pair": [2.0, 5.0], "scale": 3.0},
        ts=[1.0],
    )
    assert run["mixer.x"][0] == pytest.approx(6.0)


def test_each_part_has_its_own_attention():
    flickering = layer(sigma=pc.Noise(1.0, 0.1, interval=0.25))
    system = pc.System(
        a=flickering, b=flickering, c=layer(sigma="width"), connect={"c.width": "a.u.sigma"}
    )
    run = pc.simulate(system, {"a": 1.0, "b": 1.0, "c.input": 1.0}, ts=np.arange(8) / 4 + 0.1)
    assert (run["a.u.sigma"] != run["b.u.sigma"]).all()
    np.testing.assert_allclose(run["c.u.state"], run["a.u.state"], rtol=1e-5)


@pytest.mark.slow
def test_a_failed_member_leaves_the_others_of_a_batch():
    system = two({"a": "x" + pc.Output("a.u.error", gain=0.5, delay=0.1)})

    def run(delay):
        model = pc.replace(system, {"connect.a.1.delay": delay})
        return pc.simulate(model, {"x": 1.0, "b": 0.0}, ts=[0.05], throw=False)

    runs = jax.vmap(run)(jnp.array([0.1, 0.0, -1.0, jnp.nan]))
    assert runs.succeeded.tolist() == [True, False, False, False]
    assert runs["a.u.state"][0, 0] == pytest.approx(1 - np.exp(-0.05), rel=1e-4)
