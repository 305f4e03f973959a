"""Settings of the whole process, which a command may make and a library may not."""

import _thread
import atexit
import gc
import io
import os
import sys

import platformdirs

_ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000


def collect_garbage_less() -> None:
    """Save the second that searching the libraries' objects would take, on import and at exit."""
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)


def escape_missing_letters() -> None:
    """Print letters such as ζ and µ as escapes, not errors, if stdout's encoding lacks them."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def use_compilation_cache() -> None:
    """Keep compiled code between commands. Worker processes inherit the setting."""
    folder = platformdirs.user_cache_path("pcdyn") / "compiled"
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(folder))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")


def keep_interrupts() -> None:
    """Repeat a Ctrl-C that lands in JAX's garbage-collection callback, where Python drops it."""
    previous_hook = sys.unraisablehook

    def hook(dropped: "sys.UnraisableHookArgs") -> None:
        if dropped.exc_type is KeyboardInterrupt:
            # From this thread it would be raised in this hook, and dropped again.
            _thread.start_new_thread(_thread.interrupt_main, ())
        else:
            previous_hook(dropped)

    sys.unraisablehook = hook
