"""`pcdyn explore`: serve the interactive step response."""

import threading
import webbrowser
from typing import Annotated

import typer

from pcdyn.core.errors import import_extra


def command(
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="The port, or 0 for any free one.")
    ] = 5006,
    no_browser: Annotated[
        bool, typer.Option("--no-browser", help="Do not open a browser.")
    ] = False,
) -> None:
    """Serve the interactive step response, to this computer only.

    Example: pcdyn explore --port 8000 --no-browser
    """
    import_extra("bokeh", "explore")
    typer.echo("Compiling the model…", err=True)
    from pcdyn.explorer.server import serve

    def announce(url: str) -> None:
        typer.echo(f"The explorer is at {url} (Ctrl-C stops it)")
        if not no_browser:
            # Opening a text browser blocks until it closes.
            threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()

    try:
        serve(port, announce)
    except KeyboardInterrupt:
        typer.echo("Stopped.")
