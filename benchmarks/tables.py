"""Writes tables.md from the results in this folder."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from pathlib import Path

from ort_triton.models.bench.decode.report import format_decode_results
from ort_triton.models.bench.models.report import format_markdown
from ort_triton.models.bench.ops.suite import format_op_results
from ort_triton.models.bench.programs.suite import format_program_results
from ort_triton.models.bench.results import Results
from ort_triton.models.bench.serving.report import format_serving_results

FOLDER = Path(__file__).parent

_AS_TEXT: dict[str, Callable[[Results], str]] = {
    "bench-decode": format_decode_results,
    "bench-ops": format_op_results,
    "bench-programs": format_program_results,
    "bench-serving": format_serving_results,
}


def tables() -> str:
    """In the order of the README's commands."""
    names = re.findall(r"--json (\w+)\.json", (FOLDER / "README.md").read_text())
    sections = (f"## {name}\n\n{_report(FOLDER / f'{name}.json')}\n" for name in names)
    return "\n".join(["# Tables\n\nFrom [these commands](README.md), by `tables.py`.\n", *sections])


def _report(path: Path) -> str:
    results = Results.load(path, json.loads(path.read_bytes())["command"])
    if results.command in _AS_TEXT:
        return f"```text\n{_AS_TEXT[results.command](results)}\n```"
    return re.sub(r"(?m)^(- .{150}).+", r"\1...", format_markdown(results))  # Failures run long.


if __name__ == "__main__":
    (FOLDER / "tables.md").write_text(tables())
