"""Progress, shown as a bar or told to a function of the user's."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from tqdm import tqdm

from pcdyn.core.errors import InputError

OnProgress: TypeAlias = Callable[[int, int], None]
"""A function that is called with the amount of work done and its total."""

ProgressOption: TypeAlias = bool | OnProgress | None
"""What every `progress=` takes: True for a bar, or a function to call."""


# The members of a batch each report a share of a step, and those add up to within this.
_STEP_ROUNDING = 1e-3


def check_progress(progress: object) -> None:
    """Refuse what is no `ProgressOption`."""
    if not (progress is None or isinstance(progress, bool) or callable(progress)):
        raise InputError(
            f"progress must be True, False or a function of (done, total), not {progress!r}."
        )


@contextlib.contextmanager
def reporting(progress: ProgressOption) -> Iterator[OnProgress]:
    """The function ``report(done, total)`` that does what a `progress=` argument asks for."""
    check_progress(progress)
    if callable(progress):
        yield progress
    elif not progress:
        yield lambda done, total: None
    else:
        with tqdm() as bar:

            def report(done: int, total: int) -> None:
                bar.total = total
                bar.update(done - bar.n)

            yield report


class StepCounter:
    """Adds up the steps that an engine takes, on any thread, and passes their sum to a listener.

    Compiled code holds on to this object, so another would compile again. But the listener can
    change.

    Attributes:
        total: The steps in a run.
        is_shown: Whether an engine need report at all.
    """

    def __init__(self, total: int, is_shown: bool = True) -> None:
        self.total = total
        self.is_shown = is_shown
        self._done = 0.0
        self._listener: OnProgress | None = None
        self._lock = threading.Lock()

    def listen(self, listener: OnProgress | None) -> None:
        """Count from 0, for another listener."""
        with self._lock:
            self._listener = listener
            self._done = 0.0

    def __call__(self, steps: Any) -> None:
        """Count some more steps."""
        if not self.is_shown or not steps:
            return
        with self._lock:
            self._done += float(steps)
            done = min(int(self._done + _STEP_ROUNDING), self.total)
            if done == self.total:
                self._done = 0.0  # The caller's compiled function may run again.
            if self._listener is not None:
                self._listener(done, self.total)


QUIET = StepCounter(0, is_shown=False)
"""The counter of a run that reports nothing."""
