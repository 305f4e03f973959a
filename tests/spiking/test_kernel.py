"""What is particular to the kernel: threads, derivatives, its cache, and safety."""

import _thread
import os
import threading
import time

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pcdyn as pc
from pcdyn.core.faults import collected
from pcdyn.spiking.engine import run as engines
from pcdyn.spiking.engine.kernel import cache, host, memory, run

SOURCE = "@compiled\ndef stage(frame, step, thread, threads):\n    frame[0] = step + 1\n"


def mixed(size=300):
    """Sparse and dense wiring, delays, learning, both totals, a modulator and three inputs."""
    rule, rng = pc.STDP(0.02, 0.021, 3.0), np.random.default_rng(0)
    circuit = pc.Circuit(
        input=pc.SpikeSource(70),
        cells=pc.LIF(size, v_start=rng.uniform(0, 9, size), refractory=1.0),
        out=pc.Izhikevich(130, v_floor=-85),
        gate=pc.Surprise("cells", tau_fast=5.0, tau_slow=50.0),
        feed=pc.Projection("input", "cells", weight=1.0, rule=rule, incoming_total=70.0),
        local=pc.Projection(
            "cells",
            "cells",
            weight=0.5,
            sign=-1,
            connectivity=pc.Random(0.1),
            delay=lambda n: rng.integers(0, 4, n) / 2,
        ),
        read=pc.Projection(
            "cells",
            "out",
            weight=1.0,
            connectivity=pc.Random(0.2),
            rule=rule,
            modulator="gate",
            outgoing_total=26.0,
        ),
    )
    return circuit, {
        "input": pc.Poisson(40.0, 70) + pc.Events(np.arange(0, 60, 1.5), np.arange(40), size=70),
        "cells": 0.3,
        "out": lambda t: 3 * jnp.sin(t / 9),
    }


def simulate(circuit, inputs, **options):
    options = {
        "until": 60.0,
        "every": 4.0,
        "reset_every": 25.0,
        "record": ["out.*", "cells.spikes"],
    } | options
    return pc.simulate(circuit, inputs, dt=0.5, **options)


@pytest.mark.parametrize("threads", [2, 3])
@pytest.mark.slow
def test_results_do_not_depend_on_threads_pauses_or_pieces(monkeypatch, threads):
    monkeypatch.setattr(host, "cores", lambda: 1)
    alone = simulate(*mixed())
    assert alone["out.spikes"].sum() > 100
    monkeypatch.setattr(run, "_TABLE_BYTES", 0)
    monkeypatch.setattr(run, "_TABLES_PER_STATE", 0.001)
    monkeypatch.setattr(host, "_BUDGET", 2**16)
    monkeypatch.setattr(host, "_UNITS_PER_THREAD", 1)
    monkeypatch.setattr(host, "_BETWEEN_TRIALS", 2)
    monkeypatch.setattr(host, "cores", lambda: threads)
    assert eqx.tree_equal(simulate(*mixed()), alone)


def test_threads_stop_together_between_events(monkeypatch):
    """Only the first thread follows events, so they must not count towards a pause."""
    circuit = pc.Circuit(input=pc.SpikeSource(1), cells=pc.LIF(200))
    events, options = pc.Events(np.arange(0, 2e4, 2.0)), {"record": "*.spikes", "every": 2e4}
    monkeypatch.setattr(host, "_BUDGET", 2**13)
    monkeypatch.setattr(host, "_UNITS_PER_THREAD", 1)
    monkeypatch.setattr(host, "_BETWEEN_TRIALS", 2)
    monkeypatch.setattr(host, "cores", lambda: 2)
    found = pc.simulate(circuit, {"input": events, "cells": 2.0}, until=2e4, dt=1.0, **options)
    assert found["input.spikes"] == 1e4 and np.ptp(found["cells.spikes"]) == 0


@pytest.mark.slow
def test_forward_mode_in_the_kernel_matches_finite_differences(x64, monkeypatch):
    circuit, inputs = mixed()
    paths = "gate.gain", "out.a", "feed.rule.a_plus", "local.weight"

    def outcome(point):
        found = simulate(pc.replace(circuit, dict(zip(paths, point, strict=True))), inputs)
        return (
            found["out.u"].sum()
            + jnp.sum(found.state["read.weight"] ** 2 * 1e3)
            + found.state["cells.v"].sum()
        )

    monkeypatch.setattr(engines, "run_masked", None)
    monkeypatch.setattr(run, "_TABLE_BYTES", 0)
    monkeypatch.setattr(run, "_TABLES_PER_STATE", 0.02)
    point = np.array([1.0, 0.02, 0.02, 0.5])
    expected = [(outcome(point + h) - outcome(point - h)) / 2e-8 for h in 1e-8 * np.eye(4)]
    np.testing.assert_allclose(jax.jit(jax.jacfwd(outcome))(point), expected, rtol=1e-3)


def test_a_runge_kutta_step_runs_in_the_kernel(x64):
    circuit = pc.Circuit(cell=pc.LIF(1, tau=4.0, refractory_drop=None))
    found = pc.simulate(circuit, 1.0, until=6.0, dt=0.25, solver=diffrax.Tsit5(), engine="events")
    assert found.state["cell.v"] == pytest.approx(4 * (1 - np.exp(-1.5)), rel=1e-8)


