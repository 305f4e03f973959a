import json
import os
import zipfile
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pcdyn as pc
from pcdyn.core.parameters import Component
from pcdyn.io.models.archive import write_archive
from pcdyn.io.models.encoding import Encoder
from pcdyn.io.models.vocabulary import PCDYN_CLASSES
from pcdyn.predictive.networks import Dense

FORMAT_1 = Path(__file__).parent / "saved"


def every_part(current="current", from_silence=False):
    rule = pc.PCL(tau=7.0, w_max=30.0, rate=0.05)
    return pc.Circuit(
        eye=pc.SpikeSource((3, 3, 1)),
        cells=pc.LIF((2, 2, 2), refractory=1.0),
        out=pc.Izhikevich(5, v_floor=-85),
        surprise=pc.Surprise("cells", gain=2.0, from_silence=from_silence),
        field=pc.Projection(
            "eye",
            "cells",
            weight=np.linspace(2, 9, 8),
            connectivity=pc.ReceptiveField(2, shared=True),
            rule=rule,
            modulator="surprise",
            incoming_total=20.0,
        ),
        local=pc.Projection("cells", "cells", sign=-1, weight=0.5, delay=1.5),
        sparse=pc.Projection(
            "cells",
            "out",
            weight=[30.0, 20.0, 40.0],
            connectivity=pc.Edges([7, 0, 3], [1, 4, 1]),
            synapse=current,
            rule=pc.STDP(0.5, 0.4, 50.0),
        ),
    ).thinned("cells", 0.9)


def run_circuit(circuit, state=None):
    steps = np.arange(400)
    events = pc.Events(steps / 4, steps * 7 % 9, 9)
    return pc.simulate(circuit, events, duration=50.0, dt=0.5, state=state)


def every_layer():
    dense = Dense(np.arange(6).reshape(3, 2) / 10, [0.1, 0.2], jax.nn.tanh)
    return pc.Hierarchy(
        z=pc.Massive(0.5, 0.4, size=2, predict=0.7), a=pc.Massless(sigma=1.5, size=3, predict=dense)
    )


def run_hierarchy(model, state=None):
    return pc.simulate(model, jnp.array([1.0, -1.0]), duration=1.0, state=state)


