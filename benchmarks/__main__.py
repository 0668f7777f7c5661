"""The command line: python -m benchmarks --help."""

import ast
import contextlib
import itertools
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from . import (
    CORES,
    ROOT,
    activations,
    corners,
    interfaces,
    opening,
    overlap,
    pictures,
    profiling,
    quantized,
    speed,
    tuning,
)
from .models import catalog, skeleton
from .models.store import MINILM, Store
from .operators import CASES
from .report import Measure, report
from .settings import Setup

GROUPS: dict[str, Iterable[str]] = {
    "reference": catalog.REFERENCE,
    "untuned": catalog.UNTUNED,
    "retired": catalog.RETIRED,
    "real": catalog.REAL,
    "published": catalog.PUBLISHED,
    "architectures": catalog.ARCHITECTURES,
}
SPEED_GROUPS = ("reference", "untuned", "retired")

Device = Annotated[Literal["cpu", "gpu"], typer.Argument()]
Models = Annotated[str, typer.Option("--model", "-m", help=f"Names with commas between, or {', '.join(SPEED_GROUPS)}.")]
Precision = Annotated[Literal["float32", "fp16"] | None, typer.Option(help="Default: fp16 on a GPU, else float32.")]
Size = Annotated[int | None, typer.Option("--batch", "-b", min=1, help="Default: 32 on a GPU, else 8.")]
Options = Annotated[list[str] | None, typer.Option("--option", "-o", help="NAME=VALUE, for Engine.open.")]
Rounds = Annotated[int, typer.Option(min=1)]
Json = Annotated[Path | None, typer.Option("--json", help="Also save every figure here, each as soon as it is known.")]

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main(
    context: typer.Context,
    folder: Annotated[Path, typer.Option(envvar="MODELS", help="Where exported models are kept.")] = ROOT
    / "build/models",
    torch_python: Annotated[Path, typer.Option(envvar="TORCH_PYTHON", help="A Python with PyTorch.")] = Path(
        sys.executable
    ),
    skeleton: Annotated[
        Path | None, typer.Option(envvar="MINILM_SKELETON", exists=True, help="Reseed this file and use it as minilm.")
    ] = None,
    jobs: Annotated[int, typer.Option(min=1, help="Processes that prepare at once.")] = 2 * CORES,
    timeout: Annotated[float | None, typer.Option(help="Seconds before a silent row fails. GPU: 90, CPU: 900.")] = None,
) -> None:
    """Measure headrace beside its peers. A ratio is the peer's time over ours, so more is better."""
    context.obj = Store(folder.resolve(), str(torch_python.absolute()), skeleton), jobs, timeout


def setup(context: typer.Context, device: str, options: Sequence[str] | None, rounds: int = 5) -> Setup:
    store, jobs, timeout = context.obj
    chosen: dict[str, Any] = {}
    for option in options or ():
        name, _, chosen[name] = option.partition("=")
        with contextlib.suppress(ValueError, SyntaxError):  # plain text stays text
            chosen[name] = ast.literal_eval(chosen[name])
    return Setup(device, store, chosen, rounds, jobs, timeout or (90 if device == "gpu" else 900))


def choose(names: str, known: Iterable[str]) -> list[str]:
    """The names in a list with commas, with groups expanded. All that are known if the list is empty."""
    known = list(known)
    chosen = [name for part in names.split(",") for name in GROUPS.get(part, [part])] if names else known
    if unknown := [name for name in chosen if name not in known]:
        raise typer.BadParameter(f"got {', '.join(unknown)}, expected {', '.join(known)}")
    return chosen


def usual(device: str, precision: str | None, size: int | None) -> tuple[str, int]:
    row = speed.ROWS[device][0]
    return precision or row.precision, size or row.size


def finish(measures: Iterable[Measure], json_file: Path | None, **options: Any) -> None:
    raise typer.Exit(0 if report(measures, json_file, **options) else 1)


