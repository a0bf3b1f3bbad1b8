"""What every spelling of attention comes down to, and the checks that they share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from ...ops.spec.node_format import MAX_HEAD_SIZE
from ..graph.dims import Dims, dims_of
from ..graph.values import FLOATS
from ..report import Refusal, require
from .scores import Term, Terms


@dataclass(frozen=True)
class Spelling:
    """What the model's own nodes compute, before anything around them is looked at."""

    members: list[ir.Node]
    q: ir.Value
    k: ir.Value
    v: ir.Value
    result: ir.Value
    dims: Dims
    """Of the scores."""
    scores: Callable[[Terms, Term], Term]
    """From the product to what the Softmax reads."""
    k_is_transposed: bool = False
    causal: bool = False
    guard: ir.Node | None = None
    """The Where that gives a row of NaNs weights of 0."""
    visible: Callable[[Terms], Term] = lambda _: 1.0
    """The Attention op gives zeros for a query that its mask shows no key."""


def matrix_dims(value: ir.Value | None) -> Dims:
    dims = dims_of(value)
    if dims is None or len(dims) < 2 or 0 in dims:
        raise Refusal("its queries, keys and values are not all known to be matrices")
    return dims


def check_factors(q: ir.Value, k: ir.Value, v: ir.Value, head_sizes: list[int | str]) -> None:
    if q.dtype not in FLOATS or not q.dtype == k.dtype == v.dtype:
        raise Refusal("its queries, keys and values are not all float32, float16 or bfloat16")
    if not all(isinstance(size, int) and 0 < size <= MAX_HEAD_SIZE for size in head_sizes):
        raise Refusal(f"its heads may be wider than {MAX_HEAD_SIZE}")


def check_rank(product: Dims, scores: Dims) -> None:
    """An operand may broadcast the product along any of its axes, but not add one."""
    require(len(scores) <= len(product), "a mask or bias is larger than its scores")
