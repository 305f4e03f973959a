import json
import shutil
import signal
import subprocess
import sys
import weakref

import equinox as eqx
import numpy as np
import pytest
from typer.testing import CliRunner

import pcdyn as pc
from pcdyn.camera import streaming
from pcdyn.cli import app

SENSOR = (4, 4)


def tiny_column():
    """One projection for each phase of training."""
    rule = pc.PCL(tau=7.0, w_max=20.0, rate=0.02)
    first = np.random.default_rng(0).uniform(1, 6, (6, 32))
    return pc.Circuit(
        input=pc.SpikeSource((*SENSOR, 2)),
        simple=pc.LIF((1, 2, 3)),
        input_simple=pc.Projection("input", "simple", weight=first, rule=rule),
        simple_distant=pc.Projection("simple", "simple", sign=-1, weight=2.0, rule=rule),
    )


def recording(seed, ms, columns=(0, 4)):
    """Two random events a ms, within a range of columns, on a clock that counts from 1970."""
    rng = np.random.default_rng(seed)
    count = 2 * ms
    t = 1_589_163_147_368_868 + np.sort(rng.integers(1000 * ms, size=count))
    x = rng.integers(*columns, count)
    y = rng.integers(4, size=count)
    p = rng.integers(2, size=count)
    return np.rec.fromarrays([t, x, y, p], names="t,x,y,p")


def whole(events):
    """A recording as one input, for a single run."""
    channels = np.ravel_multi_index((events.y, events.x, 1 - events.p), (*SENSOR, 2))
    return pc.Events((events.t - events.t[0]) / 1000, channels, 32)


RECORDINGS = [recording(0, 2700), recording(1, 300)]


def train(save=None, recordings=RECORDINGS, **options):
    return pc.train(recordings, save, column=tiny_column(), sensor=SENSOR, **options)


@pytest.fixture(scope="module")
def trained():
    return train(epochs=2).column


@pytest.mark.slow
def test_streaming_learns_what_one_run_of_each_phase_does():
    column, events = tiny_column(), whole(RECORDINGS[0])
    first = pc.simulate(column.without("simple_distant"), events, until=3000.0, dt=0.5)
    column = column.learned(first.state)
    second = pc.simulate(column.freeze("input_simple"), events, until=3000.0, dt=0.5)
    done = train(recordings=RECORDINGS[0])
    assert eqx.tree_equal(done.column, column.learned(second.state))
    assert done.events == done.to_pandas()["events"].item() == 2 * len(RECORDINGS[0])
    assert repr(done).startswith("Trained a column of 4x4 pixels.\nRecordings: 1.")
    assert (done.column.weights("simple_distant") != column.weights("simple_distant")).any()


@pytest.mark.parametrize("frozen", ["input_simple", "simple_distant", "*"])
def test_a_phase_with_nothing_to_learn_is_counted_and_changes_no_weight(frozen):
    column = tiny_column().freeze(frozen)
    events = whole(RECORDINGS[1])
    expected = column if frozen == "*" else pc.train_column(column, events, duration=500.0)
    reports = []
    done = pc.train(
        RECORDINGS[1], column=column, sensor=SENSOR, progress=lambda *x: reports.append(x)
    )
    assert eqx.tree_equal(done.column, expected)
    assert done.events == 2 * len(RECORDINGS[1])
    assert reports[-1] == (2, 2)


@pytest.mark.slow
def test_only_the_weights_carry_over_from_one_recording_to_the_next():
    layer = pc.Massless(friction=20.0, predict=1.0, prior=pc.Gaussian())
    model = pc.Hierarchy(u=layer).adapting({"u.predict.*": 0.01})
    drive = pc.Output("u.predict.theta", gain=5.0)
    adapting = pc.Coupled("simple", model, drives={"simple": drive})
    column = pc.Circuit(**tiny_column().without("simple_distant").parts, adapting=adapting)

    expected = column
    for _ in range(2):
        run = pc.simulate(expected, {"input": whole(RECORDINGS[1])}, until=500.0, dt=0.5)
        assert run.state["adapting.u.predict.theta"] != 1
        learned = expected.learned(run.state)
        expected = pc.Circuit(**learned.without("adapting").parts, adapting=adapting)
    done = pc.train(RECORDINGS[1], column=column, sensor=SENSOR, epochs=2)
    assert eqx.tree_equal(pc.parameters(done.column), pc.parameters(expected))


