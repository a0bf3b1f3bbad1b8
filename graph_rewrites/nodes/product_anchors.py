"""Matrix products as anchors."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ...ops.kernels.gemm import MATMUL
from ...ops.spec.program import ANCHOR, Step, input_name
from ..graph.dims import rank_of
from ..graph.quantizers import BYTES
from ..graph.values import FLOATS, input_of
from ..report import require
from .anchor import Anchor, anchor_on, factor_types, with_float8s, with_one_sign, with_zero_points
from .description import Operand


def matmul(node: ir.Node) -> Anchor:
    return with_float8s(anchor_on(MATMUL, node, 2, factor_types(node)), node)


def matmul_integer(node: ir.Node) -> Anchor:
    anchor = with_zero_points(anchor_on(MATMUL, node, 2, BYTES), node, (0, None), None)
    ranks = [rank_of(operand.value) or 0 for operand in anchor.operands]
    require(min(ranks[:2]) >= 2 or not any(ranks[2:]), "its zero points need matrix operands")
    return with_one_sign(anchor, node)


def gemm(node: ir.Node) -> Anchor:
    anchor = anchor_on(MATMUL, node, 2, FLOATS)
    for index, name in enumerate(("transA", "transB")):
        value = anchor.operands[index].value
        require(rank_of(value) in (None, 2), "its operands are not matrices")
        if node.attributes.get_int(name):
            anchor.operands[index] = Operand(value, (1, 0))
            anchor.overrides[name] = 0
    alpha, beta = (node.attributes.get_float(name, 1.0) for name in ("alpha", "beta"))
    if alpha != 1:
        anchor.steps.append(Step("Mul", (ANCHOR, alpha)))
    addend = input_of(node, 2)
    if addend and beta != 0:
        product, term = anchor.result, input_name(anchor.add_operand(addend))
        anchor.args.append(term)
        if beta != 1:
            anchor.steps.append(Step("Mul", (term, beta)))
            term = anchor.result
        anchor.steps.append(Step("Add", (product, term)))
    elif addend and addend.dtype:
        # C is ignored, but before opset 11 it cannot be omitted.
        anchor.args.append(np.zeros((), addend.dtype.numpy()))
    return anchor