def test_no_name_enters_the_source():
    odd = "odd'\nname"

    class Odd(pc.LIF):
        def initial_flow(self):
            return {"v": 0.0, odd: 0.0}

        def vector_field(self, flow, current):
            return {"v": -flow["v"], odd: 1.2345}

    found = pc.simulate(pc.Circuit(peculiar=Odd(2, refractory_drop=None)), until=2.0, dt=1.0)
    np.testing.assert_allclose(found.state[f"peculiar.{odd}"], 2.469)
    (source,) = [source for source in cache._COMPILED if "1.2345" in source]
    assert "odd" not in source.lower() and "peculiar" not in source


@pytest.mark.parametrize(
    ("where", "change"),
    [
        (lambda x: x.parts["local"].wiring.block, lambda x: x + 300),
        (lambda x: x.parts["local"].wiring.by_source.starts, lambda x: -x),
        (lambda x: x.parts["local"].wiring.by_source.starts, lambda x: x[::-1]),
        (lambda x: x.parts["read"].wiring.source_by_block, lambda x: x + 1),
        (lambda x: x.parts["local"].wiring.block, lambda x: x[1:]),
        (lambda x: x.parts["cells"].v_reset, lambda x: jnp.zeros(3)),
    ],
)
@pytest.mark.slow
def test_damaged_arrays_are_refused_before_the_kernel_runs(where, change):
    circuit, inputs = mixed()
    with pytest.raises(pc.InputError):
        simulate(eqx.tree_at(where, circuit, replace_fn=change), inputs)


def test_a_sampler_that_gives_too_few_rows_is_refused():
    class Short(pc.Step):
        def counted(self, dt):
            return self

        def sampler(self, dt):
            return lambda first, count: jnp.ones((1, 64))

    with pytest.raises(pc.InputError, match="a row for each step"):
        pc.simulate(pc.Circuit(cells=pc.LIF(64)), Short(), until=64.0, dt=1.0)


def test_a_traced_clock_does_not_wrap():
    circuit = pc.Circuit(cell=pc.LIF(1))
    state = pc.simulate(circuit, until=1.0, dt=1.0).state
    late = eqx.tree_at(lambda x: x.clock, state, jnp.int32(2_000_000_000))
    with pytest.raises(Exception, match="must end within"):
        jax.block_until_ready(jax.jit(lambda x: pc.simulate(circuit, state=x, duration=2e8))(late))


def test_the_cache_is_used_and_survives_damage_and_loss(tmp_path, monkeypatch):
    def load():
        stage, frame = cache._compiled(cache._HEADER + SOURCE), np.zeros(1, np.int64)
        memory._STAGE(stage.address)(frame.ctypes.data, 41, 0, 1)
        assert frame[0] == 42
        return stage.cache_hits

    monkeypatch.setenv("PCDYN_CACHE", str(tmp_path))
    assert [load(), load()] == [0, 1]
    (code,) = tmp_path.rglob("*.nbc")
    code.write_bytes(code.read_bytes()[:500] + bytes(500) + code.read_bytes()[1000:])
    assert [load(), load()] == [0, 1]
    cache.folder().chmod(0o777)
    assert load() == 0
    monkeypatch.setenv("PCDYN_CACHE", str(code))
    assert load() == 0


@pytest.mark.slow
def test_ctrl_c_stops_the_work():
    circuit = mixed()[0]
    options = {"record": None, "every": None, "reset_every": None}
    simulate(circuit, {"cells": 1.0}, **options)
    threading.Timer(0.3, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):  # This would take hours.
        simulate(circuit, {"cells": 1.0}, until=1e9, **options)
    used = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - used < 0.1


@pytest.mark.parametrize("engine", ["events", "masked"])
def test_a_progress_bar_reaches_the_end(engine, capsys):
    pc.simulate(pc.Circuit(cell=pc.LIF(1)), until=300.0, dt=1.0, progress=True, engine=engine)
    assert "100 %" in capsys.readouterr().err


def test_numbas_own_cache_folder_gets_no_machine_code(tmp_path, monkeypatch):
    monkeypatch.setenv("PCDYN_CACHE", str(tmp_path / "ours"))
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "shared"))
    cache._compiled(cache._HEADER + SOURCE)
    assert [x.relative_to(tmp_path).parts[0] for x in tmp_path.rglob("*.nbc")] == ["ours"]


def test_the_cache_keeps_what_was_used_last(tmp_path, monkeypatch):
    monkeypatch.setenv("PCDYN_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "_MAX_KEPT", 1)
    cache._compiled(cache._HEADER + SOURCE)
    (used,) = cache.folder().iterdir()
    for age, name in enumerate(["pcdyn_unused", "draft_abandoned", used.name]):
        (cache.folder() / name).mkdir(exist_ok=True)
        os.utime(cache.folder() / name, (9 - age, 9 - age))
    (cache.folder() / "draft_in_progress").mkdir()
    cache._compiled(cache._HEADER + SOURCE)
    cache._prune.cache_clear()  # As in a new process.
    cache._compiled(cache._HEADER + SOURCE + "\n")
    kept = {x.name for x in cache.folder().iterdir()}
    assert {used.name, "draft_in_progress"} < kept and len(kept) == 3


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (pc.InputError, "outside"),
        (KeyboardInterrupt, "interrupted"),
        (MemoryError, "kernel failed"),
    ],
)
def test_a_failure_under_jit_is_reported_after_the_callback(monkeypatch, error, message):
    def fail(*_):
        raise error

    def run(drive):
        with collected() as diagnoses:
            pc.simulate(pc.Circuit(cell=pc.LIF(1)), drive, until=2.0, dt=1.0)
        return diagnoses[0]

    monkeypatch.setattr(host, "advance", fail)
    diagnosis = jax.jit(run)(1.0)
    with pytest.raises((pc.InputError, pc.SimulationError), match=message):
        diagnosis.enforce(None)
