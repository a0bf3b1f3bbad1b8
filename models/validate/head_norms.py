"""The norms of GroupQueryAttention's queries and keys, which the CPU provider does not compute."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

from ...graph_rewrites import load_model
from ...graph_rewrites.graph.builder import Inserter
from ...graph_rewrites.graph.values import attribute_of, constant_of, input_of
from .precisions import save_beside_weights

_FIRST_GAIN = 14


def for_the_cpu(path: Path, copy: Path) -> Path:
    """The same model, or else a copy in which those norms are nodes of their own."""
    model = load_model(path)
    attentions = (n for n in model.graph.all_nodes() if n.op_type == "GroupQueryAttention")
    norms = [(node, index) for node in attentions for index in _normalised_inputs(node)]
    for node, index in norms:
        _take_out_norm(node, index)
    return save_beside_weights(model, copy) if norms else path


def _normalised_inputs(node: ir.Node) -> Iterator[int]:
    """Packed queries and keys are left for ONNX Runtime to refuse."""
    for index in (0, 1) if input_of(node, 1) else ():
        if constant_of(input_of(node, _FIRST_GAIN + index)) is not None:
            yield index


def _take_out_norm(node: ir.Node, index: int) -> None:
    op, gain = Inserter(node), node.inputs[_FIRST_GAIN + index]
    heads = attribute_of(node, ("num_heads", "kv_num_heads")[index])
    epsilon = attribute_of(node, "qk_norm_epsilon", 1e-6)
    epsilon = attribute_of(node, f"{'qk'[index]}_norm_epsilon", epsilon)
    split = op.Reshape(node.inputs[index], [0, 0, heads, -1])
    normalised = op.SimplifiedLayerNormalization(split, gain, epsilon=epsilon)
    node.replace_input_with(index, op.Reshape(normalised, [0, 0, -1]))
    node.replace_input_with(_FIRST_GAIN + index, None)
