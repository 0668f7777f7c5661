"""The server as a Ray Serve deployment, with an engine in each replica. Needs the extra `ray`."""

import asyncio
import os
from pathlib import Path
from typing import Any

from ray import serve
from starlette.applications import Starlette

from headrace import limits
from headrace.engine import Engine
from headrace.errors import ClosedError
from headrace.server.app import create_app


@serve.deployment(
    # Ray's default of five calls at once would starve the pipeline and `max_batch`, and its queue has no bound.
    max_ongoing_requests=128,
    max_queued_requests=4096,
    graceful_shutdown_timeout_s=limits.DRAIN_SECONDS,
)
@serve.ingress()
class Model:
    """`serve.run(Model.options(num_replicas=2).bind(path, precision="fp16"))` serves the KServe v2 protocol.

    `path` must exist on every node. The model is named after its stem unless `name` is given, and the other
    keywords are those of `Engine.open`.
    """

    async def __init__(  # type: ignore[misc]  # Ray awaits it
        self,
        path: str | os.PathLike[str],
        *,
        name: str | None = None,
        max_request_bytes: int = limits.REQUEST_BYTES,
        **options: Any,
    ) -> None:
        opened: asyncio.Future[Engine] = asyncio.get_running_loop().create_future()
        self._stop = asyncio.Event()

        async def own() -> None:
            """An engine is closed by the task that opened it, and Ray starts and stops a replica in two."""
            async with Engine.open(path, **options) as engine:
                opened.set_result(engine)
                await self._stop.wait()

        self._owner = asyncio.create_task(own())
        either: list[asyncio.Future[Any]] = [opened, self._owner]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if self._owner.done():
            self._owner.result()
        self._engine = opened.result()
        self._app = create_app({name or Path(path).stem: self._engine}, max_request_bytes=max_request_bytes)

    def __serve_build_asgi_app__(self) -> Starlette:
        return self._app

    async def check_health(self) -> None:
        """Ray replaces a replica that fails this."""
        if not self._engine.healthy:
            raise ClosedError("the engine has stopped")

    async def __del__(self) -> None:
        self._stop.set()
        await asyncio.wait([self._owner])
