import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor

import joblib
import pytest

import pcdyn as pc
from pcdyn.core.workers import in_parallel

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.CRITICAL}


def study(run):
    return pc.studies.Study(name="fails", run=run)


@pytest.fixture
def distributed():
    return pytest.importorskip("distributed")


@pytest.fixture
def threaded(distributed):
    """A cluster whose one worker lives in this process."""
    options = {"processes": False, "protocol": "tcp", "threads_per_worker": 1}
    with distributed.LocalCluster(n_workers=1, **options, **LOOPBACK) as cluster:
        yield cluster


def test_a_dead_local_worker_is_an_error():
    with pytest.raises(pc.SimulationError, match="A worker died"):
        pc.studies.run(study(lambda seed: os._exit(9)), [1, 2], jobs=2)


def test_a_task_that_the_scheduler_gives_up_is_an_error(distributed):
    import dask

    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        distributed.LocalCluster(n_workers=1, threads_per_worker=1, **LOOPBACK) as cluster,
        pytest.raises(pc.SimulationError, match="A worker died"),
    ):
        address = cluster.scheduler_address
        pc.studies.run(study(lambda seed: os._exit(9)), [1], scheduler=address)


def test_a_cluster_that_has_lost_its_last_worker_is_an_error(distributed, threaded):
    with distributed.Client(threaded), joblib.parallel_config("dask", wait_for_workers_timeout=1):
        threaded.scale(0)
        while threaded.scheduler.workers:
            time.sleep(0.05)
        with pytest.raises(pc.SimulationError, match="no worker for 1 s"):
            pc.compare_groups({"a": (), "b": ()})


def test_results_that_die_with_the_last_worker_do_not_hang(distributed, threaded):
    def rest_of(results):
        try:
            return list(results)
        except pc.SimulationError as error:
            assert "no worker for 1 s" in str(error)
            return None

    # The client closes first, which would free the thread from a wait without end.
    with (
        ThreadPoolExecutor(1) as thread,
        distributed.Client(threaded),
        joblib.parallel_config("dask", wait_for_workers_timeout=1),
    ):
        results = in_parallel(abs, [(-1,), (-2,), (-3,)], None)
        first = next(results)
        while any(worker.processing for worker in list(threaded.scheduler.workers.values())):
            time.sleep(0.05)
        threaded.scale(0)
        while threaded.scheduler.workers:
            time.sleep(0.05)
        rest = thread.submit(rest_of, results).result(timeout=30)
    assert rest is None or sorted([first, *rest]) == [1, 2, 3]


def test_tasks_that_the_scheduler_cancels_are_an_error(distributed, threaded):
    def calls():
        yield (-1,)
        client.cancel([distributed.Future(key, client) for key in list(client.futures)])

    with (
        distributed.Client(threaded) as client,
        joblib.parallel_config("dask", resources={"that no worker has": 1}),
        pytest.raises(pc.SimulationError, match="cancelled"),
    ):
        list(in_parallel(abs, calls(), None))


def test_an_error_on_a_cluster_comes_back_as_it_is(threaded):
    with pytest.raises(pc.InputError, match="must return a dictionary"):
        pc.studies.run(study(lambda seed: 3), [1, 2, 3], scheduler=threaded.scheduler_address)
