"""The one description of a custom node, from which both its config and its body are written."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
import onnx_ir as ir

from ...ops.spec.node_format import View
from ...ops.spec.program import Step
from ...ops.spec.traits import Traits
from ..graph.builder import Builder
from ..opsets.upgrade import OLDEST_OPSET as OLDEST_OPSET

Source: TypeAlias = str | np.ndarray | None
"""What a standard node reads: a program's name for a value, a constant, or an omitted input."""


def stored_name(index: int) -> str:
    """Names a node input as it is stored, where `input<k>` names it seen through its view."""
    return f"stored{index}"


@dataclass(frozen=True)
class Operand:
    value: ir.Value
    view: View | None = None


@dataclass(frozen=True)
class Operation:
    """A standard node of the body, or several. Its result hides any earlier one of that name."""

    result: str
    op_type: str | Spelling
    args: tuple[Source, ...]
    attributes: tuple[ir.Attr, ...] = ()
    further: tuple[str, ...] = ()
    """The names of a spelling's results after the first."""


@dataclass(frozen=True)
class Move:
    """The same for a step that moves data."""

    result: str
    step: Step
    dtype: ir.DataType


class Spelling(Hashable, Protocol):
    """A body that writes itself. Equal ones write the same nodes for equal configs."""

    def write(self, op: Builder, *inputs: ir.Value) -> ir.Value | Sequence[ir.Value]: ...


@dataclass
class Fusion:
    """What a custom node computes. Layout changes only its views; None means "as stored"."""

    op: Traits
    attributes: dict[str, Any]
    body: list[Operation | Move] | Spelling
    input_views: list[View | None]
    output_views: list[View | None]
    results: Sequence[str] = ()
    """The names that a list of operations has for the outputs."""


Fusions: TypeAlias = dict[ir.Node, Fusion]
