"""Compiling in another process, which only NVIDIA's driver needs but any can do."""

import pickle
import sys
import time

import pytest
from engines import assert_right, encoder, tokens

import headrace
from headrace import BlockingEngine
from headrace.device import compiler, programs
from headrace.kernels.launch import Source


@pytest.fixture
def elsewhere(monkeypatch):
    """A compiler that every device uses."""
    fresh = compiler.Compiler()
    monkeypatch.setattr(programs, "compiler", fresh)
    monkeypatch.setattr(programs, "_stalls_launches", lambda _: True)
    yield fresh
    fresh.close()


@pytest.fixture
def compiled_here(monkeypatch):
    sources, real = [], programs._from_source
    monkeypatch.setattr(programs, "_from_source", lambda *arguments: sources.append(arguments[1]) or real(*arguments))
    return sources


@pytest.fixture(scope="module")
def context():
    with BlockingEngine.open(encoder()) as engine:
        return engine._scheduler.runners()[0].device.connection.context


def kernel(name):
    return Source(name, f"kernel void {name}(global int *x) {{ *x = 1; }}")


def name_built(context, source, folder):
    return programs.build(context, source, folder)[0].all_kernels()[0].function_name


def test_a_model_is_compiled_wholly_in_the_other_process(elsewhere, compiled_here, tmp_path):
    with BlockingEngine.open(encoder(), cache_dir=tmp_path) as engine:
        assert_right(engine.run(tokens(0)), tokens(0))
        assert engine.statistics().programs_compiled and not compiled_here


def test_the_process_ends_when_idle_and_another_starts(elsewhere, compiled_here, context, monkeypatch, tmp_path):
    monkeypatch.setattr(compiler, "IDLE_SECONDS", 0)
    for name in ("first", "second"):
        assert name_built(context, kernel(name), tmp_path) == name
        while elsewhere._process:
            time.sleep(0.01)
    assert not compiled_here


def test_a_build_error_has_the_drivers_log_and_the_process_goes_on(elsewhere, compiled_here, context, tmp_path):
    wrong = Source("wrong", "kernel void wrong() { undeclared = 1; }")
    with pytest.raises(headrace.DeviceError, match="undeclared"):
        programs.build(context, wrong, tmp_path)
    assert name_built(context, kernel("right"), tmp_path) == "right" and compiled_here == [wrong]


def test_an_interrupted_build_does_not_answer_the_next(elsewhere, context, monkeypatch, tmp_path):
    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pickle, "load", interrupt)
        programs.build(context, kernel("first"), tmp_path)
    assert name_built(context, kernel("second"), tmp_path) == "second"


@pytest.mark.parametrize("trouble", ["no such Python", "the script fails"])
def test_without_the_process_programs_are_compiled_here(
    trouble, elsewhere, compiled_here, context, monkeypatch, tmp_path
):
    owner, name = (sys, "executable") if trouble == "no such Python" else (compiler, "SCRIPT")
    monkeypatch.setattr(owner, name, str(tmp_path / "absent"))
    assert name_built(context, kernel("one"), tmp_path) == "one" and compiled_here == [kernel("one")]
