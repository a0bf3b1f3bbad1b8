"""Replace ONNX Runtime's contrib ops by the standard nodes that they stand for.

A spelling is a function that takes its op's inputs in order and its attributes by name. It gives
what the CPU kernel gives, in the model's own opset. Left alone: a node with an input, an attribute
or a used output that its spelling lacks, and one whose parts would not be fused.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping

import onnx_ir as ir

from ..graph.dims import Dim, dims_of
from ..graph.values import FLOATS, given_inputs, is_read, remove_node
from ..nodes.reserved import reserved_nodes
from ..report import Refusal, Report, require
from ..shapes.declared_shapes import declared_names
from ..shapes.foreign_ops import CONTRIB, is_contrib
from ..shapes.inference import infer_node, onnx_accepts
from ..standard.canonical_form import remove_dead_code
from ..standard.simplify import simplify
from . import activations, attention, norms, products, quantized
from .speller import Results, Speller

SPELLINGS: dict[tuple[str, str], Callable[..., Results]] = {
    ("", "LayerNormalization"): norms.layer_norm,
    ("", "SimplifiedLayerNormalization"): norms.rms_norm,
    (CONTRIB, "Attention"): attention.attention,
    (CONTRIB, "BiasAdd"): activations.bias_add,
    (CONTRIB, "BiasGelu"): activations.gelu,
    (CONTRIB, "BiasSplitGelu"): activations.bias_split_gelu,
    (CONTRIB, "EmbedLayerNormalization"): norms.embed_layer_norm,
    (CONTRIB, "FastGelu"): activations.fast_gelu,
    (CONTRIB, "FusedConv"): products.fused_conv,
    (CONTRIB, "FusedGemm"): products.fused_gemm,
    (CONTRIB, "FusedMatMul"): products.fused_matmul,
    (CONTRIB, "GatherBlockQuantized"): quantized.gather_block_quantized,
    (CONTRIB, "Gelu"): activations.gelu,
    (CONTRIB, "GemmFastGelu"): products.gemm_fast_gelu,
    (CONTRIB, "GroupNorm"): norms.group_norm,
    (CONTRIB, "MatMulNBits"): quantized.matmul_n_bits,
    (CONTRIB, "MultiHeadAttention"): attention.multi_head_attention,
    (CONTRIB, "NhwcConv"): products.nhwc_conv,
    (CONTRIB, "QuickGelu"): activations.quick_gelu,
    (CONTRIB, "RotaryEmbedding"): attention.rotary_embedding,
    (CONTRIB, "SkipGroupNorm"): norms.group_norm,
    (CONTRIB, "SkipLayerNormalization"): norms.skip_layer_norm,
    (CONTRIB, "SkipSimplifiedLayerNormalization"): norms.skip_rms_norm,
    (CONTRIB, "TransposeMatMul"): products.fused_matmul,
}


def spell_contrib_ops(model: ir.Model, report: Report) -> None:
    graph = model.graph
    found = {n for n in graph if (n.domain, n.op_type) in SPELLINGS and is_contrib(n)}
    if not found:
        return
    reserved, names = reserved_nodes(graph), declared_names(model)
    sizes: dict[Dim, ir.Value] = {}
    for node in list(graph):
        if any(output.name and output.shape is None for output in node.outputs):
            infer_node(node)  # A spelling may have revealed the ranks of its inputs.
        if node in found:
            try:
                require(node not in reserved, reserved.get(node, ""))
                _replace(node, _spelled(node, Speller(node, names, sizes)))
                report.simplified[f"{node.op_type} spelled with standard ops"] += 1
            except Refusal as refusal:
                report.leave_alone(node, refusal)
    remove_dead_code(model, report)
    simplify(model, report)


def _spelled(node: ir.Node, op: Speller) -> Mapping[int, ir.Value]:
    is_known = all(dims_of(value) is not None for value in given_inputs(node))
    require(is_known, "the type or the rank of an input is unknown")
    require(onnx_accepts(node), "ONNX Runtime does not accept it")
    require(node.outputs[0].dtype in FLOATS, "it is not in float32, float16 or bfloat16")
    spelling = SPELLINGS[node.domain, node.op_type]
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    try:
        inspect.signature(spelling).bind(op, *node.inputs, **attributes)
    except TypeError:
        raise Refusal("it has an input or an attribute that is unknown") from None
    spelled = spelling(op, *node.inputs, **attributes)
    results = {0: spelled} if isinstance(spelled, ir.Value) else spelled
    for index, output in enumerate(node.outputs):
        require(index in results or not is_read(output), f"its output {index} is used")
    is_valid = all(dims_of(result) is not None for result in results.values())
    require(is_valid, "the standard ops do not take its inputs")
    return results


def _replace(node: ir.Node, results: Mapping[int, ir.Value]) -> None:
    for index, output in enumerate(node.outputs):
        if is_read(output):
            result = results[index]
            result.name, result.shape = output.name, output.shape or result.shape
            output.replace_all_uses_with(result, replace_graph_outputs=True)
    remove_node(node)
