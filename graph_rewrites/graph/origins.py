"""Which values of the original model a rewritten one's values stand for, so they can be compared.

A value that keeps its meaning keeps its name, apart from the exceptions here.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

NARROWED = "fp16"
"""The suffix of a value that the original holds in fp32."""

_PARTS = "ort_triton.parts"


class Origin(NamedTuple):
    name: str
    columns: range | None = None
    """Where it lies along the last axis, if it is only a part."""


def note_parts(merged: ir.Value, parts: Sequence[ir.Value], widths: Sequence[int]) -> None:
    """`merged` holds them side by side along its last axis."""
    names = (part.name or "" for part in parts)
    merged.metadata_props[_PARTS] = json.dumps(list(zip(names, widths, strict=True)))


def origins_of(value: ir.Value) -> Iterator[Origin]:
    """Candidates, of which the original may have none."""
    start = 0
    parts = json.loads(value.metadata_props.get(_PARTS, "[]"))
    for name, width in parts or [(value.name or "", None)]:
        columns = None if width is None else range(start, start := start + width)
        for each in dict.fromkeys([name, name.removesuffix(f"_{NARROWED}")]):
            yield Origin(each, columns)
