"""What the commands share: progress, interrupts and the compilation cache."""

import _thread
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import platformdirs


def use_compilation_cache() -> None:
    """Keep compiled code between commands. Worker processes inherit the setting."""
    os.environ.setdefault(
        "JAX_COMPILATION_CACHE_DIR", str(platformdirs.user_cache_path("pcdyn") / "compiled")
    )
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")


def keep_interrupts() -> None:
    """Repeat a Ctrl-C that lands in JAX's garbage-collection callback, where Python drops it."""
    usual = sys.unraisablehook

    def hook(dropped: "sys.UnraisableHookArgs") -> None:
        if dropped.exc_type is KeyboardInterrupt:
            # From this thread it would be raised in this hook, and dropped again.
            _thread.start_new_thread(_thread.interrupt_main, ())
        else:
            usual(dropped)

    sys.unraisablehook = hook


def printable(text: str) -> str:
    """Text without control codes, which a file's name or content could send to the terminal."""
    return "".join(c if c.isprintable() else "?" for c in text)


@contextmanager
def progress(label: str) -> Iterator[Callable[[float, float | None], None]]:
    """Show a progress bar on stderr, if that is a terminal. Yields ``update(done, total)``."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress, TimeElapsedColumn

    console = Console(stderr=True)
    with Progress(
        *Progress.get_default_columns()[:-1],
        TimeElapsedColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task(escape(printable(label)), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