MODELS = {"circuit": (every_part, run_circuit), "hierarchy": (every_layer, run_hierarchy)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pcdyn"


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
def test_a_loaded_run_continues_exactly(path, kind):
    build, run = MODELS[kind]
    model = build()
    state = run(model).state
    pc.save(path, model, state, notes={"cell": np.arange(2)})
    loaded = pc.load(path)
    assert eqx.tree_equal(tuple(loaded), (model, state))
    assert eqx.tree_equal(run(*loaded).state, run(model, state).state)
    assert pc.io.describe(path)["notes"] == {"cell": [0, 1]}


@pytest.mark.parametrize("kind", MODELS)
def test_files_of_format_1_still_open(kind):
    """These files were written once, by pcdyn 0.1.0. Never write them again."""
    build, run = MODELS[kind]
    model, state = pc.load(FORMAT_1 / f"{kind}-1.pcdyn")
    as_it_was = {"current": pc.Stepwise(), "from_silence": True} if kind == "circuit" else {}
    assert eqx.tree_equal(model, build(**as_it_was))
    expected = run(model, run(model).state).state.variables()
    for name, value in run(model, state).state.variables().items():
        np.testing.assert_allclose(value, expected[name], rtol=1e-3, atol=1e-3, err_msg=name)


def test_every_public_part_can_be_saved():
    public = [getattr(pc, name) for name in pc.__all__ if isinstance(getattr(pc, name), type)]
    parts = {x for x in public if issubclass(x, Component) and not issubclass(x, pc.AbstractInput)}
    assert {x for x in parts if not x.__name__.startswith("Abstract")} <= set(
        PCDYN_CLASSES.values()
    )


def test_equinox_layers_need_no_list(path):
    key = jax.random.key(0)
    layers = [eqx.nn.MLP(2, 2, 2, 1, key=key), eqx.nn.LayerNorm(2), eqx.nn.Lambda(jax.nn.gelu)]
    model = pc.Hierarchy(u=pc.Massless(size=2, predict=eqx.nn.Sequential(layers)))
    pc.save(path, model)
    assert eqx.tree_equal(tuple(pc.load(path)), (model, None))


KEY, nn = jax.random.key(0), eqx.nn
LAYERS = [
    (nn.Linear(4, 2, use_bias=False, key=KEY), (4,)),
    (nn.WeightNorm(nn.Linear(4, 2, key=KEY)), (4,)),
    (nn.Lambda(eqx.Partial(jax.nn.leaky_relu, negative_slope=0.3)), (4,)),
    (nn.Pool(np.inf, jax.lax.min, 1, 2), (2, 4)),
    (nn.AdaptivePool(2, 1, jnp.min), (2, 4)),
    (nn.RotaryPositionalEmbedding(4), (2, 4)),
    (nn.Conv(1, 2, 2, 3, padding="SAME", key=KEY), (2, 4)),
    (nn.ConvTranspose(1, 2, 2, 3, key=KEY), (2, 4)),
    *((x, (4,)) for x in (nn.PReLU(), nn.Identity(), nn.RMSNorm(4), nn.GroupNorm(2, 4))),
    (nn.Dropout(inference=True), (4,)),
    *(
        (getattr(nn, f"{name}{n}d")(*sizes, **options), (2, *[4] * n))
        for n in (1, 2, 3)
        for names, sizes, options in [
            (("Conv", "ConvTranspose"), (2, 1, 2), {"key": KEY}),
            (("MaxPool", "AvgPool", "AdaptiveMaxPool", "AdaptiveAvgPool"), (2,), {}),
        ]
        for name in names
    ),
]


@pytest.mark.parametrize(("layer", "size"), LAYERS, ids=[type(x).__name__ for x, _ in LAYERS])
def test_a_loaded_layer_predicts_the_same(path, layer, size):
    layer = jax.tree.map(lambda x: 2 * x if eqx.is_inexact_array(x) else x, layer)
    pc.save(path, pc.Hierarchy(u=pc.Massless(size=size, predict=layer)))
    state = np.random.default_rng(0).normal(size=size).astype("float32")
    np.testing.assert_array_equal(pc.load(path).model.parts["u"].predict(state), layer(state))


def test_other_modules_come_back_equal(path):
    def first(pair):
        return pair[0].weight

    def second(pair):
        return pair[1].weight

    cells = nn.GRUCell(2, 2, key=KEY), nn.LSTMCell(2, 2, key=KEY), nn.Embedding(2, 2, key=KEY)
    inputs = pc.Step(1.0, 2.0), pc.Sampled([0, 1], [2, 3]), pc.Poisson(5.0, 3, seed=4)
    for module in (*cells, nn.MultiheadAttention(1, 2, key=KEY), *inputs):
        pc.save(path, module)
        assert eqx.tree_equal(pc.load(path).model, module)
    tied = nn.Shared((cells[2], nn.Linear(2, 2, key=KEY)), second, first)
    pc.save(path, tied)
    assert eqx.tree_equal(pc.load(path, custom=[first, second]).model(), tied())


def test_pooling_as_0_1_saved_it(path):
    model = nn.Sequential([nn.MaxPool1d(2), nn.AdaptiveMaxPool1d(2)])
    pc.save(path, model)
    rewrite(path, "jax.lax.max", "max")
    rewrite(path, "jax.numpy.max", "max")
    assert eqx.tree_equal(pc.load(path).model, model)


@pytest.mark.slow
def test_a_stack_of_states_is_saved(path):
    model = every_layer()
    states = jax.vmap(lambda x: pc.simulate(model, x, until=0.1).state)(jnp.arange(3.0))
    pc.save(path, model, states)
    assert eqx.tree_equal(pc.load(path).state, states)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: [run_hierarchy(every_layer())], "no results"),
        (lambda: [pc.Events([1.0])], "save a Events"),
        (lambda: [nn.Lambda(eqx.filter_jit(cube))], "compiled"),
        (lambda: [nn.BatchNorm(2, "batch", mode="batch")], "stateful"),
        (lambda: [nn.SpectralNorm(nn.Linear(2, 2, key=KEY), "weight", key=KEY)], "stateful"),
        (lambda: [jax.tree.map(jnp.negative, pc.Massive(mass=0.5))], "mass must be"),
    ],
)
def test_what_would_not_load_is_not_saved(path, arguments, message):
    with pytest.raises(pc.InputError, match=message):
        pc.save(path, *arguments())
    assert not list(path.parent.iterdir())


class Scaled(Component):
    gain: jax.Array = pc.parameter(above=0)
    function: object = eqx.field(static=True)

    def __init__(self, half_gain, function):
        self.gain, self.function = 2 * half_gain, function

    def __call__(self, state):
        return self.gain * self.function(state)


def cube(x):
    return x**3


def test_own_classes_and_functions_are_loaded_only_when_given(path):
    model = pc.Hierarchy(u=pc.Massless(predict=Scaled(1.5, cube)))
    pc.save(path, model)
    with pytest.raises(pc.InputError, match=r"'cube'.*custom="):
        pc.load(path, custom=[Scaled])
    assert eqx.tree_equal(pc.load(path, custom=[Scaled, cube]).model, model)


