"""`simulate` tells a function of the user's how far it has come."""

import threading

import diffrax
import jax
import jax.numpy as jnp
import pytest

import pcdyn as pc

CELL = pc.Circuit(cell=pc.LIF(1))
LAYER = pc.Hierarchy(u=pc.Massless())
STEPS = 20_000


class Reports(list):
    def __call__(self, done, total):
        self.append((done, total))

    def count_up_once(self, total=STEPS):
        done = [done for done, _ in self]
        return done == sorted(done) and self[-1] == (total, total) and done.count(total) == 1


def voltage(current, engine, progress):
    options = {"engine": engine, "progress": progress}
    return pc.simulate(CELL, current, duration=STEPS, dt=1.0, **options).state.flow


@pytest.mark.parametrize("engine", ["events", "masked"])
def test_each_run_reports_to_its_own_function_without_compiling(engine, compilations):
    first, second = Reports(), Reports()
    voltage(1.0, engine, first)
    compilations.clear()
    voltage(1.0, engine, second)
    assert not compilations
    assert first.count_up_once() and second.count_up_once()


@pytest.mark.parametrize("engine", ["events", "masked"])
def test_a_compiled_function_keeps_its_own_listener(engine):
    inside, outside = Reports(), Reports()
    run = jax.jit(lambda current: voltage(current, engine, inside))
    for _ in range(2):
        inside.clear()
        jax.block_until_ready(run(1.0))
        voltage(1.0, engine, outside)
        assert inside.count_up_once()
    assert outside.count((STEPS, STEPS)) == 2


@pytest.mark.parametrize("engine", ["events", "masked"])
def test_a_batch_counts_as_one_run(engine):
    reports = Reports()
    jax.vmap(lambda current: voltage(current, engine, reports))(jnp.arange(3.0))
    assert reports.count_up_once()


def test_a_run_on_another_thread_has_its_own_count():
    outer, inner = Reports(), Reports()

    def run_another(done, total):
        if not outer:
            thread = threading.Thread(target=voltage, args=(1.0, "events", inner))
            thread.start()
            thread.join()
        outer(done, total)

    voltage(1.0, "events", run_another)
    assert outer.count_up_once() and inner.count_up_once()


@pytest.mark.parametrize("engine", ["events", "masked"])
def test_the_function_may_raise(engine):
    def cancel(done, total):
        raise TimeoutError

    with pytest.raises(TimeoutError):
        voltage(1.0, engine, cancel)
    reports = Reports()
    voltage(1.0, engine, reports)
    assert reports.count_up_once()


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_hierarchy_reports_at_its_end(transform):
    reports = Reports()
    options = {"until": 1.0, "dt": 0.125, "solver": diffrax.Euler(), "progress": reports}
    transform(lambda level: pc.simulate(LAYER, level, **options))(1.0)
    jax.effects_barrier()
    assert reports == [(8, 8)]


@pytest.mark.parametrize("model", [CELL, LAYER])
def test_anything_else_is_refused(model):
    with pytest.raises(pc.InputError, match="progress must be True, False or a function"):
        pc.simulate(model, until=1.0, dt=0.5, progress="yes")
