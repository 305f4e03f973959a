"""The command line. Each command parses, calls the library and prints."""

import atexit
import gc
import io
import sys
from typing import NoReturn

import typer

from pcdyn.cli import encode, explore, fit, info, reproduce, train
from pcdyn.cli.common import keep_interrupts, printable, use_compilation_cache
from pcdyn.cli.options import with_flags
from pcdyn.core.errors import InputError, SimulationError

app = typer.Typer(
    help="Differentiable predictive-coding dynamics.\n\nExample: pcdyn reproduce step-response",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (reproduce, fit, info, train, encode, explore):
    app.command(module.__name__.rpartition(".")[2])(module.command)


def main() -> None:
    """Run a command. Bad input exits with status 2, and a failed run with status 1."""
    # Searching the libraries' objects for garbage, on import and at exit, would take a second.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    # Results and labels have letters such as ζ and µ, which not every terminal's encoding has.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    use_compilation_cache()
    keep_interrupts()
    try:
        app()
    except (InputError, SimulationError) as error:
        _fail(with_flags(error.args[0]), 2 if isinstance(error, InputError) else 1)
    except OSError as error:
        _fail(f"{error}. Check the path, its permissions and the free space.", 2)


def _fail(message: str, status: int) -> NoReturn:
    print("Error:", *map(printable, message.splitlines()), file=sys.stderr)
    sys.exit(status)
