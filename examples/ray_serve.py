"""Serve a model from several replicas on a Ray cluster of this one machine, on loopback.

python examples/ray_serve.py model.onnx --replicas 2 --port 8000

On a cluster that is already running, all that is needed is the `serve.run` line.
"""

import argparse
import os
import signal
import site
import tempfile
import threading
from pathlib import Path

# Ray reads these when it is imported. Despite its name, the second keeps Ray on loopback on every system.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

import platformdirs
import ray
from ray import serve

from headrace.server.ray import Model


def keep_replica_on_loopback() -> None:
    """Each replica opens a gRPC port on every interface, and Ray has no setting for it."""
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address: add_port(server, address.replace("[::]", "127.0.0.1"))


def start_cluster(cpus: int, folder: str) -> None:
    # Even with its reports off, Ray asks the clouds' metadata addresses where it is running, unless a file in the
    # home folder tells it. So the cluster gets a home of its own that does.
    Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=folder)
    workers = {"worker_process_setup_hook": keep_replica_on_loopback}
    ray.init("local", num_cpus=cpus, include_dashboard=False, runtime_env=workers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()

    cache = platformdirs.user_cache_path("headrace")  # in the real home
    with tempfile.TemporaryDirectory() as folder:
        start_cluster(args.replicas, folder)
        try:
            serve.start(http_options={"host": "127.0.0.1", "port": args.port})
            deployment = Model.options(num_replicas=args.replicas)  # type: ignore[attr-defined]
            serve.run(deployment.bind(args.model.absolute(), cache_dir=cache))
            stop = threading.Event()
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: stop.set())
            print(f"Serving http://127.0.0.1:{args.port}/v2/models/{args.model.stem}", flush=True)
            stop.wait()
        finally:
            serve.shutdown()
            ray.shutdown()


if __name__ == "__main__":
    main()
