"""Large plain matrix products with nothing to fuse, which cuBLAS runs faster than our kernels."""

from __future__ import annotations

from ..graph.values import standard_op
from ..report import Refusal, Report
from .groups import Group


def without_bare_products(groups: list[Group], report: Report) -> list[Group]:
    kept = []
    for group in groups:
        if _suits_cublas(group):
            report.leave_alone(group.root, Refusal("it is large and bare, so cuBLAS is faster"))
        else:
            kept.append(group)
    return kept


def _suits_cublas(group: Group) -> bool:
    """Seeing through a Transpose is a fusion too: it saves a copy."""
    anchor = group.anchor
    if anchor is None or anchor.steps or group.epilogue:
        return False
    sources = [standard_op(operand.value.producer()) for operand in anchor.operands]
    return "Transpose" not in sources and anchor.op.loses_to_cublas(anchor.use)
