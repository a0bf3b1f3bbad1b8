"""Plain-text tables."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..graph_rewrites.report import printable


def format_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Columns whose heading starts with ">" are aligned to the right."""
    lines = [[heading.removeprefix(">") for heading in headings]]
    lines += [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    aligners = [str.rjust if heading.startswith(">") else str.ljust for heading in headings]
    return "\n".join(
        "  ".join(
            align(cell, width) for cell, width, align in zip(line, widths, aligners, strict=True)
        ).rstrip()
        for line in lines
    )


def number(value: float | None, spec: str, unit: str = "") -> str:
    return "-" if value is None else f"{value:{spec}}{unit}"
