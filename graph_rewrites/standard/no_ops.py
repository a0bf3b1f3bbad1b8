"""Recognise and remove the nodes that return an input unchanged."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from ..graph.builder import Inserter
from ..graph.dims import dims_of, is_negative
from ..graph.values import (
    RESHAPES,
    attribute_of,
    constant_of,
    discard_unread,
    input_of,
    integers_of,
    is_op,
    is_read,
    may_be_nonzero,
    replace_node,
    scalar_of,
    sole_reader,
)
from ..shapes.arithmetic import slices_of

_NEUTRAL = {"Add": 0, "And": True, "Div": 1, "Mul": 1, "Or": False}


def remove_no_op(node: ir.Node) -> bool:
    check = _IS_NO_OP.get(node.op_type) if node.domain == "" else None
    source = input_of(node, 0)
    if node.domain == "" and node.op_type in (*_NEUTRAL, "Where"):
        source = passed_through(node.op_type, node.inputs, _ignores_sign_of_zero(node))
        return bool(source and _has_shape_of(node, source) and bypass(node, source))
    return bool(check and source and check(node) and bypass(node, source))


def passed_through(
    op_type: str, inputs: Sequence[ir.Value | None], signless_zero: bool = False
) -> ir.Value | None:
    """The input that an elementwise op only broadcasts, as x in `x * 1` and `x and True`."""
    scalars = [scalar_of(value) for value in inputs]
    if op_type == "Where" and len(inputs) == 3:
        return None if scalars[0] is None else inputs[1 if scalars[0] else 2]
    if op_type not in _NEUTRAL or len(inputs) != 2:
        return None
    for kept in (0,) if op_type == "Div" else (0, 1):
        scalar = scalars[1 - kept]
        if scalar is not None and scalar == _NEUTRAL[op_type]:
            is_exact = op_type != "Add" or scalar.dtype.kind in "iu"  # -0.0 + 0.0 is 0.0.
            return inputs[kept] if is_exact or signless_zero else None
    return None


def _ignores_sign_of_zero(node: ir.Node) -> bool:
    return is_op(sole_reader(node.outputs[0]), "Softmax")


def _has_shape_of(node: ir.Node, source: ir.Value | None) -> bool:
    dims = dims_of(source)
    return dims is not None and dims == dims_of(node.outputs[0])


def bypass(node: ir.Node, source: ir.Value) -> bool:
    """Let the readers of a node's output read `source`, which is equal to it.

    A graph output keeps its name, which takes an Identity if `source` has to keep its own.
    """
    inputs, output = node.inputs, node.outputs[0]
    if not output.is_graph_output():
        output.replace_all_uses_with(source)
        discard_unread(output)
    elif source.producer() and not source.is_graph_output():
        replace_node(node, source)
    elif node.op_type != "Identity":
        replace_node(node, Inserter(node).Identity(source))
    else:
        return False
    discard_unread(*inputs)
    return True


def _keeps_shape(node: ir.Node) -> bool:
    return _has_shape_of(node, node.inputs[0])


def _keeps_type(node: ir.Node) -> bool:
    source = node.inputs[0]
    return source is not None and source.dtype is not None and source.dtype == node.outputs[0].dtype


def _drops_nothing(node: ir.Node) -> bool:
    may_train = may_be_nonzero(input_of(node, 2))
    return not may_train and not any(map(is_read, node.outputs[1:]))


def _keeps_axes(node: ir.Node) -> bool:
    perm = attribute_of(node, "perm")
    return perm is not None and list(perm) == sorted(perm)


def _slices_everything(node: ir.Node) -> bool:
    cuts = slices_of(node)
    forwards = cuts and all(isinstance(s, int) and not is_negative(s) for *_, s in cuts.values())
    return bool(forwards) and _keeps_shape(node)


def _gathers_in_order(node: ir.Node) -> bool:
    indices = constant_of(node.inputs[1]) if _keeps_shape(node) else None
    return indices is not None and np.array_equal(indices, np.arange(indices.size))


def _pads_nothing(node: ir.Node) -> bool:
    pads = integers_of(node, "pads", 1)
    return bool(pads) and not any(pads or ())


_IS_NO_OP: dict[str, Callable[[ir.Node], bool]] = {
    **dict.fromkeys((*RESHAPES, "Expand", "Tile"), _keeps_shape),
    **dict.fromkeys(("Concat", "Max", "Mean", "Min", "Sum"), lambda node: len(node.inputs) == 1),
    **dict.fromkeys(("Cast", "CastLike"), _keeps_type),
    "Dropout": _drops_nothing,
    "Gather": _gathers_in_order,
    "Identity": lambda node: True,
    "Pad": _pads_nothing,
    "Slice": _slices_everything,
    "Split": lambda node: len(node.outputs) == 1,
    "Transpose": _keeps_axes,
}
