"""Terminal output. Names come from models and files, so nothing is read as markup or as a control sequence."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

_UNLIMITED_WIDTH = 10_000


def line(text: str) -> None:
    Console().print(_plain(text), soft_wrap=True)


def error(cause: BaseException) -> None:
    message = " ".join(str(cause).split()) or type(cause).__name__
    Console(stderr=True).print(Text("error:", "bold red"), _plain(message), soft_wrap=True)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A heading that starts with ">" has its column aligned right."""
    columns = [Column(h.lstrip(">"), justify="right" if h[0] == ">" else "left", overflow="fold") for h in headings]
    grid = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in rows:
        grid.add_row(*(_plain(str(cell)) for cell in row))
    # In a pipe each row stays on one line.
    Console(width=None if Console().is_terminal else _UNLIMITED_WIDTH).print(grid)


@contextmanager
def working(what: str) -> Iterator[Progress]:
    """Show that something is going on, and for how long. The one task may be given a total."""
    console = Console(stderr=True)
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    quiet = not console.is_terminal
    with Progress(*columns, console=console, transient=True, disable=quiet, refresh_per_second=4) as progress:
        progress.add_task(_plain(what).plain, total=None)
        yield progress


def scaled(value: float, unit: str) -> str:
    """Such as "1.25 GB"."""
    for prefix, size in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= 0.9995 * size:
            return f"{value / size:.3g} {prefix}{unit}"
    return f"{value:.3g} {unit}"


def shape(axes: Sequence[int | str | None] | None) -> str:
    return "any" if axes is None else f"({', '.join('any' if axis is None else str(axis) for axis in axes)})"


def _plain(text: str) -> Text:
    return Text("".join(c if c.isprintable() else repr(c)[1:-1] for c in text))
