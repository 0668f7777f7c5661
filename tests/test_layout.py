"""The layers depend on each other in one direction, and all of them are installed."""

import ast
import importlib.util
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGES = {"pipeline": "headrace", "ops": "headrace.ops", "kernels": "headrace.kernels"}


def package_of(folder):
    top, *rest = folder.relative_to(ROOT).parts
    return ".".join([PACKAGES[top], *rest])


def imports(source, package):
    """Every name imported anywhere in the source, in full."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def within(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def importers(folder, is_forbidden):
    return [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in sorted((ROOT / folder).rglob("*.py"))
        for name in imports(path.read_text(encoding="utf-8"), package_of(path.parent))
        if is_forbidden(name)
    ]


def test_every_spelling_of_an_import_is_seen():
    source = "import a.b\nfrom headrace import engine\ndef late():\n    from ..plan import memory"
    assert list(imports(source, "headrace.ops")) == ["a.b", "headrace.engine", "headrace.plan.memory"]


@pytest.mark.parametrize(
    ("folder", "below"), [("kernels", ["headrace.kernels"]), ("ops", ["headrace.ops", "headrace.kernels"])]
)
def test_imports_point_down_only(folder, below):
    assert not importers(folder, lambda name: within(name, "headrace") and not within(name, *below))


@pytest.mark.parametrize("folder", PACKAGES)
def test_only_the_device_layer_imports_pyopencl(folder):
    found = importers(folder, lambda name: within(name, "pyopencl"))
    assert not [line for line in found if not line.startswith("pipeline/device/")]


@pytest.mark.parametrize("folder", PACKAGES)
def test_no_other_engine_and_no_bare_folder_is_imported(folder):
    assert not importers(folder, lambda name: within(name, "torch", "onnxruntime", "cupy", "benchmarks", *PACKAGES))


def test_every_folder_of_code_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {package_of(path.parent) for top in PACKAGES for path in (ROOT / top).rglob("*.py")}
    assert found == set(listed)
