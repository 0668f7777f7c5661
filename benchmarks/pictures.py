"""Draws the manual's pictures, as SVG, from saved measurements."""

import json
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

WIDTH, LABELS, ROW = 860, 230, 18
COLOURS = {"host": "#b8bec6", "upload": "#e69f00", "kernel": "#0072b2", "download": "#009e73"}
TRACE_MS = 12


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{max(width, 0.5):.1f}" height="{ROW - 5}" fill="{colour}"/>'


def _picture(rows: int, parts: Iterable[str]) -> str:
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {(rows + 2) * ROW}" font-family="sans-serif"'
    return "\n".join([f'{head} font-size="12"><rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])


def _rule(x: float, rows: int, label: str) -> str:
    line = f'<path d="M{x:.1f} {ROW}V{(rows + 1) * ROW}" stroke="#555" stroke-width="0.5" stroke-dasharray="3"/>'
    return line + _text(x, (rows + 1.7) * ROW, label, "middle")


def draw_ratios(files: Sequence[Path]) -> str:
    """A bar for each row that `speed --json` saved, after the name of its file."""
    rows = [
        row | {key: f"{file.stem} {row[key]}" for key in ("name", "group")}
        for file in files
        for row in json.loads(file.read_text())
        if row["value"] and row["group"]
    ]
    groups = [row["group"] for row in rows]
    rows.sort(key=lambda row: groups.index(row["group"]))
    scale = (WIDTH - LABELS - 50) / max(2, *(row["value"] for row in rows))
    parts = [_text(LABELS, 13, "The peer's time over ours: more is better")]
    for line, row in enumerate(rows, 1):
        y, length = line * ROW, row["value"] * scale
        parts.append(_text(LABELS - 8, y + 11, row["name"], "end"))
        parts.append(_bar(LABELS, y, length, COLOURS["kernel" if row["value"] >= 1 else "upload"]))
        parts.append(_text(LABELS + length + 5, y + 11, f"{row['value']:.2f}"))
    return _picture(len(rows), [*parts, *(_rule(LABELS + at * scale, len(rows), f"{at}x") for at in (1, 2))])


def draw_trace(file: Path) -> str:
    """A stretch from the middle of a saved trace, with a line for each slot's host work and one for its queues."""
    events = [event for event in json.loads(file.read_text())["traceEvents"] if event["ph"] == "X"]
    start, left = sorted(event["ts"] for event in events)[len(events) // 2], 110
    scale = (WIDTH - left - 20) / (TRACE_MS * 1000)
    lines = sorted({(event["pid"], event["cat"] != "host") for event in events})
    parts = []
    for place, (kind, colour) in enumerate(COLOURS.items()):
        parts += [_bar(left + 100 * place, 2, 13, colour), _text(left + 100 * place + 18, 13, kind)]
    for line, (slot, on_device) in enumerate(lines, 1):
        name = f"slot {slot - 1}, {'device' if on_device else 'host'}" if slot else "weights"
        parts.append(_text(left - 8, line * ROW + 11, name, "end"))
    for event in events:
        first, last = max(event["ts"] - start, 0), min(event["ts"] + event["dur"] - start, TRACE_MS * 1000)
        if first < last:
            y = (1 + lines.index((event["pid"], event["cat"] != "host"))) * ROW
            parts.append(_bar(left + first * scale, y, (last - first) * scale, COLOURS.get(event["cat"], "#cc79a7")))
    rules = (_rule(left + ms * 1000 * scale, len(lines), f"{ms} ms") for ms in range(0, TRACE_MS + 1, 2))
    return _picture(len(lines), [*parts, *rules])
