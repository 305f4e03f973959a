"""Progress, shown as a bar or told to a function of the user's."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from tqdm import tqdm

from pcdyn.core.errors import InputError

OnProgress: TypeAlias = Callable[[int, int], None]
"""A function that is called with the amount of work done and its total."""

ProgressOption: TypeAlias = bool | OnProgress | None
"""What every `progress=` takes: True for a bar, or a function to call."""


@contextlib.contextmanager
def reporting(progress: ProgressOption) -> Iterator[OnProgress]:
    """The function ``report(done, total)`` that does what a `progress=` argument asks for."""
    if callable(progress):
        yield progress
    elif progress is None or progress is False:
        yield lambda done, total: None
    elif progress is True:
        with tqdm() as shown:

            def report(done: int, total: int) -> None:
                shown.total = total
                shown.update(done - shown.n)

            yield report
    else:
        raise InputError(
            f"progress must be True, False or a function of (done, total), not {progress!r}."
        )


class Bar:
    """Counts a run's steps. Its bar opens at the first report, and closes after the last."""

    def __init__(self, steps: int, is_shown: bool) -> None:
        self.steps, self.is_shown = steps, is_shown
        self._bar: Any = None
        self._lock = threading.Lock()

    def __call__(self, steps: Any) -> None:
        if not self.is_shown or not steps:
            return
        with self._lock:
            if self._bar is None:
                layout = "{percentage:3.0f} % |{bar}| {elapsed} gone, {remaining} left"
                self._bar = tqdm(total=self.steps, bar_format=layout)
            self._bar.update(min(float(steps), self.steps - self._bar.n))
            if self._bar.n > self.steps - 1e-3:
                self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None


QUIET = Bar(0, is_shown=False)


@functools.lru_cache(64)
def bar(steps: int) -> Bar:
    """The one bar for runs of this length, since a new object would compile again."""
    return Bar(steps, is_shown=True)
