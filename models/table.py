"""Tables, as plain text or Markdown."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

from ..graph_rewrites.report import printable

NOTHING = "-"

Line = Mapping[str, str]
"""Cells by heading. A column whose heading starts with ">" is aligned right."""


def number(value: float | None, spec: str, unit: str = "") -> str:
    return NOTHING if value is None else f"{value:{spec}}{unit}"


def escape(text: str, markdown: bool = False) -> str:
    return re.sub(r"[\\`*|<>\[\]]", r"\\\g<0>", printable(text)) if markdown else printable(text)


def format_table(lines: Iterable[Line], totals: Sequence[Line] = (), markdown: bool = False) -> str:
    """A column with nothing in it is left out."""
    if not (lines := list(lines)):
        return ""
    filled = {heading for line in lines for heading, cell in line.items() if cell != NOTHING}
    headings = [heading for heading in lines[0] if heading in filled]
    titles = [heading.removeprefix(">") for heading in headings]
    body = [[escape(line[heading], markdown) for heading in headings] for line in lines]
    foot = [[line.get(heading, "") for heading in headings] for line in totals]
    if markdown:
        rules = ["---:" if heading.startswith(">") else "---" for heading in headings]
        foot = [[cell and f"**{cell}**" for cell in cells] for cells in foot]
        return "\n".join(f"| {' | '.join(cells)} |" for cells in (titles, rules, *body, *foot))
    widths = [max(map(len, column)) for column in zip(titles, *body, *foot, strict=True)]
    rules = ["-" * width for width in widths]
    specs = [
        f"{'>' if heading.startswith('>') else '<'}{width}"
        for heading, width in zip(headings, widths, strict=True)
    ]
    text = ("  ".join(map(format, cells, specs)) for cells in (titles, rules, *body, *foot))
    return "\n".join(map(str.rstrip, text))
