"""Calls that worker processes or a Dask cluster make, and an error if a worker dies."""

import asyncio
import contextlib
import queue
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Future
from typing import Any, TypeVar

from pcdyn.core.errors import SimulationError

T = TypeVar("T")

_POLL_SECONDS = 1  # How often a quiet cluster is asked whether it still has workers.
_WORKER_DIED = (
    "A worker died during a task, most often for lack of memory. "
    "Give each worker more memory, or use fewer at once."
)


def in_parallel(
    function: Callable[..., T], calls: Iterable[tuple[Any, ...]], jobs: int | None
) -> Iterator[T]:
    """The function's result for each tuple of arguments, in the order in which they finish.

    Args:
        function: What the workers call.
        calls: The arguments of each call.
        jobs: The number of worker processes, or None for joblib's setting. Inside
            ``joblib.parallel_config("dask")``, that cluster's workers make the calls.

    Raises:
        SimulationError: If a worker dies, and a cluster cannot finish the call on another.
    """
    import joblib

    backend, _ = joblib.parallel.get_active_backend()
    is_dask = hasattr(backend, "client")
    if is_dask and jobs != 1:
        # joblib's own Dask backend waits for ever for a task that the scheduler has given up.
        yield from _on_cluster(backend, function, calls)
        return

    parallel = joblib.Parallel(
        jobs,
        batch_size=1,  # pyright: ignore[reportArgumentType]
        return_as="generator_unordered",
    )
    try:
        yield from parallel(joblib.delayed(function)(*call) for call in calls)  # pyright: ignore[reportReturnType]
    except BrokenExecutor as error:
        raise SimulationError(_WORKER_DIED) from error


def _on_cluster(
    backend: Any, function: Callable[..., T], calls: Iterable[tuple[Any, ...]]
) -> Iterator[T]:
    """`in_parallel` on a cluster, with the client and the settings of joblib's Dask backend."""
    import distributed

    client = backend.client
    finished: queue.SimpleQueue[Future[T]] = queue.SimpleQueue()
    pending: dict[Future[T], distributed.Future] = {}
    try:
        for call in calls:
            task = client.submit(function, *call, pure=False, **backend.submit_kwargs)
            # A finished task's result is still on its worker, and dies with it. So it is fetched in
            # the client's own thread, which leaves this one free to notice that no worker is left.
            fetch = asyncio.run_coroutine_threadsafe(_result_of(task), client.loop.asyncio_loop)
            fetch.add_done_callback(finished.put)
            pending[fetch] = task
        while pending:
            fetch = _next_finished(finished, client, backend.wait_for_workers_timeout)
            del pending[fetch]
            yield fetch.result()
    except distributed.KilledWorker as error:
        raise SimulationError(_WORKER_DIED) from error
    except CancelledError as error:
        raise SimulationError(
            "The Dask scheduler stopped or cancelled the tasks. Start the cluster again."
        ) from error
    finally:
        for fetch, task in pending.items():
            fetch.cancel()
            task.release()  # The scheduler drops a task that no client wants.


async def _result_of(task: Any) -> Any:
    return await task


def _next_finished(finished: queue.SimpleQueue[T], client: Any, patience: float) -> T:
    """Wait for a task, but for at most `patience` seconds without any worker, unless that is 0.

    A scheduler that has lost its last worker would keep the task without a word.
    """
    last_seen = time.monotonic()
    while True:
        with contextlib.suppress(queue.Empty):
            return finished.get(timeout=_POLL_SECONDS)
        has_workers = bool(client.nthreads())
        if has_workers:
            last_seen = time.monotonic()
        elif patience and time.monotonic() - last_seen > patience:
            raise SimulationError(
                f"The Dask cluster has had no worker for {patience:g} s. If they died, which is "
                "most often for lack of memory, start them again with more."
            )
