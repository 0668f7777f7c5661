"""Finding devices, using several, and the cache of programs."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from engines import assert_right, doubler, encoder, tokens

import headrace
from headrace import BlockingEngine, Engine
from headrace.device import discovery


def usable():
    return [device for device in headrace.devices() if device.problem is None]


def compiled_by_a_run(cache):
    with BlockingEngine.open(doubler(), cache_dir=cache) as engine:
        assert engine.run([[1, 2]])["y"].tolist() == [[2, 4]]
        return engine.statistics().programs_compiled


def test_a_device_is_chosen_by_default_index_kind_or_name():
    best = usable()[0]
    for wanted in (None, best.index, str(best.index), best.kind, best.name.upper()):
        with BlockingEngine.open(doubler(), device=wanted) as engine:
            assert engine.device == best


def test_a_device_that_cannot_build_says_why_and_is_never_chosen(monkeypatch):
    def broken(*_):
        raise headrace.DeviceError("unknown target CPU")

    monkeypatch.setattr(discovery, "_connections", {})
    monkeypatch.setattr(discovery, "build", broken)
    assert {device.problem for device in headrace.devices()} == {"unknown target CPU"}
    with pytest.raises(headrace.DeviceError, match=r"unknown target CPU.*pip install"), BlockingEngine.open(doubler()):
        pass


def test_with_no_device_the_error_says_how_to_install_one(monkeypatch):
    monkeypatch.setattr(discovery.cl, "get_platforms", list)
    with pytest.raises(headrace.DeviceError, match=r"pip install \"headrace\[cpu\]\""), BlockingEngine.open(doubler()):
        pass


@pytest.mark.anyio
async def test_a_stream_over_two_devices_uses_both_and_keeps_its_order():
    if len(devices := usable()) < 2:
        pytest.skip("there is one device")
    batches = [tokens(seed) for seed in range(20)]
    async with Engine.open(encoder(), device=[each.index for each in devices[:2]], profile=True) as engine:
        async with engine.stream(batches) as results:
            for batch, outputs in zip(batches, [each async for each in results], strict=True):
                assert_right(outputs, batch)
        assert {span.device for span in engine.trace().spans} == {each.name for each in devices[:2]}


def test_threads_limits_each_cpu_device():
    if not (cpus := [device for device in usable() if device.kind == "cpu"]):
        pytest.skip("there is no CPU device")
    for device in cpus:
        with BlockingEngine.open(doubler(), device=device.index, threads=1) as engine:
            assert engine.device.compute_units == 1
            assert (engine.run(np.ones((64, 1024), np.float32))["y"] == 2).all()


def test_a_second_process_compiles_nothing(tmp_path):
    assert compiled_by_a_run(tmp_path) == 1
    script = "import sys, test_devices; print(test_devices.compiled_by_a_run(sys.argv[1]))"
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    done = subprocess.run([sys.executable, "-Werror", "-c", script, tmp_path], env=environment, capture_output=True)
    assert (done.stdout.strip(), done.stderr) == (b"0", b"")


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:99] + bytes([b[99] ^ 1]) + b[100:]])
def test_a_damaged_cache_is_built_again(tmp_path, damage):
    compiled_by_a_run(tmp_path)
    for path in (tmp_path / "programs").iterdir():
        path.write_bytes(damage(path.read_bytes()))
    assert [compiled_by_a_run(tmp_path) for _ in range(2)] == [1, 0]


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path):
    (tmp_path / "file").touch()
    assert [compiled_by_a_run(tmp_path / "file" / "cache") for _ in range(2)] == [1, 1]


def test_engines_may_fill_one_cache_at_once(tmp_path):
    with ThreadPoolExecutor(3) as pool:
        assert sum(pool.map(compiled_by_a_run, [tmp_path] * 3)) >= 1
    assert compiled_by_a_run(tmp_path) == 0
    assert not list(tmp_path.rglob("*.part"))