@app.command("speed")
def speed_command(
    context: typer.Context,
    device: Device,
    models: Models = "reference",
    row: Annotated[
        str,
        typer.Option("--row", "-r", help="GPU: fp16,eager,float32,latency,portable,callers. CPU: throughput,latency."),
    ] = "",
    mode: Annotated[str, typer.Option(help="Only the rows of these: stream,run,callers.")] = "",
    precision: Annotated[str, typer.Option(help="Only the rows of these: float32,fp16.")] = "",
    batch: Annotated[str, typer.Option("--batch", "-b", help="Sizes to use instead of each row's own.")] = "",
    core: Annotated[str | None, typer.Option(help="A contraction core to use instead of each row's own.")] = None,
    peer: Annotated[
        Literal["none", "eager", "tuned", "one_at_a_time", "device_only", "best"] | None,
        typer.Option(help="A set-up to use instead of each row's own. That row's targets then do not apply."),
    ] = None,
    option: Options = None,
    rounds: Rounds = 5,
    json_file: Json = None,
) -> None:
    """Throughput and latency, beside ONNX Runtime on the CPU and PyTorch on the GPU."""
    templates = speed.ROWS[device]
    for field, wanted in (("name", row), ("mode", mode), ("precision", precision)):
        kept = choose(wanted, dict.fromkeys(getattr(each, field) for each in templates))
        templates = tuple(each for each in templates if getattr(each, field) in kept)
    if peer not in (None, "none", *speed.PEERS[device]):
        raise typer.BadParameter(f"got {peer}, expected none, {', '.join(speed.PEERS[device])}")
    sizes = [int(size) for size in batch.split(",") if size]
    rows = [
        replace(each, core=core or each.core)
        for model in choose(models, catalog.FAMILIES)
        for template in templates
        for each in speed.rows_of(model, template, sizes)
    ]
    if peer and peer != "none":
        rows = [each if each.peer == peer else replace(each, peer=peer, floor=None, goal=None) for each in rows]
    is_target = choose(models, catalog.FAMILIES) == list(catalog.REFERENCE) and not sizes and not peer
    measures = speed.measure(setup(context, device, option, rounds), rows, with_peer=peer != "none")
    finish(measures, json_file, mean_floors={"throughput": 1.0} if is_target else {})


@app.command()
def kernels(
    context: typer.Context,
    device: Device,
    models: Models = "reference",
    precision: Precision = None,
    size: Size = None,
    top: int = 20,
    option: Options = None,
    json_file: Json = None,
) -> None:
    """Time per kernel beside FLOP/s and bytes/s, and the host's share of a batch."""
    where, names = setup(context, device, option), choose(models, catalog.FAMILIES)
    finish(profiling.measure_kernels(where, names, *usual(device, precision, size), top), json_file)


@app.command()
def pipeline(
    context: typer.Context,
    device: Device,
    models: Models = "reference",
    precision: Precision = None,
    size: Size = None,
    option: Options = None,
    rounds: Rounds = 5,
    json_file: Json = None,
) -> None:
    """A stream against its slowest stage, and the gains from batches in flight and from queues."""
    where, names = setup(context, device, option, rounds), choose(models, catalog.FAMILIES)
    finish(profiling.measure_pipeline(where, names, *usual(device, precision, size)), json_file)


@app.command()
def trace(
    context: typer.Context,
    device: Device,
    out: Path,
    models: Models = "vit_b_16",
    precision: Precision = None,
    size: Size = None,
    option: Options = None,
) -> None:
    """Save traces of these models, an image filter and a four-branch graph in the folder OUT, and say what overlaps."""
    out.mkdir(parents=True, exist_ok=True)
    where, names = setup(context, device, option), choose(models, catalog.FAMILIES)
    finish(profiling.measure_traces(where, names, *usual(device, precision, size), out.resolve()), None)


@app.command("overlap")
def overlap_command(files: list[Path]) -> None:
    """Say whether saved traces show an upload, a kernel and a download at one instant, and two branches together."""
    finish(itertools.chain.from_iterable(map(overlap.overlaps, files)), None)


@app.command()
def draw(kind: Literal["ratios", "trace"], out: Path, files: list[Path]) -> None:
    """Draw the files of `speed --json`, or one saved trace, as the SVG picture OUT."""
    out.write_text(pictures.draw_ratios(files) if kind == "ratios" else pictures.draw_trace(files[0]))


