"""The code in the README and the manual runs, and their links lead somewhere.

A block marked `python` is run. One marked `py` needs a server or a cluster, and is only compiled.
"""

import ast
import inspect
import re
import shlex
from pathlib import Path

import anyio
import numpy as np
import pytest
from typer.testing import CliRunner

import headrace
from headrace.cli import app

ROOT = Path(__file__).parent.parent
PAGES = {str(path.relative_to(ROOT)): path.read_text() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
BATCH = {"input_ids": np.array([[3, 1, 4], [1, 5, 0]]), "attention_mask": np.array([[1, 1, 1], [1, 1, 0]])}


def blocks(language):
    return [
        pytest.param(code, id=f"{page}-{number}")
        for page, text in sorted(PAGES.items())
        for number, code in enumerate(re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
    ]


@pytest.fixture(autouse=True)
def readers_files(tmp_path, monkeypatch):
    """What the pages take the reader to have: a text model, and inputs for it."""
    g, rng = headrace.Graph(), np.random.default_rng(0)
    ids, mask = (g.input(name, ("batch", "length"), "int64") for name in BATCH)
    states = g.matmul(g.op("Gather", rng.random((8, 16), np.float32), ids), rng.random((16, 16)))
    g.output("last_hidden_state", states * g.op("Unsqueeze", g.op("Cast", mask, to=1), [2]))
    g.save(tmp_path / "model.onnx")
    np.savez(tmp_path / "inputs.npz", **BATCH)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("code", blocks("python"))
def test_python_runs(code):
    names = {"headrace": headrace, "batch": BATCH, "batches": [BATCH] * 3}
    names |= {"ids": BATCH["input_ids"], "mask": BATCH["attention_mask"]}
    program = compile(code, "page", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if program.co_flags & inspect.CO_COROUTINE:
        anyio.run(lambda: eval(program, names))
    else:
        exec(program, names)


@pytest.mark.parametrize("code", blocks("py"))
def test_python_for_a_server_compiles(code):
    compile(code, "page", "exec")


def commands():
    lines = [line for block in blocks("sh") for line in block.values[0].splitlines()]
    words = [tuple(shlex.split(line, comments=True)[1:]) for line in lines if line.startswith("headrace ")]
    return [pytest.param(each, id=" ".join(each)) for each in dict.fromkeys(words) if each[0] != "serve"]


@pytest.mark.parametrize("arguments", commands())
def test_commands_run(arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], anchor
