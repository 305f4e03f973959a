"""The command line. Each command parses, calls the library and prints.

This file lists the commands, and turns errors into exit statuses. Each command is the function
`command` in the file of its name, and that function's docstring is its `--help`. Read `train.py`
first, which is the simplest. The commands share these:

- `options.py`: the options that several of them take. `responses.py` has those for recordings.
- `flags.py`: rewording the library's messages to name flags.
- `terminal.py`: safe text, and the progress bar.
- `process.py`: settings of the whole process, such as the compilation cache.

`--help` must not wait for JAX, NumPy or matplotlib, so whatever needs them is imported on use.
"""

import sys
from typing import NoReturn

import typer

from pcdyn.cli import encode, evoked, explore, fit, info, reproduce, train
from pcdyn.cli.flags import with_flags
from pcdyn.cli.process import (
    collect_garbage_less,
    escape_missing_letters,
    keep_interrupts,
    use_compilation_cache,
)
from pcdyn.cli.terminal import printable
from pcdyn.core.errors import InputError, SimulationError

_FAILED_RUN = 1
_BAD_INPUT = 2

app = typer.Typer(
    help="Differentiable predictive-coding dynamics.\n\nExample: pcdyn reproduce step-response",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("reproduce")(reproduce.command)
app.command("fit")(fit.command)
app.command("evoked")(evoked.command)
app.command("info")(info.command)
app.command("train")(train.command)
app.command("encode")(encode.command)
app.command("explore")(explore.command)


def main() -> None:
    """Run a command. Bad input exits with status 2, and a failed run with status 1."""
    collect_garbage_less()
    escape_missing_letters()
    use_compilation_cache()
    keep_interrupts()
    try:
        app()
    except InputError as error:
        _fail(with_flags(error.args[0]), _BAD_INPUT)
    except SimulationError as error:
        _fail(with_flags(error.args[0]), _FAILED_RUN)
    except OSError as error:
        _fail(f"{error}. Check the path, its permissions and the free space.", _BAD_INPUT)


def _fail(message: str, status: int) -> NoReturn:
    """Print a message on one line of stderr, and exit."""
    lines = [printable(line) for line in message.splitlines()]
    print("Error:", *lines, file=sys.stderr)
    sys.exit(status)