@app.command("quantized")
def quantized_command(
    context: typer.Context,
    device: Device,
    part: Annotated[str, typer.Option(help="Any of row,vit,streamed,settings.")] = "row,vit,streamed",
    trace_file: Annotated[Path, typer.Option("--trace", help="For the streamed run.")] = ROOT / "build/streamed.json",
    option: Options = None,
    rounds: Rounds = 3,
    json_file: Json = None,
) -> None:
    """Packed weights against plain ones, and streamed ones against resident."""
    trace_file.parent.mkdir(parents=True, exist_ok=True)
    where = setup(context, device, option, rounds)
    finish(quantized.measure(where, choose(part, quantized.PARTS), trace_file.resolve()), json_file)


@app.command("open")
def open_command(
    context: typer.Context,
    device: Device,
    models: Models = "resnet50",
    precision: Literal["float32", "fp16"] = "float32",
    option: Options = None,
    json_file: Json = None,
) -> None:
    """Open to first result with an empty cache and a warm one, and peak host memory."""
    finish(
        opening.measure_opening(setup(context, device, option), choose(models, catalog.FAMILIES), precision), json_file
    )


@app.command("activations")
def activations_command(
    context: typer.Context,
    device: Device,
    models: Models = "reference",
    precision: Precision = None,
    size: Size = None,
    option: Options = None,
    json_file: Json = None,
) -> None:
    """A batch's device memory over the largest set of tensors that is alive at once, at this size and for one row."""
    where, names = setup(context, device, option), choose(models, catalog.FAMILIES)
    chosen, size = usual(device, precision, size)
    finish(activations.measure(where, names, chosen, [size, 1]), json_file)


@app.command()
def shapes(
    context: typer.Context,
    device: Device,
    model: Annotated[str, typer.Option("--model", "-m")] = "minilm",
    precision: Literal["float32", "fp16"] = "float32",
    option: Options = None,
    json_file: Json = None,
) -> None:
    """What a new batch size and text length cost."""
    finish(opening.measure_shapes(setup(context, device, option), model, precision), json_file)


@app.command("tuning")
def tuning_command(
    context: typer.Context,
    device: Device,
    models: Models = "reference",
    precision: Literal["float32", "fp16"] = "float32",
    size: Annotated[int | None, typer.Option("--batch", "-b", min=1, help="32 on a GPU, and 8 on a CPU.")] = None,
    option: Options = None,
    rounds: Rounds = 5,
    json_file: Json = None,
) -> None:
    """Tuned against untuned. `-o tuning=full` measures more."""
    chosen, size = choose(models, catalog.FAMILIES), size or (32 if device == "gpu" else 8)
    finish(tuning.measure_tuning(setup(context, device, option, rounds), chosen, precision, size), json_file)


@app.command("corners")
def corners_command(
    context: typer.Context,
    device: Device,
    part: Annotated[str, typer.Option(help="Only these: operators,interfaces,overheads,models.")] = "",
    match: Annotated[str, typer.Option("-k", help="Only the operators with this in their name.")] = "",
    option: Options = None,
    rounds: Rounds = 3,
    json_file: Json = None,
) -> None:
    """Single operators, every interface, fixed costs and other models, with the worst first."""
    where = setup(context, device, option, rounds)
    parts = {
        "operators": corners.measure_operators(where, [name for name in CASES if match in name]),
        "interfaces": interfaces.measure_interfaces(where),
        "overheads": corners.measure_overheads(where),
    }
    if device == "cpu":
        parts["models"] = corners.measure_models(where)
    chosen = itertools.chain.from_iterable(
        parts[name] for name in choose(part or ("operators" if match else ""), parts)
    )
    finish(chosen, json_file, mean_floors={} if match else {"operators": 0.8}, ranked=True)


@app.command()
def export(
    context: typer.Context, names: Annotated[str, typer.Argument(help=f"Models, or {', '.join(GROUPS)}.")]
) -> None:
    """Write the ONNX files that are missing."""
    store: Store = context.obj[0]
    known = [*itertools.chain(*GROUPS.values()), *(f"{name}-dynamo" for name in catalog.FAMILIES)]
    with ThreadPoolExecutor(CORES) as pool:
        for path in pool.map(store.export, choose(names, known)):
            print(path, flush=True)


@app.command("skeleton")
def skeleton_command(context: typer.Context, out: Path) -> None:
    """Write the downloaded MiniLM without its large weights, to carry to an offline machine for --skeleton."""
    skeleton.strip(context.obj[0].export(MINILM), out)


app()
