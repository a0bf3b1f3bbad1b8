"""Finds the epilogues that make each output from two columns of a product, as SwiGLU does.

No spelling is matched. Every move is taken back to the tensors that the program reads, and what
is then read of the anchor's result must be its two halves, or its even and its odd columns.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ..planning.product import Gate
from ..planning.sizes import is_unit, surely_divides, surely_equal, surely_same
from ..planning.tensor import Tensor
from ..spec.code import assemble
from ..spec.program import ANCHOR
from .evaluation import Evaluation, Lowered
from .mapped import Source, reshaped, with_item
from .movements import UNDO

Moves = tuple[str, ...]
"""The steps that move a value on its way to a result, in order."""


class Gated(NamedTuple):
    """All tensors have the anchor's axes, with half its columns."""

    gate: Gate
    lowered: Lowered
    """Its code is given both parts of the anchor's result."""
    outputs: list[Source]


def gated(evaluation: Evaluation, outputs: Sequence[Tensor], axis: int) -> Gated | None:
    """`axis` is that of the columns of the anchor, which is a contiguous tensor."""
    anchor, shape = evaluation[ANCHOR], outputs[0].shape
    assert isinstance(anchor, Tensor)
    is_half = 2 * outputs[0].size == anchor.size > 0 and surely_divides(2, anchor.shape[axis])
    if not is_half or any(y.shape != shape for y in outputs) or not _forks_once(evaluation):
        return None
    unmoved: list[tuple[str, Moves]] = [(name, ()) for name in evaluation.results]
    results, leaves = evaluation.traced(unmoved, lambda name, moves: (name, *moves))
    read = {e: evaluation.moved(*leaf).broadcast_to(shape) for leaf, e in leaves.items()}
    of_anchor = [expr for (name, _), expr in leaves.items() if name == ANCHOR]
    parts = {expr: x for expr in of_anchor if isinstance(x := read[expr], Tensor)}
    if not len(parts) == len(of_anchor) == 2:
        return None
    first, second = sorted(parts, key=lambda expr: parts[expr].byte_offset)
    width = anchor.shape[axis] // 2
    halved = with_item(anchor.shape, axis, width)

    is_unmoved, order = surely_same(shape, halved), parts[first].memory_order

    def seen(x: Source) -> Source:
        return x if is_unmoved else reshaped(x.view(*order), halved)

    for gate in (Gate(1, width), Gate(2, 1)):
        if all(map(_is_same, (seen(read[first]), seen(read[second])), gate.parts(anchor, axis))):
            others = [expr for expr in read if expr not in parts]
            code = assemble([first, second, *others], results)
            operands = tuple(seen(read[expr]) for expr in others)
            return Gated(gate, Lowered(code, operands), list(map(seen, outputs)))
    return None


def _forks_once(evaluation: Evaluation) -> bool:
    """Whether the anchor's result is only rearranged, and in at most two ways."""
    ways: dict[str, set[Moves]] = defaultdict(set, {name: {()} for name in evaluation.results})
    for name, step in reversed(evaluation.steps.items()):
        if name not in evaluation.frames:
            continue
        if len(ways[name]) > 2 or not (step.is_elementwise or step.op in (*UNDO, "Select")):
            return False
        for arg in step.names:
            ways[arg] |= {moves if step.is_elementwise else (name, *moves) for moves in ways[name]}
    return len(ways[ANCHOR]) == 2


def _is_same(x: Source, y: Tensor) -> bool:
    if not isinstance(x, Tensor) or x.byte_offset != y.byte_offset:
        return False
    return all(
        is_unit(n) or surely_equal(a, b)
        for n, a, b in zip(y.shape, x.strides, y.strides, strict=True)
    )