def test_training_holds_no_more_blocks_for_more_recordings(monkeypatch):
    alive = []
    most_alive = 0
    all_blocks = streaming.blocks

    def watched_blocks(recording):
        nonlocal most_alive
        for block in all_blocks(recording):
            alive.append(weakref.ref(block.input))
            most_alive = max(most_alive, sum(ref() is not None for ref in alive))
            yield block

    monkeypatch.setattr(streaming, "blocks", watched_blocks)
    train(recordings=[RECORDINGS[1]] * 10)
    assert len(alive) == 20 and most_alive <= 3


def test_progress_goes_to_a_callback(trained):
    reports = []
    train(recordings=[RECORDINGS[1]] * 2, progress=lambda *x: reports.append(x))
    # Each recording is one block, and there is a report after the block and after the recording.
    assert reports == [(shown, 4) for shown in (0, 1, 1, 2, 2, 3, 3, 4)]

    reports.clear()
    pc.encode(trained, RECORDINGS, sensor=SENSOR, progress=lambda *x: reports.append(x))
    assert reports == [(1, 2), (2, 2)] * 2  # With the inhibition, and without it.


@pytest.mark.parametrize("progress", [True, False])
def test_progress_is_a_bar_or_nothing(trained, capsys, progress):
    train(progress=progress)
    shown = capsys.readouterr().err
    assert "4/4" in shown if progress else shown == ""

    pc.encode(trained, RECORDINGS, sensor=SENSOR, progress=progress)
    shown = capsys.readouterr().err
    assert "2/2" in shown if progress else shown == ""


def test_any_other_progress_is_refused_and_writes_nothing(tmp_path, trained):
    with pytest.raises(pc.InputError, match="progress must be"):
        train(tmp_path / "column.pcdyn", progress="bar")
    with pytest.raises(pc.InputError, match="progress must be"):
        pc.encode(trained, RECORDINGS, tmp_path / "out", sensor=SENSOR, progress="bar")
    assert not any(tmp_path.iterdir())


def stop_at(call, action):
    """A progress callback that calls `action` when it is itself called for the `call`th time."""
    calls = iter(range(1, 1000))
    return lambda done, total: action() if next(calls) == call else None


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("call", [1, 4, 6, 12, 15, 19])
def test_interrupted_training_resumes_exactly(tmp_path, trained, call):
    path = tmp_path / "column.pcdyn"
    with pytest.raises(KeyboardInterrupt):
        train(path, epochs=2, progress=stop_at(call, interrupt))
    rest = []
    done = train(path, epochs=2, resume=True, progress=lambda *place: rest.append(place))
    assert done.resumed and len(rest) == 24 - call
    assert eqx.tree_equal(done.column, trained, pc.load(path).model)


def test_the_file_on_disk_during_training_resumes_exactly(tmp_path, trained):
    path, copy = tmp_path / "column.pcdyn", tmp_path / "copy.pcdyn"
    train(path, epochs=2, save_every=0, progress=stop_at(1, lambda: shutil.copy(path, copy)))
    assert pc.load(copy).state.time == 500
    assert eqx.tree_equal(train(copy, epochs=2, resume=True).column, trained)


@pytest.mark.slow
def test_killed_training_resumes_exactly(tmp_path, trained):
    program = (
        f"import runpy, signal, sys; test = runpy.run_path({__file__!r}); "
        "kill = test['stop_at'](1, lambda: signal.raise_signal(signal.SIGKILL)); "
        "test['train'](sys.argv[1], epochs=2, save_every=0, progress=kill)"
    )
    path = tmp_path / "column.pcdyn"
    assert subprocess.run([sys.executable, "-c", program, path]).returncode == -signal.SIGKILL
    assert pc.load(path).state.time == 500
    assert eqx.tree_equal(train(path, epochs=2, resume=True).column, trained)


def test_the_default_resumes_a_column_of_a_named_size(tmp_path, trained):
    path = tmp_path / "column.pcdyn"
    with pytest.raises(KeyboardInterrupt):
        train(path, epochs=2, progress=stop_at(15, interrupt))
    options = {"epochs": 2, "sensor": SENSOR, "resume": True}
    with pytest.raises(pc.InputError, match="not auto"):
        pc.train(RECORDINGS, path, **options)
    notes = pc.io.describe(path)["notes"]
    notes["training"]["column"] = "paper"
    pc.save(path, *pc.load(path), notes=notes)
    with pytest.raises(pc.InputError, match="paper, not small"):
        pc.train(RECORDINGS, path, column="small", **options)
    assert eqx.tree_equal(pc.train(RECORDINGS, path, **options).column, trained)
    assert pc.io.describe(path)["notes"]["training"]["column"] == "paper"


