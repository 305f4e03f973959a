"""The explorer's server, which only this computer can reach.

It keeps no state: each request names every setting. So a page can lose its connection, or outlive
the server, and still catch up.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from threadpoolctl import threadpool_limits
from tornado.httpserver import HTTPServer
from tornado.netutil import bind_sockets
from tornado.web import Application, RequestHandler

from pcdyn.core.errors import InputError, SimulationError, option_error
from pcdyn.explorer.matching import matched
from pcdyn.explorer.page import content, page
from pcdyn.explorer.settings import SLIDERS, Settings

LOOPBACK = "127.0.0.1"


class _Answer(RequestHandler):
    """Sends what a function makes of the settings in the query, or why it cannot."""

    def initialize(self, make: Callable[[Settings], Any]) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        self.make = make

    def get(self) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        texts = {name: self.get_query_argument(name) for name in self.request.query_arguments}
        try:
            self.write(self.make(Settings.parse(texts)))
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
    port = sockets[0].getsockname()[1]
    # Compile before the first visitor waits for it. A tiny mass has a solver of its own.
    for settings in Settings(), Settings(mass=SLIDERS["mass"].low):
        content(settings)
    html = page()
    routes = {"/": lambda _: html, "/content": content, "/matched": matched}

    async def listen() -> None:
        site = Application()
        # By name too, so that no other site can pass itself off as this address.
        site.add_handlers(
            r"(localhost|127\.0\.0\.1)",
            [(path, _Answer, {"make": make}) for path, make in routes.items()],
        )
        (http := HTTPServer(site)).add_sockets(sockets)
        try:
            on_ready(f"http://{LOOPBACK}:{port}/")
            await asyncio.Event().wait()
        finally:
            http.stop()

    with threadpool_limits(1):  # On such small matrices, threads only wait for each other.
        asyncio.run(listen())
