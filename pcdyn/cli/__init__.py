"""The command line. Each command parses, calls the library and prints."""

import sys

import typer

from pcdyn.cli import encode, explore, fit, info, reproduce, train
from pcdyn.cli.common import use_compilation_cache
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
    use_compilation_cache()
    try:
        app()
    except (InputError, SimulationError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