def test_an_earlier_result_is_never_replaced_by_accident(tmp_path):
    path = tmp_path / "column.pcdyn"
    train(path)
    before = path.read_bytes()
    for options, message in [
        ({}, "resume=.*overwrite="),
        ({"resume": True, "seed": 1}, "seed 0, not 1"),
        ({"resume": True, "recordings": RECORDINGS[:1]}, "other recordings"),
        ({"overwrite": True, "recordings": recording(0, 9, (5, 9))}, "outside"),
        ({"overwrite": True, "recordings": RECORDINGS[0][:0]}, "no events"),
    ]:
        with pytest.raises(pc.InputError, match=message):
            train(path, **options)
        assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "sensor="),
        ({"sensor": "640x480", "downsample": 1}, "downsample= or crop="),
        ({"sensor": "16x16", "column": "paper"}, 'column="auto"'),
        ({"sensor": "4x4", "downsample": 2}, "at least 4 pixels.*downsample="),
        ({"sensor": "4x4", "column": "papre"}, "Did you mean 'paper'"),
        ({"sensor": "5x4", "column": tiny_column()}, "gives 5x4 pixels.*takes 4x4"),
        ({"sensor": "4x4", "epochs": 0}, "epochs="),
    ],
)
def test_training_that_cannot_start(options, message):
    with pytest.raises(pc.InputError, match=message):
        pc.train(RECORDINGS, **options)


def test_encoded_spikes_are_those_of_one_run(tmp_path, trained):
    events = RECORDINGS[0]
    run = pc.simulate(trained.freeze(), whole(events), until=3000.0, dt=0.5, record="*.spikes")
    found = pc.encode(trained, RECORDINGS[::-1], tmp_path, sensor=SENSOR)
    for name in ("input", "simple"):
        np.testing.assert_array_equal(found.counts[name][1], run[f"{name}.spikes"].sum(0))
        np.testing.assert_array_equal(np.load(tmp_path / "counts.npz")[name], found.counts[name])
    step, cell = np.nonzero(run["simple.spikes"].reshape(6000, -1))
    spikes = np.load(tmp_path / "simple_spikes.npy")
    spikes = spikes[spikes["recording"] == 1]
    assert len(spikes) > 100
    np.testing.assert_array_equal(spikes["t"] - events.t[0], 1000 * np.asarray(run.ts)[step])
    np.testing.assert_array_equal(spikes["cell"], cell)


def test_the_controls_delete_as_many_spikes_as_the_inhibition(tmp_path, trained):
    found = pc.encode(trained, RECORDINGS, tmp_path, sensor=SENSOR, controls="all")
    bare = pc.encode(trained.without("simple_distant"), RECORDINGS, sensor=SENSOR)
    kept, free = found.counts["simple"], bare.counts["simple"]
    assert bare.deleted is None and found.deleted == {"simple": free.sum() - kept.sum()}
    assert kept.sum() < 0.9 * free.sum()
    assert f"deleted {free.sum() - kept.sum():,} spikes" in repr(found)
    saved = np.load(tmp_path / "counts.npz")
    np.testing.assert_array_equal(saved["simple_without"], free)
    after, during = saved["simple_random_after"], saved["simple_random_during"]
    np.testing.assert_array_equal(after.sum((1, 2, 3)), kept.sum((1, 2, 3)))
    assert (after <= free).all() and during.sum() == pytest.approx(kept.sum(), rel=0.05)
    assert found.to_pandas()["simple"].tolist() == kept.sum((1, 2, 3)).tolist()
    assert not pc.encode(trained, RECORDINGS[1], sensor=SENSOR, controls="none").controls
    with pytest.raises(pc.InputError, match="needs simple_distant or top_down"):
        pc.encode(trained.without("simple_distant"), RECORDINGS, sensor=SENSOR, controls="all")


def test_encoding_that_finds_damage_leaves_no_folder(tmp_path, trained):
    with pytest.raises(pc.InputError, match="outside"):
        pc.encode(trained, recording(0, 9, (5, 9)), tmp_path / "out", sensor=SENSOR)
    assert not any(tmp_path.iterdir())


def test_a_damaged_checkpoint_or_a_users_own_notes_are_not_resumed(tmp_path, trained):
    path = tmp_path / "column.pcdyn"
    train(path)
    path.write_bytes(path.read_bytes().replace(b'"shown": 4', b'"shown": 0'))
    with pytest.raises(pc.InputError, match="corrupt"):
        train(path, resume=True)
    pc.save(path, trained, notes={"training": "two epochs", "progress": "done"})
    with pytest.raises(pc.InputError, match="not written by train"):
        train(path, resume=True)
    assert pc.encode(path, RECORDINGS[1], sensor=SENSOR).trained_on is None


