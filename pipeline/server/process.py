"""Run the application under uvicorn until a signal, then drain it."""

import signal
import socket
from collections.abc import Callable

import uvicorn
from starlette.applications import Starlette

from headrace import limits


def listen(host: str, port: int) -> socket.socket:
    """Claim the address before the models open, so that a port in use is reported at once."""
    listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets it only on sockets that it made
    return listener


async def serve(app: Starlette, listener: socket.socket, announce: Callable[[], None]) -> None:
    """On SIGTERM or Ctrl-C, stop accepting, finish the requests under way, and return."""
    config = uvicorn.Config(app, log_level="warning", access_log=False, timeout_graceful_shutdown=limits.DRAIN_SECONDS)
    server = uvicorn.Server(config)
    # Once drained, uvicorn raises the signal again for the handler it found, which would skip closing the engines.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)
    announce()
    await server.serve([listener])
