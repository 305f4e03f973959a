"""The progress of `simulate`, whose reports come from inside compiled code."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike
from tqdm import tqdm

from pcdyn.core.faults import is_traced
from pcdyn.core.progress import QUIET, ProgressOption, StepCounter, reporting

_RUN_BAR_LAYOUT = "{percentage:3.0f} % |{bar}| {elapsed} gone, {remaining} left"
# Idle counters are kept for so many lengths of run.
_MAX_IDLE_COUNTERS = 64

# By their total, the counters that no run is using, with the longest idle first.
_idle_counters: dict[int, StepCounter] = {}
_idle_counters_lock = threading.Lock()


def report_finished(progress: ProgressOption, steps: ArrayLike) -> None:
    """Report a run whose steps are known only at its end. Their number may be traced."""
    if not _is_wanted(progress):
        return

    def report_all(steps: Any) -> None:
        with reporting(progress) as report:
            report(int(steps), int(steps))

    if is_traced(steps):
        jax.debug.callback(report_all, steps)
    else:
        report_all(steps)


@contextlib.contextmanager
def counting_steps(progress: ProgressOption, total: int) -> Iterator[StepCounter]:
    """The counter for a run of `total` steps, which does what a `progress=` argument asks for."""
    if not _is_wanted(progress):
        yield QUIET
        return
    bar = _RunBar()
    listener = progress if callable(progress) else bar

    # Inside the caller's `jit` even a new constant is traced. The run then takes place later, and
    # perhaps many times, so it keeps a counter of its own.
    if is_traced(jnp.zeros(())):
        counter = StepCounter(total)
        counter.listen(listener)
        yield counter
        return

    listeners_errors: list[Exception] = []

    def noting_errors(done: int, total: int) -> None:
        try:
            listener(done, total)
        except Exception as error:
            listeners_errors.append(error)
            raise

    counter = _borrow_counter(total)
    counter.listen(noting_errors)
    try:
        yield counter
        jax.effects_barrier()  # Compiled code may still be running, and have more to report.
    except Exception:
        if listeners_errors:  # JAX has put an error of its own in place of the user's.
            raise listeners_errors[0] from None
        raise
    finally:
        _return_counter(counter)
        bar.close()


def _is_wanted(progress: ProgressOption) -> bool:
    """Whether to report. A function may be false, as is an empty list that can be called."""
    return progress is True or callable(progress)


def _borrow_counter(total: int) -> StepCounter:
    """The counter of the last run of this length, unless another thread's run has it."""
    with _idle_counters_lock:
        return _idle_counters.pop(total, None) or StepCounter(total)


def _return_counter(counter: StepCounter) -> None:
    counter.listen(None)
    with _idle_counters_lock:
        _idle_counters[counter.total] = counter
        if len(_idle_counters) > _MAX_IDLE_COUNTERS:
            longest_idle = next(iter(_idle_counters))
            del _idle_counters[longest_idle]


class _RunBar:
    """A run's bar. It opens at the first report, after compiling, and closes after the last."""

    def __init__(self) -> None:
        self._bar: Any = None

    def __call__(self, done: int, total: int) -> None:
        if self._bar is None:
            self._bar = tqdm(total=total, bar_format=_RUN_BAR_LAYOUT)
        self._bar.update(done - self._bar.n)
        if done == total:
            self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None