def test_encoding_reads_times_as_training_did(tmp_path):
    events = RECORDINGS[1].copy()
    events.t = (events.t - events.t[0]) // 1000
    column = train(tmp_path / "column.pcdyn", events, time_unit="ms").column
    found = pc.encode(tmp_path / "column.pcdyn", events).counts["simple"]
    events.t *= 1000
    np.testing.assert_array_equal(found, pc.encode(column, events, sensor=SENSOR).counts["simple"])


def test_a_long_silence_is_skipped_and_keeps_the_clock():
    events = np.rec.fromarrays([[7, 10**12], [0, 0], [0, 0], [1, 1]], names="t,x,y,p")
    first, silent, last = streaming.blocks(pc.read_events(events, sensor=SENSOR))
    assert [len(block.channels) for block in (first, silent, last)] == [1, 0, 1]
    into_block = last.input.times()[0] - first.duration - silent.duration
    assert 1000 * into_block == pytest.approx(10**12 - last.start_us, abs=1)


def command(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


@pytest.mark.slow
def test_the_commands_from_recordings_to_decoding(tmp_path):
    data = tmp_path / "data"
    path = tmp_path / "column.pcdyn"
    out = tmp_path / "out"
    for label, columns in {"<b>left": (0, 13), "right": (13, 26)}.items():
        (data / label).mkdir(parents=True)
        for n in range(5):
            np.save(data / label / f"{n}.npy", np.repeat(recording(n, 50, columns), 6))
    (data / "README.txt").write_text("Two classes.")
    assert command("info", data, "--json")["events"] == 6000

    options = ["--sensor", "26x8", "--downsample", "2", "--json"]
    assert command("train", data / "right", "--save", path, *options)["width"] == 13
    assert command("info", path, "--json")["notes"]["progress"]["shown"] == 10
    assert "simple: LIF" in command("info", path)

    found = command("encode", path, data, "--out", out, "--json")
    assert found == json.loads((out / "results.json").read_text())
    assert (found["events"], found["trained_on"], found["decoding_input"]) == (6000, 5, 1.0)
    assert found["classes"] == {"<b>left": 5, "right": 5} and found["decoding"] > 0.8
    assert found["chance"] == 0.5 and found["conditions"]["without"]["complex"]["decoding"] > 0.8
    page = (out / "report.html").read_text()
    assert "&lt;b&gt;left" in page and "<b>left" not in page


@pytest.mark.slow
@pytest.mark.parametrize(("size", "side"), [("paper", 31), ("small", 13)])
def test_the_named_sizes_are_those_of_column(size, side):
    found = pc.train(RECORDINGS[1], column=size, sensor=(side, side)).column
    assert repr(found) == repr(pc.column("lif", size, sensor=(side, side)))


def edge(sensor, angle, each, rng):
    """An edge that crosses the sensor in 200 ms, with about so many events from each pixel."""
    y, x = np.repeat(np.indices(sensor).reshape(2, -1), rng.poisson(each, np.prod(sensor)), 1)
    along = x * np.cos(angle) + y * np.sin(angle) + rng.normal(0, 0.5, len(x))
    t = (200_000 * (along - along.min()) / np.ptp(along)).astype(int)
    return np.sort(np.rec.fromarrays([t, x, y, np.ones_like(t)], names="t,x,y,p"), order="t")


@pytest.mark.slow
@pytest.mark.parametrize(("sensor", "each"), [((16, 16), 3), ((48, 64), 1), ((48, 64), 10)])
def test_both_layers_carry_the_class_on_any_sensor(sensor, each):
    rng = np.random.default_rng(0)
    labels = np.arange(60) % 4
    films = [edge(sensor, k * np.pi / 4, each, rng) for k in labels]
    column = pc.train(films, sensor=sensor).column
    found = pc.encode(column, films, labels=labels, sensor=sensor)
    assert min(found.conditions["with"][x]["decoding"] for x in ("simple", "complex")) > 0.7


@pytest.mark.slow
def test_both_layers_carry_real_digits(shared):
    files = sorted((shared / "data/events/nmnist").glob("*/*.bin"))[::4]
    found = pc.encode(pc.train(files).column, files).conditions["with"]
    assert found["simple"]["decoding"] > 0.7 and found["complex"]["decoding"] > 0.7
    assert found["simple"]["deleted_share"] > 0.4


def test_info_on_responses(tmp_path):
    path = tmp_path / "cell.csv"
    path.write_text("time_ms,stim,Vm (mV)\n0,0,1\n500,1,\n1000,1,3\n")
    found = command("info", path, "--json")
    assert [found[key] for key in ("samples", "last_s", "missing", "needs")] == [3, 1.0, 1, None]
    path.write_text("time,stim,\x1b[2Jv\n0,0,1\n500,1,2\n")
    text = command("info", path)
    assert "--time-unit" in text and "\x1b" not in text
