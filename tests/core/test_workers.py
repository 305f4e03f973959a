import logging
import os
import time

import joblib
import pytest

import pcdyn as pc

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


def test_an_error_on_a_cluster_comes_back_as_it_is(threaded):
    with pytest.raises(pc.InputError, match="must return a dictionary"):
        pc.studies.run(study(lambda seed: 3), [1, 2, 3], scheduler=threaded.scheduler_address)
