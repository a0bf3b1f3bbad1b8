"""What every spelling of attention comes down to, and the checks that they share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ...ops.spec.node_format import MAX_HEAD_SIZE
from ..graph.dims import Dims, dims_of
from ..graph.quantizers import BYTES
from ..graph.values import FLOATS
from ..report import Refusal
from .scores import Term, Terms

PRODUCTS = ("MatMul", "MatMulInteger")


@dataclass(frozen=True)
class Cache:
    """Each pair is of keys and of values. A present is missing if the model has no name for it."""

    pasts: Sequence[ir.Value]
    presents: Sequence[ir.Value | None]
    capacity: ir.Value | None = None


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
    weights: Callable[[Terms], Term] | None = None
    """From the probabilities to what the values are weighed with, if that is something else."""
    zeros: tuple[int, int, int] = (0, 0, 0)
    """The zero points of q, k and v."""
    k_is_transposed: bool = False
    shared_heads: tuple[int, ...] = ()
    """For each query head, its head of k and v, if those have fewer."""
    causal: bool = False
    guard: ir.Node | None = None
    """The Where that gives a row of NaNs weights of 0."""
    visible: Callable[[Terms], Term] = lambda _: 1.0
    """The Attention op gives zeros for a query that its mask shows no key."""
    cache: Cache | None = None
    """With one, k and v are the new keys and values."""
    lengths: ir.Value | None = None
    window: int = 0
    zeroes_blind_rows: bool = False
    """A query that the lengths leave no key gives zeros."""

    @property
    def counts_keys(self) -> bool:
        """Whether the node itself finds the keys that a query sees, beyond a plain triangle."""
        return bool(self.cache or self.lengths or self.window)


def matrix_dims(value: ir.Value | None) -> Dims:
    dims = dims_of(value)
    if dims is None or len(dims) < 2 or 0 in dims:
        raise Refusal("its queries, keys and values are not all known to be matrices")
    return dims


def check_factors(q: ir.Value, k: ir.Value, v: ir.Value, head_sizes: list[int | str]) -> None:
    are_alike = (q.dtype in FLOATS and k.dtype == q.dtype) or {q.dtype, k.dtype} <= {*BYTES}
    if not are_alike or v.dtype not in (*FLOATS, *BYTES):
        raise Refusal("its queries, keys and values are not all float32, float16 or bfloat16")
    if not all(isinstance(size, int) and 0 < size <= MAX_HEAD_SIZE for size in head_sizes):
        raise Refusal(f"its heads may be wider than {MAX_HEAD_SIZE}")
