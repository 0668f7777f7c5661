"""The Ray Serve example goes on serving when one of its two replicas is killed. Run by `make test-ray`."""

import ipaddress
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import headrace

pytestmark = pytest.mark.ray

EXAMPLE = Path(__file__).parents[1] / "examples" / "ray_serve.py"
WEIGHT = np.random.default_rng(0).standard_normal((8, 5)).astype(np.float32)


def test_service_goes_on_when_a_replica_is_killed(tmp_path):
    import psutil
    import tritonclient.http as triton

    g = headrace.Graph()
    g.output("y", g.matmul(g.input("x", ("rows", 8)), WEIGHT))
    g.save(tmp_path / "product.onnx")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def replicas():
        return {child for child in cluster.children(recursive=True) if child.name().startswith("ray::ServeRep")}

    def answers(count):
        """Whether each of some requests was answered. An answer must be right."""
        for x in np.random.default_rng(count).random((count, 3, 8), np.float32):
            try:
                result = client.infer("product", [triton.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)])
            except triton.InferenceServerException:
                yield False
            else:
                np.testing.assert_allclose(result.as_numpy("y"), x.astype(np.float64) @ WEIGHT, atol=1e-5)
                yield True

    command = [sys.executable, EXAMPLE, "product.onnx", "--replicas", "2", "--port", str(port)]
    cluster = psutil.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True)
    try:
        assert any(line.startswith("Serving") for line in cluster.stdout)
        client = triton.InferenceServerClient(f"127.0.0.1:{port}")
        assert all(answers(20))
        for process in [cluster, *cluster.children(recursive=True)]:
            for connection in process.net_connections("tcp"):
                address = ipaddress.ip_address(connection.laddr.ip.removeprefix("::ffff:"))
                assert address.is_loopback, (process.name(), connection)

        victim, survivor = replicas()
        victim.kill()
        psutil.wait_procs([victim], 60)
        assert sum(answers(20)) >= 19  # one may be on its way to the dead replica before Ray knows
        deadline = time.monotonic() + 180
        while len(replicas() - {victim}) < 2 and time.monotonic() < deadline:
            time.sleep(0.5)
        assert len(replicas() - {victim, survivor}) == 1
        assert all(answers(20))
    finally:
        children = cluster.children(recursive=True)
        cluster.terminate()
        for process in psutil.wait_procs([cluster, *children], 60)[1]:
            process.kill()
        cluster.stdout.close()
