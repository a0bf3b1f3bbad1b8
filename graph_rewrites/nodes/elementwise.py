"""Standard elementwise nodes as the steps of a program."""

from __future__ import annotations

from collections.abc import Callable

import ml_dtypes
import numpy as np
import onnx_ir as ir

from ...ops.spec.code import Expr
from ...ops.spec.formulas import INTEGERS, SUMS
from ...ops.spec.program import Argument, Step
from ...ops.spec.quantization import TABLE
from ...ops.spec.typed_steps import ELEMENTWISE_OPS, TYPE
from ..contents.intended_rounding import rounds_on_purpose
from ..contents.jumps import leads_to_a_jump, leads_to_an_edge
from ..graph.dims import rank_of
from ..graph.operands import widened_from
from ..graph.quantizers import is_quantizer
from ..graph.values import FLOATS, constant_of, given_inputs, input_of, standard_op
from .description import Operation, Source
from .movements import MOVING
from .quantizer_steps import arguments_of, broadcasts, is_supported, translate_quantizer
from .stand_ins import TYPE_ATTRIBUTES, is_stand_in

_PROGRAM_TYPES = (*FLOATS, *INTEGERS, ir.DataType.BOOL)
_STEP_OPS = ELEMENTWISE_OPS.union(MOVING)


def is_step(node: ir.Node) -> bool:
    """Whether a program can do what this node does."""
    if is_quantizer(node):
        return is_supported(node) and broadcasts(node) and bool(tensor_inputs(node))
    if (
        standard_op(node) not in ELEMENTWISE_OPS
        or len(node.outputs) != 1
        or TYPE in node.attributes
    ):
        return False
    tensors = tensor_inputs(node)
    if node.outputs[0].dtype not in _PROGRAM_TYPES or not tensors or rounds_on_purpose(node):
        return False
    if any(v.dtype not in _PROGRAM_TYPES or not isinstance(v.type, ir.TensorType) for v in tensors):
        return False
    if node.op_type == "Clip" and any(v in tensors and rank_of(v) != 0 for v in node.inputs[1:]):
        return False
    try:
        _, step = translate(node, "result", lambda _: "x")
        step.trace({"x": Expr("given")})
    except ValueError:
        return False
    return True


def is_spelled_step(node: ir.Node) -> bool:
    """Whether a body can also write it from the step alone, as it must inside an anchor."""
    return is_step(node) and (node.op_type == TABLE or not is_stand_in(node))


def tensor_inputs(node: ir.Node) -> list[ir.Value]:
    """The inputs that do not become literals."""
    inputs = arguments_of(node) if is_quantizer(node) else given_inputs(node)
    return [value for value in inputs if _literal(node, value) is None]


def translate(
    node: ir.Node, result: str, name_of: Callable[[ir.Value], str]
) -> tuple[Operation, Step]:
    """The node as its body spells it, and as its program does."""

    def source(value: ir.Value | None) -> Source:
        if value is None:
            return None
        literal = _literal(node, value)
        return name_of(value) if literal is None else literal

    sources = tuple(map(source, arguments_of(node) if is_quantizer(node) else node.inputs))
    given = (arg for arg in sources if arg is not None)
    args: list[Argument] = [arg if isinstance(arg, str) else _number(arg) for arg in given]
    if is_quantizer(node):
        return translate_quantizer(node, result, sources, args)
    operation = Operation(result, node.op_type, sources, tuple(node.attributes.values()))
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    if node.op_type == TABLE and is_stand_in(node):
        table = {"entries": tuple(attributes["entries"]), "to": attributes["to"]}
        return operation, Step(TABLE, tuple(args), table)
    for name in TYPE_ATTRIBUTES if is_stand_in(node) else ():
        del attributes[name]
    x = given_inputs(node)[-1 if node.op_type == "Where" else 0]
    dtype = x.dtype
    assert dtype is not None
    if node.op_type == "Clip":
        limits = (ml_dtypes.iinfo if dtype in INTEGERS else ml_dtypes.finfo)(dtype.numpy())
        for index, name in ((1, "min"), (2, "max")):
            if input_of(node, index) is None:
                default = _number(np.array(getattr(limits, name), dtype.numpy()))
                args.insert(index, attributes.pop(name, default))
    if node.op_type in ("Cos", "Sin") and (widened_from(x) or x).dtype == ir.DataType.FLOAT16:
        attributes["is_small"] = 1
    if (named := _step_type(node, dtype)) is not None:
        attributes[TYPE] = named.numpy().name
    return operation, Step(node.op_type, tuple(args), attributes)


def _step_type(node: ir.Node, dtype: ir.DataType) -> ir.DataType | None:
    """None where it will do to compute in fp32, and to round as little as possible."""
    if dtype not in FLOATS:
        is_exact = (node.outputs[0].dtype if node.op_type == "Cast" else dtype) in INTEGERS
        return dtype if is_exact else None
    if not is_stand_in(node) and leads_to_a_jump(node, _STEP_OPS):
        return dtype
    must_cancel = node.op_type in SUMS and leads_to_an_edge(node, _STEP_OPS)
    return ir.DataType.FLOAT if must_cancel else None


def _number(literal: np.ndarray) -> float:
    """A config's integers are signed, and wrap around to the step's type."""
    return int(literal.astype(np.int64)) if literal.dtype.kind in "iu" else float(literal)


def _literal(node: ir.Node, value: ir.Value) -> np.ndarray | None:
    """A one-element constant as a scalar, unless its axes might raise the result's rank."""
    is_parameter = is_quantizer(node) and value is not node.inputs[0]
    if is_parameter and (array := constant_of(value)) is not None and len(np.unique(array)) == 1:
        return array.flat[:1].reshape(())  # Merged layers may have one for each column.
    if value.shape is None or any(dim != 1 for dim in value.shape):
        return None
    if node.op_type == "PRelu" and value is node.inputs[0]:
        return None  # It alone gives the result its shape.
    array = constant_of(value)
    if array is None or array.dtype.kind in "OSUc":
        return None
    others = [other for other in given_inputs(node) if other.const_value is None]
    if array.ndim > max((rank_of(other) or 0 for other in others), default=0):
        return None
    return array.reshape(())
