"""What every spelling of attention comes down to, and the checks that they share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from ...ops.spec.node_format import MAX_HEAD_SIZE
from ..graph.dims import Dims, dims_of
from ..graph.values import FLOATS
from ..report import Refusal
from .scores import Term, Terms


@dataclass(frozen=True)
class Spelling:
    """What the model's own nodes compute, before anything around them is looked at."""

    members: list[ir.Node]
    """The last one makes the result."""
    q: ir.Value
    k: ir.Value
    v: ir.Value
    result: ir.Value
    dims: Dims
    """Of the product."""
    weight_rank: int
    scores: Callable[[Terms, Term], Term]
    """From the product to the scores, in the shape of the weights."""
    k_is_transposed: bool = False
    shared_heads: tuple[int, ...] = ()
    """For each query head, its head of k and v, if those have fewer."""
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
    if q.dtype not in FLOATS or k.dtype != q.dtype or v.dtype not in FLOATS:
        raise Refusal("its queries, keys and values are not all float32, float16 or bfloat16")
    if not all(isinstance(size, int) and 0 < size <= MAX_HEAD_SIZE for size in head_sizes):
        raise Refusal(f"its heads may be wider than {MAX_HEAD_SIZE}")
