"""What commands show in a terminal: text that is safe to print, and a progress bar."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


def printable(text: str) -> str:
    """One line without control codes, which a file's name or content could send to the terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)


def print_lines(text: str) -> None:
    """Print text of several lines, each of them `printable`."""
    print("\n".join(printable(line) for line in text.split("\n")))


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float, float | None], None]]:
    """Show a progress bar on stderr, if that is a terminal. Yields ``update(done, total)``."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress, TimeElapsedColumn

    console = Console(stderr=True)
    # Rich's last column is the time remaining. Show the time elapsed in its place.
    columns = [*Progress.get_default_columns()[:-1], TimeElapsedColumn()]
    with Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=False,  # Rich would send whatever is printed meanwhile to stderr.
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task(escape(printable(label)), total=None)

        def update(done: float, total: float | None) -> None:
            bar.update(task, completed=done, total=total)

        yield update
