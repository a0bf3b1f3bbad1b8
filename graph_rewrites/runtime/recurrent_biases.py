"""Make ONNX Runtime's CUDA kernels of RNN, GRU and LSTM read a bias that a run can change.

If W and R are constants they pack the weights once, with no bias unless that is a constant too.
So R is made to depend on the bias, and is then packed with it in every run.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from ..graph.builder import Builder, Inserter
from ..graph.scopes import whole_model
from ..graph.values import constant_of, input_of, is_op
from ..report import Report


@whole_model
def expose_computed_biases(model: ir.Model, report: Report) -> None:
    for node in [each for each in model.graph.all_nodes() if is_op(each, "GRU", "LSTM", "RNN")]:
        w, r, b = (input_of(node, index) for index in (1, 2, 3))
        weights = constant_of(r) if constant_of(w) is not None else None
        if r and b and weights is not None and constant_of(b) is None:
            node.replace_input_with(2, depending_on(Inserter(node, r), r, weights.shape, b))


def depending_on(op: Builder, value: ir.Value, shape: Sequence[int], other: ir.Value) -> ir.Value:
    """A copy of the value that is a constant only if the other is one."""
    both = op.Concat(op.Reshape(value, [-1]), op.Reshape(other, [-1]), axis=0)
    return op.Reshape(op.Slice(both, starts=[0], ends=[math.prod(shape)], axes=[0]), shape)
