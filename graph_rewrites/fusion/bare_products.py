"""Large plain matrix products with nothing to fuse, which cuBLAS runs faster than our kernels."""

from __future__ import annotations

import math

import onnx_ir as ir

from ..graph.values import HALVES, given_inputs, standard_op
from ..report import Refusal, Report
from .groups import Group

_FEWEST_ROWS, _NARROWEST = 4096, 768
"""From these sizes on, cuBLAS was measured to be ahead."""


def without_bare_products(groups: list[Group], report: Report) -> list[Group]:
    kept = []
    for group in groups:
        if _is_bare(group) and _suits_cublas(*given_inputs(group.root)[:2]):
            report.leave_alone(group.root, Refusal("it is large and bare, so cuBLAS is faster"))
        else:
            kept.append(group)
    return kept


def _is_bare(group: Group) -> bool:
    anchor = group.anchor
    return bool(anchor and anchor.op_type == "FusedMatMul" and not (anchor.steps or group.epilogue))


def _suits_cublas(a: ir.Value, b: ir.Value) -> bool:
    """Our kernel would save a Transpose's copy, and is the faster one for few or odd columns."""
    if a.shape is None or b.shape is None or len(b.shape) != 2 or b.dtype not in HALVES:
        return False
    if any(standard_op(value.producer()) == "Transpose" for value in (a, b)):
        return False
    rows = math.prod(size for size in a.shape[:-1] if isinstance(size, int))
    is_wide = all(isinstance(n, int) and n >= _NARROWEST and n % 8 == 0 for n in b.shape)
    return is_wide and rows >= _FEWEST_ROWS
