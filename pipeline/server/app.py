"""The HTTP routes, as an ASGI application over open engines."""

import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from importlib.metadata import version
from typing import Any

import anyio
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from headrace import limits
from headrace.engine import Engine
from headrace.errors import BusyError, ClosedError, Error, InputError, ModelError
from headrace.server import protocol
from headrace.server.bodies import Bodies
from headrace.server.metrics import Metrics

_log = logging.getLogger("headrace.server")

_STATUS = {InputError: 400, ModelError: 400, BusyError: 429, ClientDisconnect: 499, ClosedError: 503}
_INLINE_BYTES = 2**18  # coding less than this is quicker than handing it to a thread


def create_app(engines: Mapping[str, Engine], *, max_request_bytes: int = limits.REQUEST_BYTES) -> Starlette:
    """Serve each engine under its name. They must stay open for as long as the application runs."""
    service = _Service(engines, max_request_bytes)
    routes = [
        Route("/v2", service.server_metadata),
        Route("/v2/health/live", service.live),
        Route("/v2/health/ready", service.ready),
        Route("/v2/repository/index", service.index, methods=["POST"]),
        Route("/metrics", service.metrics),
    ]
    for model in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}"):
        routes.insert(0, Route(f"{model}/infer", service.infer, methods=["POST"]))
        routes += [Route(model, service.model_metadata), Route(f"{model}/ready", service.ready)]
    return Starlette(routes=routes, exception_handlers={HTTPException: lambda _, error: _failure(error)})


class _Service:
    def __init__(self, engines: Mapping[str, Engine], max_request_bytes: int) -> None:
        self._engines = engines
        self._bodies = Bodies(max_request_bytes)
        self._metrics = Metrics(engines)

    async def infer(self, request: Request) -> Response:
        name, start = self._model(request), time.perf_counter()
        try:
            async with self._bodies.receive(request) as body:
                response = await _while_connected(request, partial(self._answer, name, request, body))
        except (Error, HTTPException, ClientDisconnect) as error:
            response = _failure(error)
        self._metrics.record(name, response.status_code, time.perf_counter() - start)
        return response

    async def _answer(self, name: str, request: Request, body: bytes) -> Response:
        engine, json_length = self._engines[name], request.headers.get(protocol.JSON_LENGTH)
        outputs = [spec.name for spec in engine.outputs]
        inference = await _off_loop(len(body), partial(protocol.decode, body, json_length, outputs))
        results = await engine.run(inference.inputs)
        size = sum(array.nbytes for array in results.values())
        content, length = await _off_loop(size, partial(protocol.encode, name, inference, results))
        if length is None:
            return Response(content, media_type="application/json")
        return Response(content, headers={protocol.JSON_LENGTH: str(length)}, media_type="application/octet-stream")

    async def server_metadata(self, _: Request) -> Response:
        return JSONResponse({"name": "headrace", "version": version("headrace"), "extensions": ["binary_tensor_data"]})

    async def model_metadata(self, request: Request) -> Response:
        engine = self._engines[name := self._model(request)]
        tensors = {"inputs": _described(engine.inputs), "outputs": _described(engine.outputs)}
        return JSONResponse({"name": name, "versions": ["1"], "platform": "onnx_onnxv1", **tensors})

    async def index(self, _: Request) -> Response:
        states = {name: "READY" if engine.healthy else "UNAVAILABLE" for name, engine in self._engines.items()}
        return JSONResponse([{"name": name, "version": "1", "state": state} for name, state in states.items()])

    async def live(self, _: Request) -> Response:
        return JSONResponse({"live": True})

    async def ready(self, request: Request) -> Response:
        names = [self._model(request)] if "model" in request.path_params else self._engines
        ready = all(self._engines[name].healthy for name in names)
        return JSONResponse({"ready": ready}, 200 if ready else 503)

    async def metrics(self, _: Request) -> Response:
        return Response(self._metrics.text(), media_type=CONTENT_TYPE_LATEST)

    def _model(self, request: Request) -> str:
        name: str = request.path_params["model"]
        if name not in self._engines:
            raise HTTPException(404, f'there is no model "{name}"; this server has {list(self._engines)}')
        if request.path_params.get("version", "1") != "1":
            raise HTTPException(404, f'model "{name}" has only version 1')
        return name


async def _while_connected(request: Request, work: Callable[[], Awaitable[Response]]) -> Response:
    """Do `work`, but drop it as soon as the client leaves. The body must have been read."""

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        tasks.cancel_scope.cancel()

    response = None
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(watch)
        try:
            response = await work()
        except Error as error:
            response = _failure(error)
        tasks.cancel_scope.cancel()
    return response or _failure(ClientDisconnect())


async def _off_loop[T](size: int, job: Callable[[], T]) -> T:
    return job() if size < _INLINE_BYTES else await anyio.to_thread.run_sync(job)


def _failure(error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    status = next((status for kind, status in _STATUS.items() if isinstance(error, kind)), 500)
    if status == 500:
        _log.error("a request failed: %s", error)
    return JSONResponse({"error": str(error)}, status, {"Retry-After": "1"} if status == 429 else None)


def _described(specs: Iterable[Any]) -> list[dict[str, object]]:
    return [
        {
            "name": spec.name,
            "datatype": protocol.DATATYPES.get(spec.dtype, str(spec.dtype).upper()),
            "shape": [-1] if spec.shape is None else [size if isinstance(size, int) else -1 for size in spec.shape],
        }
        for spec in specs
    ]
