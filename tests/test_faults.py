"""Failures of the driver and of the process: no hang, no leak and no wrong answer."""

import gc
import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
from engines import assert_right, encoder, lane_threads, run_all, tokens, use_mapped_memory, use_staging_memory

import headrace
from headrace import BlockingEngine, Engine
from headrace.device import binding, driver, programs
from headrace.device.driver import cl

# Where each kind of call is made, and whether it is the staged transfer that makes it.
CALLS = {
    "allocate": (cl, "Buffer", True),
    "queue": (cl, "CommandQueue", True),
    "kernel": (cl, "Kernel", False),
    "argument": (cl.Kernel, "set_arg", False),
    "map": (cl, "enqueue_map_buffer", False),
    "pin": (cl, "enqueue_map_buffer", True),
    "unmap": (cl.MemoryMap, "release", False),
    "write": (driver, "_write", True),
    "read": (driver, "_read", True),
    "launch": (binding, "bare_enqueue", False),
    "launch with an event": (cl, "enqueue_nd_range_kernel", False),
    "flush": (cl.CommandQueue, "flush", False),
    "wait": (cl.Event, "wait", False),
}


def out_of_resources():
    return cl.RuntimeError(cl._cl._ErrorRecord(msg="injected", code=cl.status_code.OUT_OF_RESOURCES, routine="test"))


def fail(patch, owner, name, when):
    """Makes the calls whose numbers pass `when` fail. Returns the list of those that did."""
    real, numbers, failed = getattr(owner, name), itertools.count(), []

    def faulty(*arguments, **keywords):
        if not when(number := next(numbers)):
            return real(*arguments, **keywords)
        failed.append(number)
        if name in ("bare_enqueue", "_write", "_read"):
            return cl.status_code.OUT_OF_RESOURCES
        raise out_of_resources()

    patch.setattr(owner, name, faulty)
    return failed


@pytest.mark.parametrize("kind", CALLS)
def test_a_failed_call_to_the_driver_fails_one_batch_and_the_engine_goes_on(kind, monkeypatch):
    owner, name, staged = CALLS[kind]
    if staged:
        use_staging_memory(monkeypatch)
    elif "map" in kind:
        use_mapped_memory(monkeypatch)
    batches = [tokens(0), tokens(1), tokens(2, 7, 400), tokens(3, 7, 400)]
    for victim in range(0, 100):
        with BlockingEngine.open(encoder(), queues=1, profile=name == "enqueue_nd_range_kernel") as engine:
            errors = 0
            with monkeypatch.context() as patch:
                failed = fail(patch, owner, name, (victim * victim // 2).__eq__)
                for batch in batches:
                    try:
                        assert_right(engine.run(batch), batch)
                    except headrace.DeviceError:
                        errors += 1
            assert errors == len(failed)
            for batch in batches:
                assert_right(engine.run(batch), batch)
            assert engine.statistics().in_flight == 0
        gc.collect(0)
        assert engine.statistics().device_bytes == 0 and not lane_threads()
        if not failed:
            break
    assert victim > 0


@pytest.mark.parametrize(
    ("owner", "name"), [(programs, "new_program"), (cl._cl._Program, "_build"), (programs, "binary_of")]
)
def test_a_failed_build_fails_the_call_and_is_tried_again(owner, name, monkeypatch, tmp_path):
    monkeypatch.setattr(programs, "_stalls_launches", lambda _: False)
    with BlockingEngine.open(encoder(), cache_dir=tmp_path) as engine:
        with monkeypatch.context() as patch:
            fail(patch, owner, name, lambda _: True)
            with pytest.raises(headrace.DeviceError, match="building kernel"):
                engine.run(tokens(0))
        assert_right(engine.run(tokens(0)), tokens(0))


def lose_device(patch, context):
    """Every wait on this context fails, as after a reset."""
    for owner, name in ((cl.Event, "wait"), (cl.CommandQueue, "finish")):

        def faulty(self, real=getattr(owner, name)):  # noqa: B008
            real(self)
            if self.context == context:
                raise out_of_resources()

        patch.setattr(owner, name, faulty)


@pytest.mark.anyio
async def test_a_lost_device_fails_every_waiter_and_a_new_engine_works(monkeypatch):
    async with Engine.open(encoder()) as engine:
        await engine.warm_up(tokens(0))
        with monkeypatch.context() as patch:
            lose_device(patch, engine._scheduler.runners()[0].device.connection.context)
            results = await run_all(engine, [tokens(0)] * 50)
        assert all(isinstance(result, headrace.DeviceError) for result in results)
        with pytest.raises(headrace.DeviceError, match="was lost"):
            await engine.run(tokens(0))
    async with Engine.open(encoder()) as engine:
        assert_right(await engine.run(tokens(0)), tokens(0))


@pytest.mark.anyio
async def test_the_other_device_takes_over_from_a_lost_one(monkeypatch):
    if len(devices := [device.index for device in headrace.devices() if device.problem is None]) < 2:
        pytest.skip("there is one device")
    async with Engine.open(encoder(), device=devices[:2], in_flight=2) as engine:
        await engine.warm_up(tokens(0))
        lose_device(monkeypatch, engine._scheduler.runners()[0].device.connection.context)
        results = await run_all(engine, [tokens(0)] * 50)
        assert 1 <= sum(isinstance(result, headrace.DeviceError) for result in results) <= 2
        for outputs in await run_all(engine, [tokens(1)] * 10):
            assert_right(outputs, tokens(1))


PROCESS = """
import os, signal, threading, time, warnings
import headrace
from engines import *

opening = headrace.BlockingEngine.open(encoder())
engine = opening.__enter__()
engine.warm_up(tokens(0), tokens(0, 7, 400))

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
for delay in range(20):
    try:
        threading.Timer(0.001 + delay / 3000, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
        while True:
            engine.run(tokens(0, 7, 400) if delay % 2 else tokens(0))
    except KeyboardInterrupt:
        assert_right(engine.run(tokens(1)), tokens(1))
print("interrupted", flush=True)

warnings.simplefilter("ignore", DeprecationWarning)
if os.fork() == 0:
    for attempt in (lambda: engine.run(tokens(0)), lambda: headrace.BlockingEngine.open(encoder()).__enter__()):
        try:
            attempt()
        except headrace.DeviceError as error:
            print("forked" if "spawn" in str(error) else error, flush=True)
    engine.close()
    os._exit(0)
os.wait()

streaming = engine.stream([tokens(0, 7, 400)] * 100)
assert_right(next(streaming.__enter__()), tokens(0, 7, 400))
print("exiting")
"""


def test_nothing_hangs_on_ctrl_c_after_a_fork_or_at_exit_with_work_in_flight():
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    done = subprocess.run([sys.executable, "-c", PROCESS], env=environment, capture_output=True, text=True, timeout=200)
    assert (done.stdout.split(), done.stderr, done.returncode) == (
        ["interrupted", "forked", "forked", "exiting"],
        "",
        0,
    )


@pytest.mark.parametrize("options", [[], ["--max-batch=4"]])
def test_a_short_soak_with_cancelled_and_invalid_calls_loses_nothing(options):
    command = [sys.executable, "-m", "benchmarks.soak", "--calls=1500", *options]
    done = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
