"""Standard elementwise nodes as the steps of a program."""

from __future__ import annotations

from collections.abc import Callable

import ml_dtypes
import numpy as np
import onnx_ir as ir

from ...ops.spec.code import Expr
from ...ops.spec.formulas import FORMULAS
from ...ops.spec.program import Argument, Step
from ..contents.intended_rounding import rounds_on_purpose
from ..graph.dims import rank_of
from ..graph.values import FLOATS, constant_of, given_inputs, input_of, standard_op
from .description import Operation, Source
from .stand_ins import TYPE_ATTRIBUTES, is_stand_in

_PROGRAM_TYPES = (*FLOATS, ir.DataType.BOOL)
_INTEGERS = tuple(ir.DataType[name] for name in ("INT8", "UINT8", "INT16", "INT32", "INT64"))


def is_step(node: ir.Node) -> bool:
    """Whether a program, which computes in fp32, can do what this node does."""
    if standard_op(node) not in FORMULAS or len(node.outputs) != 1 or rounds_on_purpose(node):
        return False
    result = node.outputs[0].dtype
    tensors = tensor_inputs(node)
    allowed = _PROGRAM_TYPES + _INTEGERS * (node.op_type == "Cast")
    if result not in _PROGRAM_TYPES or not tensors:
        return False
    if any(v.dtype not in allowed or not isinstance(v.type, ir.TensorType) for v in tensors):
        return False
    if node.op_type == "Clip" and any(v in tensors and rank_of(v) != 0 for v in node.inputs[1:]):
        return False
    try:
        _, step = translate(node, "result", lambda _: "x")
        step.trace({"x": Expr("given")})
    except ValueError:
        return False
    return True


def tensor_inputs(node: ir.Node) -> list[ir.Value]:
    """The inputs that do not become literals."""
    return [value for value in given_inputs(node) if _literal(node, value) is None]


def translate(
    node: ir.Node, result: str, name_of: Callable[[ir.Value], str]
) -> tuple[Operation, Step]:
    """The node as its body spells it, and as its program does."""

    def source(value: ir.Value | None) -> Source:
        if value is None:
            return None
        literal = _literal(node, value)
        return name_of(value) if literal is None else literal

    sources = tuple(map(source, node.inputs))
    operation = Operation(result, node.op_type, sources, tuple(node.attributes.values()))
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    for name in TYPE_ATTRIBUTES if is_stand_in(node) else ():
        del attributes[name]
    given = (arg for arg in sources if arg is not None)
    args: list[Argument] = [arg if isinstance(arg, str) else float(arg) for arg in given]
    if node.op_type == "Clip":
        assert node.outputs[0].dtype is not None
        largest = float(ml_dtypes.finfo(node.outputs[0].dtype.numpy()).max)
        for index, name, default in ((1, "min", -largest), (2, "max", largest)):
            if input_of(node, index) is None:
                args.insert(index, attributes.pop(name, default))
    return operation, Step(node.op_type, tuple(args), attributes)


def _literal(node: ir.Node, value: ir.Value) -> np.ndarray | None:
    """A one-element constant as a scalar, unless its axes might raise the result's rank."""
    if value.shape is None or any(dim != 1 for dim in value.shape):
        return None
    array = constant_of(value)
    if array is None or array.dtype.kind in "OSUc":
        return None
    others = [other for other in given_inputs(node) if other.const_value is None]
    if array.ndim > max((rank_of(other) or 0 for other in others), default=0):
        return None
    return array.reshape(())
