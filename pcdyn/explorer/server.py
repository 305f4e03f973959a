"""The explorer's server, which only this computer can reach."""

import asyncio
from collections.abc import Callable

from bokeh.application import Application
from bokeh.application.handlers import FunctionHandler
from bokeh.server.server import BaseServer
from bokeh.server.tornado import BokehTornado
from tornado.httpserver import HTTPServer
from tornado.ioloop import IOLoop
from tornado.netutil import bind_sockets

from pcdyn.core.errors import option_error
from pcdyn.explorer.curves import Settings, curves
from pcdyn.explorer.page import build

LOOPBACK = "127.0.0.1"


def serve(port: int, on_ready: Callable[[str], None]) -> None:
    """Serve until interrupted, after calling `on_ready` with the URL. Port 0 takes a free one."""
    try:
        sockets = bind_sockets(port, LOOPBACK)
    except OSError as error:
        raise option_error(
            "Cannot listen on port {}: {}. Choose another with port=.", port, error.strerror
        ) from error
    port = sockets[0].getsockname()[1]
    curves(Settings())  # Compile before the first visitor waits for it.

    async def listen() -> None:
        site = BokehTornado(
            Application(FunctionHandler(build)),
            extra_websocket_origins=[f"{LOOPBACK}:{port}", f"localhost:{port}"],
        )
        http = HTTPServer(site)
        http.add_sockets(sockets)
        BaseServer(IOLoop.current(), site, http).start()
        on_ready(f"http://{LOOPBACK}:{port}/")
        await asyncio.Event().wait()

    asyncio.run(listen())
