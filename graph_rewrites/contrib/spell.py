"""Replace ONNX Runtime's contrib ops by the standard nodes that they stand for.

A spelling is a function that takes its op's inputs in order and its attributes by name. It gives
what the CPU kernel gives, in the model's own opset. Left alone: a node with an input, an attribute
or a used output that its spelling lacks, and one whose parts would not be fused.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping

import onnx_ir as ir

from ..graph.builder import Shared
from ..graph.dims import dims_of
from ..graph.values import FLOATS, given_inputs, is_read, remove_node
from ..nodes.reserved import reserved_nodes
from ..precision.op_kinds import is_grouped_attention
from ..report import Refusal, Report, require
from ..shapes.declared_shapes import declared_names
from ..shapes.foreign_ops import CONTRIB, is_contrib
from ..shapes.inference import infer_node, onnx_accepts
from ..standard.canonical_form import remove_dead_code
from ..standard.shape_readers import move_shape_readers
from ..standard.simplify import simplify
from . import activations, attention, dynamic_quantized, norms, products, qlinear, quantized
from .grouped_queries import group_query_attention
from .speller import Results, Speller

_Spelling = Callable[..., Results]

SPELLINGS: dict[tuple[str, str], _Spelling] = {
    ("", "LayerNormalization"): norms.layer_norm,
    ("", "SimplifiedLayerNormalization"): norms.rms_norm,
    (CONTRIB, "Attention"): attention.attention,
    (CONTRIB, "BiasAdd"): activations.bias_add,
    (CONTRIB, "BiasGelu"): activations.gelu,
    (CONTRIB, "BiasSplitGelu"): activations.bias_split_gelu,
    (CONTRIB, "DynamicQuantizeMatMul"): dynamic_quantized.dynamic_quantize_matmul,
    (CONTRIB, "EmbedLayerNormalization"): norms.embed_layer_norm,
    (CONTRIB, "FastGelu"): activations.fast_gelu,
    (CONTRIB, "FusedConv"): products.fused_conv,
    (CONTRIB, "FusedGemm"): products.fused_gemm,
    (CONTRIB, "FusedMatMul"): products.fused_matmul,
    (CONTRIB, "GatherBlockQuantized"): quantized.gather_block_quantized,
    (CONTRIB, "Gelu"): activations.gelu,
    (CONTRIB, "GemmFastGelu"): products.gemm_fast_gelu,
    (CONTRIB, "GroupNorm"): norms.group_norm,
    (CONTRIB, "MatMulIntegerToFloat"): dynamic_quantized.matmul_integer_to_float,
    (CONTRIB, "MatMulNBits"): quantized.matmul_n_bits,
    (CONTRIB, "MultiHeadAttention"): attention.multi_head_attention,
    (CONTRIB, "NhwcConv"): products.nhwc_conv,
    (CONTRIB, "QAttention"): dynamic_quantized.quantized_attention,
    (CONTRIB, "QEmbedLayerNormalization"): dynamic_quantized.quantized_embed_layer_norm,
    (CONTRIB, "QuickGelu"): activations.quick_gelu,
    (CONTRIB, "RotaryEmbedding"): attention.rotary_embedding,
    (CONTRIB, "SkipGroupNorm"): norms.group_norm,
    (CONTRIB, "SkipLayerNormalization"): norms.skip_layer_norm,
    (CONTRIB, "SkipSimplifiedLayerNormalization"): norms.skip_rms_norm,
    (CONTRIB, "TransposeMatMul"): products.fused_matmul,
    **qlinear.SPELLINGS,
}


def spell_contrib_ops(model: ir.Model, report: Report) -> None:
    graph = model.graph
    found = {n for n in graph if (n.domain, n.op_type) in SPELLINGS}
    found = {n for n in found if is_contrib(n) or _is_qlinear(n)}
    if not found:
        return
    spell = _speller_of(model, report, reserved_nodes(graph))
    for node in list(graph):
        if any(output.name and output.shape is None for output in node.outputs):
            infer_node(node)  # A spelling may have revealed the ranks of its inputs.
        if node in found:
            spell(node, SPELLINGS[node.domain, node.op_type])
    remove_dead_code(model, report)
    simplify(model, report)


def spell_grouped_queries(model: ir.Model, report: Report) -> None:
    """Shortly before fusion, since it leaves stand-ins."""
    found = list(filter(is_grouped_attention, model.graph))
    if not found:
        return
    spell = _speller_of(model, report, {})  # Its total is a size, and stays one.
    for node in found:
        spell(node, group_query_attention)
    move_shape_readers(model, report)
    remove_dead_code(model, report)


def _is_qlinear(node: ir.Node) -> bool:
    return (node.domain, node.op_type) in qlinear.SPELLINGS


def _speller_of(
    model: ir.Model, report: Report, reserved: Mapping[ir.Node, str]
) -> Callable[[ir.Node, _Spelling], None]:
    names, shared = declared_names(model), Shared()

    def spell(node: ir.Node, spelling: _Spelling) -> None:
        try:
            require(node not in reserved, reserved.get(node, ""))
            _replace(node, _spelled(node, spelling, Speller(node, names, shared)))
            report.simplified[f"{node.op_type} spelled with standard ops"] += 1
        except Refusal as refusal:
            report.leave_alone(node, refusal)

    return spell


def _spelled(node: ir.Node, spelling: _Spelling, op: Speller) -> Mapping[int, ir.Value]:
    is_known = all(dims_of(value) is not None for value in given_inputs(node))
    require(is_known, "the type or the rank of an input is unknown")
    require(onnx_accepts(node), "ONNX Runtime does not accept it")
    fits = node.outputs[0].dtype in FLOATS or _is_qlinear(node)
    require(fits, "it is not in float32, float16 or bfloat16")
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
