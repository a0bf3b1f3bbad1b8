"""The standard nodes that become one custom node."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from ..graph.values import given_inputs
from ..nodes.anchor import Anchor
from .dataflow import Dataflow


@dataclass(eq=False)
class Group:
    results: list[ir.Value]
    root: ir.Node | None = None
    anchor: Anchor | None = None
    spine: list[ir.Value] = field(default_factory=list)
    """The anchor's result and what follows from it."""
    epilogue: set[ir.Value] = field(default_factory=set)
    """All steps after the anchor, and those that feed them."""
    prologues: dict[int, set[ir.Value]] = field(default_factory=dict)
    """The steps before each of the anchor's operands."""
    narrowing: ir.Node | None = None
    """A Cast of the first operand that the kernel does by itself."""
    is_gated: bool = False
    """Its results have half the anchor's columns, and its kernel cannot move them."""
    norm: Norm | None = None
    """What gives a product's first operand, in place of a prologue."""

    @property
    def presents(self) -> Sequence[ir.Value]:
        """The further outputs: attention's caches, or a quantiser's range. No program sees them."""
        anchor = self.anchor
        has_more = anchor and ("cache" in anchor.attributes or not anchor.op.takes_epilogue)
        return self.root.outputs[1:] if self.root and has_more else ()

    def operand(self, index: int) -> ir.Value:
        assert self.anchor is not None
        if index == 0 and self.narrowing:
            return given_inputs(self.narrowing)[0]
        return self.anchor.operands[index].value

    def inputs(self, flow: Dataflow) -> set[ir.Value]:
        """The tensors that it reads."""
        found = {x for value in self.epilogue for x in flow.sources[value]}
        found -= {*self.epilogue, *self.spine}
        for index in range(len(self.anchor.operands) if self.anchor else 0):
            steps = self.prologues.get(index, set())
            found |= {self.operand(index), *(x for v in steps for x in flow.sources[v])} - steps
        return found


@dataclass(frozen=True)
class Norm:
    group: Group
    views: list[ir.Value]
    """Those between its anchor and the product, in order. They run before it instead."""


def grows(result: ir.Value, operand: ir.Value) -> bool:
    """Whether the operand visibly broadcasts `result` to a larger shape."""
    if operand.shape is None or result.shape is None:
        return False
    dims = zip(operand.shape[::-1], result.shape[::-1], strict=False)
    return len(operand.shape) > len(result.shape) or any(
        ours == 1 != theirs for theirs, ours in dims
    )
