"""The `headrace` command."""

from importlib.metadata import version
from typing import Annotated

import typer

from headrace.cli import commands, measure, tune
from headrace.cli.options import command

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

for function in (
    commands.devices,
    commands.inspect,
    commands.run,
    measure.bench,
    measure.trace,
    tune.tune,
    commands.serve,
):
    app.command()(command(function))


@app.callback(invoke_without_command=True)
def main(show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Run ONNX models on any OpenCL device."""
    if show_version:
        typer.echo(f"headrace {version('headrace')}")
        raise typer.Exit
