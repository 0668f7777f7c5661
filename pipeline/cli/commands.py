"""The commands that describe, run and serve."""

from contextlib import AsyncExitStack
from pathlib import Path
from typing import Annotated

import anyio
import numpy as np
import typer

from headrace import limits
from headrace.cli import arrays, display, session
from headrace.cli.options import Files, Model, Rows, Shapes, parse_bytes
from headrace.device import discovery
from headrace.engine import Engine
from headrace.errors import DeviceError, Error
from headrace.options import OpenOptions


def devices() -> None:
    """List the OpenCL devices, best first, and say why any cannot be used."""
    with display.working("Trying each device"):
        found = discovery.devices()
    default = next((device for device in found if not device.problem), None)
    rows = [
        (
            device.index,
            device.name,
            device.kind,
            f"{device.platform} {device.driver}",
            display.scaled(device.memory, "B"),
            device.compute_units,
            ", ".join(device.cores),
            f"unusable: {device.problem}" if device.problem else "default" if device is default else "usable",
        )
        for device in found
    ]
    if rows:
        display.table((">#", "Name", "Kind", "Driver", ">Memory", ">Units", "Cores", "State"), rows)
    if default is None:
        raise DeviceError(f"no usable OpenCL device: install your GPU's driver or, {discovery.INSTALL}")


def inspect(model: Model, files: Files = None, rows: Rows = 1, shapes: Shapes = None, *, options: OpenOptions) -> None:
    """Show a model's inputs and outputs, and the kernels and queues that one batch becomes."""
    with session.opened(model, options) as engine:
        groups = {"input": engine.inputs, "optional": engine.optional_inputs, "output": engine.outputs}
        sides = [(side, info) for side, infos in groups.items() for info in infos]
        display.table(
            ("Tensor", "Name", "Type", "Shape"),
            ((side, info.name, info.dtype, display.shape(info.shape)) for side, info in sides),
        )
        (batch,) = session.batches(engine, files, rows, shapes)
        with display.working("Planning"):
            plan = engine.plan(batch)
        session.introduce(model, engine, batch)
    display.table(
        (">#", "Operator", "Kernel", ">Queue", "After", ">Work", ">Traffic"),
        (
            (
                index,
                launch.label,
                launch.variant or launch.kernel,
                launch.queue,
                " ".join(map(str, launch.waits)),
                display.scaled(launch.flops, "FLOP") if launch.flops else "",
                display.scaled(launch.bytes, "B"),
            )
            for index, launch in enumerate(plan.launches)
        ),
    )
    if options.get("storage") == "image":
        display.table(
            ("Tensor", "Of", "Stored as", ">Size", "Read by"),
            (
                (
                    each.role,
                    each.name,
                    f"image {image.width}x{image.height} {image.dtype}" if (image := each.image) else "buffer",
                    display.scaled(each.bytes, "B"),
                    " ".join(map(str, each.launches)),
                )
                for each in plan.tensors
            ),
        )
    if relays := [launch.relay for launch in plan.launches if launch.relay is not None]:
        display.line(f"relays: {len(set(relays))}, which hold {len(relays)} of these kernels")
    display.line(
        f"launches: {len(plan.launches)}, programs: {plan.programs}, queues: {plan.queues}, "
        f"work: {display.scaled(sum(launch.flops for launch in plan.launches), 'FLOP')}, "
        f"weights: {display.scaled(plan.weight_bytes, 'B')}, activations: {display.scaled(plan.activation_bytes, 'B')}"
    )


def run(
    model: Model,
    files: Files = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write to this .npz or .npy file.")] = None,
    *,
    options: OpenOptions,
) -> None:
    """Run one batch from NumPy files."""
    with session.opened(model, options) as engine:
        if output:
            arrays.check_destination(output, engine.outputs)
        batch = arrays.read_batch(engine.inputs + engine.optional_inputs, files or ())
        with display.working("Building kernels and running"):
            outputs = arrays.flattened(engine.run(batch))
    if output:
        arrays.write(output, outputs)
    with np.printoptions(precision=4, threshold=6, linewidth=1000):
        rows = [(name, array.dtype, display.shape(array.shape), array.ravel()) for name, array in outputs.items()]
        display.table(("Output", "Type", "Shape", "Values"), rows)


def serve(
    models: Annotated[list[Path], typer.Argument(help="ONNX files, each served under its stem.", show_default=False)],
    host: Annotated[str, typer.Option(help="The address to listen on. There is no authentication.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    max_request_bytes: Annotated[
        int, typer.Option(parser=parse_bytes, metavar="SIZE", help="Refuse larger bodies.")
    ] = limits.REQUEST_BYTES,
    warm_up: Annotated[
        bool, typer.Option("--warm-up", help="Build kernels on a made-up batch before serving.")
    ] = False,
    *,
    options: OpenOptions,
) -> None:
    """Serve models over HTTP with the KServe v2 protocol."""
    try:
        from headrace.server import create_app, process
    except ModuleNotFoundError as error:
        raise Error(f'serving needs {error.name}; run `pip install "headrace[serve]"`') from None
    names = [model.stem for model in models]
    if len(set(names)) < len(names):
        raise Error(f'two models would be named "{max(names, key=names.count)}"; rename one file, or link to it')

    async def open_and_serve() -> None:
        async with AsyncExitStack() as stack:
            listener, engines = stack.enter_context(process.listen(host, port)), {}
            for model in models:
                with display.working(f"Opening {model.name}"):
                    engine = engines[model.stem] = await stack.enter_async_context(Engine.open(model, **options))
                    if warm_up:
                        await engine.warm_up(arrays.made_up_batch(engine.inputs, 1, ()))
            url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
            app = create_app(engines, max_request_bytes=max_request_bytes)
            await process.serve(app, listener, lambda: display.line(f"Serving {', '.join(names)} at {url}"))

    anyio.run(open_and_serve)