def rewrite(path, old=None, new=None, members=None, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        content = {name: archive.read(name) for name in archive.namelist()}
    if old:
        assert old.encode() in content["pcdyn.json"]
        content["pcdyn.json"] = content["pcdyn.json"].replace(old.encode(), new.encode(), 1)
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in (content | (members or {})).items():
            archive.writestr(name, data)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 2', '"format": 3', "later pcdyn.*Upgrade"),
        ('"pcdyn.LIF"', '"subprocess.Popen"', "'subprocess.Popen', which this pcdyn does not know"),
        ('"pcdyn.LIF"', '"jax.nn.relu"', "corrupt"),
        ('"sizes": {"tuple": [9, 8]}', '"sizes": {"tuple": [4, 8]}', "outside its populations"),
        ('"width": 2', '"width": 2000000000', "may have"),
        ('"target": "cells"', '"target": "nobody"', "Unknown population"),
        ('"sign": -1', '"sign": 2', "sign must be"),
        ('"delay": 1.5', '"delay": -1.5', "delay must be"),
    ],
)
def test_altered_files_are_refused(path, old, new, message):
    pc.save(path, every_part())
    rewrite(path, old, new)
    with pytest.raises(pc.InputError, match=message):
        pc.load(path)


@pytest.mark.parametrize(
    ("where", "change", "message"),
    [
        (lambda m, s: m.parts["local"].weight, lambda x: x[1:], "weights do not match"),
        (lambda m, s: m.parts["field"].wiring.source_by_block, lambda x: 0 * x, "listed twice"),
        (lambda m, s: s.clock, lambda x: x + 0.5, "whole steps"),
    ],
)
def test_altered_arrays_are_refused(path, where, change, message):
    model, state = pc.load(FORMAT_1 / "circuit-1.pcdyn")
    model, state = eqx.tree_at(lambda x: where(*x), (model, state), replace_fn=change)
    encoder = Encoder()
    write_archive(
        path, {"model": encoder.encode(model), "state": encoder.encode(state)}, encoder.arrays
    )
    with pytest.raises(pc.InputError, match=message):
        pc.load(path)


def test_a_state_of_another_model_opens_and_is_refused_in_use(path):
    pc.save(path, every_layer().massless(), every_layer().initial_state())
    model, state = pc.load(path)
    with pytest.raises(pc.InputError, match="model needs"):
        pc.simulate(model, state=state, until=1.0)


def test_an_array_in_column_order_keeps_its_values(path, tmp_path):
    weight = np.arange(6, dtype="float32").reshape(3, 2)
    pc.save(path, Dense(0 * weight, [0, 0]))
    np.save(tmp_path / "edited.npy", np.asfortranarray(weight))
    rewrite(path, members={"0.npy": (tmp_path / "edited.npy").read_bytes()})
    np.testing.assert_array_equal(pc.load(path).model.weight, weight)


def test_pickles_bombs_and_damage_are_refused(path, tmp_path):
    pc.save(path, every_layer())
    whole = path.read_bytes()
    np.save(tmp_path / "pickled.npy", np.array([{}]))
    rewrite(path, members={"0.npy": (tmp_path / "pickled.npy").read_bytes()})
    with pytest.raises(pc.InputError, match="pickled"):
        pc.load(path)
    rewrite(path, members={"0.npy": bytes(10**6)}, compression=zipfile.ZIP_DEFLATED)
    with pytest.raises(pc.InputError, match="compressed"):
        pc.load(path)
    with pytest.raises(pc.InputError, match="not a saved model"):
        pc.load(tmp_path / "pickled.npy")
    for damaged in (whole[:-30], whole.replace(np.float32(0.7).tobytes(), bytes(4))):
        path.write_bytes(damaged)
        with pytest.raises(pc.InputError, match="truncated or corrupt"):
            pc.load(path)


def test_a_failed_save_leaves_the_old_file_whole(path, monkeypatch):
    pc.save(path, every_layer())
    whole = path.read_bytes()
    with pytest.raises(pc.InputError, match="made with def"):
        pc.save(path, pc.Hierarchy(u=pc.Massless(predict=lambda u: u)))

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(pc.InputError, match="No space"):
        pc.save(path, every_part())
    assert path.read_bytes() == whole
    assert list(path.parent.iterdir()) == [path]


def test_the_file_opens_without_pcdyn(path):
    pc.save(path, pc.Hierarchy(u=pc.Massive(mass=0.25)))
    with np.load(path) as archive:
        ((name, layer),) = json.loads(archive["pcdyn.json"])["model"]["fields"]["parts"]["ordered"]
        assert (name, archive[str(layer["fields"]["mass"]["array"])]) == ("u", 0.25)
