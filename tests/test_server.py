"""The server speaks KServe v2 to the real client, refuses bad requests by name, and loses nothing when stopped."""

import gzip
import http.client
import json
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from types import SimpleNamespace

import anyio
import numpy as np
import pytest

import headrace
from headrace import limits

triton = pytest.importorskip("tritonclient.http")
server = pytest.importorskip("headrace.server")

rng = np.random.default_rng(0)
TABLE, X, IDS = rng.standard_normal((10, 4)).astype(np.float32), rng.random((3, 4), np.float32), np.array([9, 0, 4])
SUM = TABLE[IDS].astype(np.float64) + X
INFER = "/v2/models/lookup/infer"


def lookup():
    g = headrace.Graph()
    y = g.op("Gather", TABLE, g.input("ids", ("rows",), "int64")) + g.input("x", ("rows", 4))
    g.output("sum", y)
    g.output("positive", g.op("Greater", y, 0))
    return g


def request(**changes):
    ids = {"name": "ids", "datatype": "INT64", "shape": [3], "data": IDS.tolist()} | changes
    return json.dumps(
        {"inputs": [ids, {"name": "x", "datatype": "FP32", "shape": [3, 4], "data": X.tolist()}]}
    ).encode()


@contextmanager
def serving(folder, *flags):
    lookup().save(folder / "lookup.onnx")
    command = [sys.executable, "-m", "headrace", "serve", "lookup.onnx", "--port", "0", "--max-request-bytes", "1MB"]
    with subprocess.Popen([*command, *flags], cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, process.stdout.readline().split("http://")[1].strip()
        finally:
            process.kill()


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("server"), "--warm-up", "--max-batch", "16") as (_, address):
        yield address


@pytest.fixture
def client(address):
    with triton.InferenceServerClient(address, concurrency=4) as client:
        yield client


def send(address, body, headers=None, path=INFER, method="POST"):
    with closing(http.client.HTTPConnection(address)) as connection:
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        return response.status, response.read()


def tensors(ids, x, binary=True):
    return [
        triton.InferInput(name, array.shape, datatype).set_data_from_numpy(array, binary)
        for name, array, datatype in [("ids", ids, "INT64"), ("x", x, "FP32")]
    ]


def test_health_and_metadata_on_loopback(address, client):
    assert address.startswith("127.0.0.1:")
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("lookup", "1")
    assert not client.is_model_ready("other")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert [entry["name"] for entry in client.get_model_repository_index()] == ["lookup"]
    metadata = client.get_model_metadata("lookup")
    assert metadata["inputs"][0] == {"name": "ids", "datatype": "INT64", "shape": [-1]}
    assert metadata["outputs"][1] == {"name": "positive", "datatype": "BOOL", "shape": [-1, 4]}


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("binary", [True, False])
def test_json_and_binary_tensors_give_the_models_answer(client, binary, compression):
    outputs = [triton.InferRequestedOutput("positive", not binary), triton.InferRequestedOutput("sum", binary)]
    result = client.infer(
        "lookup", tensors(IDS, X, binary), outputs=outputs, request_id="7", request_compression_algorithm=compression
    )
    np.testing.assert_allclose(result.as_numpy("sum"), SUM, atol=1e-6)
    np.testing.assert_array_equal(result.as_numpy("positive"), SUM > 0)
    assert result.get_response()["id"] == "7"


def test_values_that_are_not_finite_survive_json(client):
    x = np.float32([[np.nan, np.inf, -np.inf, 0]])
    result = client.infer("lookup", tensors(IDS[:1], x, False), outputs=[triton.InferRequestedOutput("sum", False)])
    np.testing.assert_array_equal(result.as_numpy("sum"), TABLE[IDS[:1]] + x)


def test_concurrent_clients_each_get_their_own_answer(client):
    batches = [(rng.integers(0, 10, rows), rng.random((rows, 4), np.float32)) for rows in [0, 1, 2, 3, 20_000] * 2]
    calls = [client.async_infer("lookup", tensors(*batch)) for batch in batches]
    for call, (ids, x) in zip(calls, batches, strict=True):
        np.testing.assert_allclose(call.get_result().as_numpy("sum"), TABLE[ids].astype(np.float64) + x, atol=1e-6)


