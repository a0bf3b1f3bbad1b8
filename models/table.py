"""Tables, as plain text or Markdown. A column whose heading starts with ">" is aligned right."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from ..graph_rewrites.report import printable

NOTHING = "-"


def number(value: float | None, spec: str, unit: str = "") -> str:
    return NOTHING if value is None else f"{value:{spec}}{unit}"


def format_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [[heading.removeprefix(">") for heading in headings]]
    lines += [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    specs = [
        f"{'>' if h.startswith('>') else '<'}{w}" for h, w in zip(headings, widths, strict=True)
    ]
    return "\n".join("  ".join(map(format, line, specs)).rstrip() for line in lines)


def _markdown_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rules = ["---:" if heading.startswith(">") else "---" for heading in headings]
    lines = [[heading.removeprefix(">") for heading in headings], rules, *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _markdown_text(text: str) -> str:
    return re.sub(r"[\\`*|<>\[\]]", r"\\\g<0>", printable(text))


@dataclass(frozen=True)
class Style:
    of_rows: Callable[[Sequence[str], Iterable[Sequence[str]]], str]
    escape: Callable[[str], str]
    bold: Callable[[str], str]

    def of_columns(self, columns: Mapping[str, Sequence[str]]) -> str:
        """Empty columns are left out."""
        columns = {name: cells for name, cells in columns.items() if set(cells) - {"", NOTHING}}
        return self.of_rows(list(columns), zip(*columns.values(), strict=True))


PLAIN = Style(format_table, str, str)
MARKDOWN = Style(_markdown_table, _markdown_text, "**{}**".format)
