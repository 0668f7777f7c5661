"""What the commands share: their arguments, the options of `Engine.open`, and how they fail."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from headrace.cli import display
from headrace.errors import Error
from headrace.kernels.target import Quantize
from headrace.options import OpenOptions, Options

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def parse_bytes(text: str | int) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) *([kmg]i?)?b?", str(text).lower())):
        raise typer.BadParameter(f"got {text!r}, expected a size such as 500MB or 2GiB")
    return int(float(match[1]) * _UNITS[match[2] or ""])


def _parse_weights(text: str) -> Quantize | str:
    if text in ("int8", "int4") or not (match := re.fullmatch(r"int(\d+)(?::(\d+|channel))?", text)):
        return text
    try:
        return Quantize(int(match[1]), None if match[2] == "channel" else int(match[2] or Quantize.block or 0))
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


Model = Annotated[Path, typer.Argument(help="An ONNX file.", show_default=False)]
Files = Annotated[
    list[str] | None, typer.Argument(help="The inputs: FILE.npz, FILE.npy or NAME=FILE.npy.", show_default=False)
]
Rows = Annotated[int, typer.Option("--batch", "-b", min=1, help="Without input files: the size of a free first axis.")]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", "-s", help="Without input files: AXIS=128 for a named axis, or INPUT=1,3,224,224."),
]


def _option(kind: Any, text: str, *flags: str, **settings: Any) -> Any:
    return Annotated[kind | None, typer.Option(*flags, help=text, rich_help_panel="Engine", **settings)]


# A flag for each option of `Engine.open`, which checks the values and has the defaults.
ENGINE_FLAGS = {
    "device": _option(list[str], "gpu, cpu, an index or part of a name. Repeat it for several.", "--device", "-d"),
    "precision": _option(str, "fp16 stores and multiplies in half precision."),
    "weights": _option(
        str,
        "Quantise: int8, int4, or with a block size, int3:32 or int8:channel.",
        parser=_parse_weights,
        metavar="KIND",
    ),
    "dequantize": _option(str, "auto, fused or staged."),
    "memory_limit": _option(int, "Device memory to stay within, such as 2GB.", parser=parse_bytes, metavar="SIZE"),
    "storage": _option(str, "auto, buffer or image."),
    "queues": _option(int, "Compute queues for each batch."),
    "in_flight": _option(int, "Batches on the device at once."),
    "threads": _option(int, "The most cores that a CPU device uses."),
    "core": _option(str, "Force a contraction core: vector, portable, mma or wgmma."),
    "algorithm": _option(str, "Force a path, such as winograd, wherever it applies."),
    "outputs": _option(list[str], "A tensor to return instead of the model's outputs. Repeat it for several."),
    "max_batch": _option(int, "Merge waiting calls, up to this many rows."),
    "max_waiting": _option(int, "Refuse calls once this many wait."),
    "tuning": _option(str, "cached, none, fast or full."),
    "cache_dir": _option(Path, "Where program binaries and tuning results are kept."),
}


def command(function: Callable[..., None]) -> Callable[..., None]:
    """Spread a command's `options` parameter into the engine's flags, and print its errors as one line."""
    parameters = dict(inspect.signature(function).parameters)
    takes_options = parameters.pop("options", None) is not None
    names = [field.name for field in dataclasses.fields(Options) if field.name in ENGINE_FLAGS and takes_options]

    @functools.wraps(function)
    def wrapper(**arguments: Any) -> None:
        if takes_options:
            given = {name: value for name in names if (value := arguments.pop(name)) is not None}
            arguments["options"] = options = cast(OpenOptions, given)
            try:
                Options.given(options)
            except ValueError as error:
                raise typer.BadParameter(str(error)) from None
        try:
            function(**arguments)
        except BrokenPipeError:
            raise  # typer leaves quietly
        except (Error, OSError, MemoryError) as error:
            display.error(error)
            raise typer.Exit(1) from None

    for name in names:
        parameters[name] = inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=ENGINE_FLAGS[name]
        )
    wrapper.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
    wrapper.__annotations__ = {name: parameter.annotation for name, parameter in parameters.items()}
    return wrapper