BAD_REQUESTS = {
    "not valid JSON": (400, b"{", {}),
    "expected an object": (400, b"[]", {}),
    "missing inputs": (400, b'{"inputs": []}', {}),
    "got 3 values, expected 4": (400, request(shape=[4]), {}),
    "on tensor size": (400, request(shape=[2**40]), {}),
    "got a number in its data": (400, request(data=[1.5, 2, 3]), {}),
    "got a string in its data": (400, request(data=["1", 2, 3]), {}),
    "does not fit INT64": (400, request(data=[2**63, 2, 3]), {}),
    "datatype 'BYTES'": (400, request(datatype="BYTES"), {}),
    "given twice": (400, request(name="x"), {}),
    "range": (400, request(data=[10, 0, 0]), {}),
    "0 bytes left, expected 24": (400, request(parameters={"binary_data_size": 24}), {}),
    "expected a length": (400, request(), {"Inference-Header-Content-Length": "99999"}),
    "not valid gzip": (400, request(), {"Content-Encoding": "gzip"}),
    "limit of 1,000,000": (413, b"", {"Content-Length": "1000001"}),
    "on request size": (413, gzip.compress(bytes(10**7)), {"Content-Encoding": "gzip"}),
}


@pytest.mark.parametrize("message", BAD_REQUESTS)
def test_a_bad_request_is_refused_by_name_and_harms_no_other(address, message):
    expected, *sent = BAD_REQUESTS[message]
    status, body = send(address, *sent)
    assert status == expected and message in json.loads(body)["error"]
    assert send(address, request())[0] == 200


def test_metrics_count_requests_by_model_and_status(address):
    from prometheus_client.parser import text_string_to_metric_families

    def counts():
        families = text_string_to_metric_families(send(address, None, path="/metrics", method="GET")[1].decode())
        samples = {(s.name, s.labels.get("status")): s.value for family in families for s in family.samples}
        keys = [("headrace_requests_total", "200"), ("headrace_requests_total", "400"), ("headrace_completed", None)]
        return np.array([samples.get(key, 0) for key in keys])

    before = counts()
    assert [send(address, body)[0] for body in (request(), request(), b"{")] == [200, 200, 400]
    assert send(address, request(), path="/v2/models/other/infer")[0] == 404
    assert (counts() - before).tolist() == [2, 1, 2]


def test_sigterm_finishes_a_request_under_way_and_exits_cleanly(tmp_path):
    with serving(tmp_path) as (process, address), closing(http.client.HTTPConnection(address)) as connection:
        connection.request("POST", INFER, request()[:10], {"Content-Length": str(len(request()))})
        assert send(address, None, path="/v2/health/live", method="GET")[0] == 200  # so the first has been seen
        process.send_signal(signal.SIGTERM)
        with pytest.raises(ConnectionError):
            for _ in range(600):
                socket.create_connection((connection.host, connection.port)).close()
                time.sleep(0.05)
        connection.send(request()[10:])
        data = json.load(connection.getresponse())["outputs"][0]["data"]
        np.testing.assert_allclose(data, SUM.ravel(), atol=1e-6)
        assert process.wait(60) == 0


async def call(app, path=INFER, method="POST", leaves=anyio.sleep_forever, more=False):
    """The status of one request, made straight to the application."""
    messages, sent = [{"type": "http.request", "body": request(), "more_body": more}], []

    async def receive():
        return messages.pop() if messages else await leaves() or {"type": "http.disconnect"}

    async def record(message):
        sent.append(message)

    await app({"type": "http", "method": method, "path": path, "headers": []}, receive, record)
    return sent[0]["status"]


@pytest.mark.anyio
async def test_overload_is_429_and_a_closed_engine_is_503():
    async def count():
        statuses.append(await call(app))

    statuses = []
    async with headrace.Engine.open(lookup(), in_flight=1, max_waiting=2) as engine:
        app = server.create_app({"lookup": engine})
        async with anyio.create_task_group() as tasks:
            for _ in range(50):
                tasks.start_soon(count)
    assert set(statuses) == {200, 429}
    assert [await call(app), await call(app, "/v2/health/ready", "GET")] == [503, 503]


@pytest.mark.anyio
async def test_the_work_of_a_client_that_has_left_is_cancelled():
    started, dropped = anyio.Event(), anyio.Event()

    async def run(batch):
        started.set()
        try:
            await anyio.sleep_forever()
        finally:
            dropped.set()

    app = server.create_app({"lookup": SimpleNamespace(outputs=(), run=run)})
    assert await call(app, leaves=started.wait) == 499 and dropped.is_set()


@pytest.mark.anyio
async def test_stalled_uploads_time_out_and_cannot_fill_memory(monkeypatch):
    monkeypatch.setattr(limits, "BUFFERED_REQUEST_BYTES", 2 * len(request()))
    monkeypatch.setattr(limits, "REQUEST_PAUSE_SECONDS", 0.2)

    async def stall():
        statuses.append(await call(app, more=True))

    statuses = []
    async with headrace.Engine.open(lookup()) as engine:
        app = server.create_app({"lookup": engine}, max_request_bytes=len(request()))
        async with anyio.create_task_group() as tasks:
            for _ in range(3):
                tasks.start_soon(stall)
        assert sorted(statuses) == [408, 408, 429]
        assert await call(app) == 200
