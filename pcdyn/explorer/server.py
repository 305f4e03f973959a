"""The explorer's server, which only this computer can reach.

It keeps no state: each request names every setting. So a page can lose its connection, or outlive
the server, and still catch up.
"""

import asyncio
import socket
from collections.abc import Callable
from typing import Any

from threadpoolctl import threadpool_limits
from tornado.httpserver import HTTPServer
from tornado.netutil import bind_sockets
from tornado.web import Application, RequestHandler

from pcdyn.core.errors import InputError, SimulationError, option_error
from pcdyn.explorer.content import content
from pcdyn.explorer.matching import matched
from pcdyn.explorer.page import page
from pcdyn.explorer.settings import SLIDERS, Settings

LOOPBACK = "127.0.0.1"
_LOCAL_HOST_NAMES = r"(localhost|127\.0\.0\.1)"


class _SettingsHandler(RequestHandler):
    """Calls a function with the settings in the query, and sends its answer or its error."""

    def initialize(self, answer: Callable[[Settings], Any]) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        self.answer = answer

    def get(self) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        texts = {name: self.get_query_argument(name) for name in self.request.query_arguments}
        try:
            self.write(self.answer(Settings.parse(texts)))
        except (InputError, SimulationError) as error:
            self.set_status(400)
            self.write({"error": str(error)})


def serve(port: int, on_ready: Callable[[str], None]) -> None:
    """Serve until interrupted, after calling `on_ready` with the URL. Port 0 takes a free one."""
    try:
        sockets = bind_sockets(port, LOOPBACK)
    except OSError as error:
        raise option_error(
            "Cannot listen on port {}: {}. Choose another with port=.", port, error.strerror
        ) from error

    # Compile before the first visitor waits for it. A tiny mass has a solver of its own.
    content(Settings())
    content(Settings(mass=SLIDERS["mass"].low))
    application = _application()

    with threadpool_limits(1):  # On such small matrices, threads only wait for each other.
        asyncio.run(_listen(application, sockets, on_ready))


def _application() -> Application:
    """The page at "/", and the two addresses that its script asks for JSON."""
    html = page()
    application = Application()
    # Answer only requests that name this computer. Otherwise another site could point its own name
    # at this address, and reach the server through the user's browser (DNS rebinding).
    application.add_handlers(
        _LOCAL_HOST_NAMES,
        [
            ("/", _SettingsHandler, {"answer": lambda settings: html}),
            ("/content", _SettingsHandler, {"answer": content}),
            ("/matched", _SettingsHandler, {"answer": matched}),
        ],
    )
    return application


async def _listen(
    application: Application, sockets: list[socket.socket], on_ready: Callable[[str], None]
) -> None:
    """Answer requests on the sockets until this task is cancelled."""
    server = HTTPServer(application)
    server.add_sockets(sockets)
    try:
        _, port = sockets[0].getsockname()
        on_ready(f"http://{LOOPBACK}:{port}/")
        await asyncio.Event().wait()  # Nothing sets it, so this waits for ever.
    finally:
        server.stop()
