"""A contrib op or an unknown one that stays costs only itself."""

import numpy as np
import onnx
import pytest

from ort_triton.graph_rewrites import load_model, rewrite_model
from ort_triton.graph_rewrites.graph.dims import dims_of
from ort_triton.graph_rewrites.shapes.inference import infer_node

from support.contrib import contrib_model, reasons
from support.fused import op_types
from support.graphs import parse_model, random_feed, reference_session

SIZES = {"B": 3, "S": 5, "T": 7}
BYTES = np.random.default_rng(0).integers(0, 255, (8, 1, 8), np.uint8)
CONSTANTS = {
    **{"w": (16, 48), "b": (48,), "g": (16,), "step": 0.1, "zero": np.uint8(9)},
    **{"nibbles": BYTES, "scales": (8,), "bytes": BYTES.reshape(16, 4)},
    **{"seen": np.int32([4] * 3), "total": np.int32(5), "taps": (2, 5, 3)},
}
HEADS = "num_heads=2, kv_num_heads=2"
QUANTIZED = "q = ms.QuantizeLinear(x, step, zero)"


@pytest.mark.parametrize(
    "nodes, expected",
    [
        ('y, p = ms.Attention<num_heads=2>(x, w, b, "", both)', "B,S,16 *"),
        (
            'y, k, v = ms.MultiHeadAttention<num_heads=2>(x, x, x, "", "", "", past, past)',
            "B,S,16 * *",
        ),
        (
            f"y, k, v = ms.GroupQueryAttention<{HEADS}>(x, x, x, past, past, seen, total)",
            "B,S,16 * *",
        ),
        (
            f'p = MatMul(x, w)  y, k, v = ms.GroupQueryAttention<{HEADS}>(p, "", "", past, past,'
            " seen, total)",
            "B,S,48 B,S,16 * *",
        ),
        ("y = ms.MatMulNBits<K=16, N=8, bits=4, block_size=16>(x, nibbles, scales)", "B,S,8"),
        ("y = ms.DynamicQuantizeMatMul(x, bytes, step)", "B,S,4"),
        (f"{QUANTIZED}  y = ms.MatMulIntegerToFloat(q, bytes, step, step)", "B,S,16  B,S,4"),
        (f"{QUANTIZED}  y = ms.DequantizeLinear(q, step, zero)", "B,S,16  B,S,16"),
        (
            f"{QUANTIZED}  y = ms.QLinearAdd(q, step, zero, q, step, zero, step, zero)",
            "B,S,16 " * 2,
        ),
        ("y, mean, inverse = LayerNormalization(x, g)", "B,S,16  ?,?,?  ?,?,?"),
        ('y, "", "", sum = ms.SkipLayerNormalization(x, x, g)', "B,S,16  B,S,16"),
        ('y = ms.FusedConv<auto_pad="SAME_UPPER", strides=[4]>(x, taps)', "?,?,?"),
    ],
)
def test_contrib_ops_have_the_types_and_sizes_of_a_run(nodes, expected):
    inputs = "float[B,S,16] x, float[B,2,T,8] past, float[2,B,2,T,8] both"
    proto = contrib_model(f"({inputs}) => (float[] unused) {{ {nodes} }}", **CONSTANTS)
    names = [name for node in proto.graph.node for name in node.output if name]
    proto.graph.ClearField("output")
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    arrays = reference_session(proto).run(None, random_feed(proto, **SIZES))

    graph = load_model(proto).graph
    for node in graph:
        infer_node(node)
    for value, array, shape in zip(graph.outputs, arrays, expected.split(), strict=True):
        assert value.dtype.numpy() == array.dtype
        if shape == "*":  # A cache, of which at most the rank is known.
            assert all(str(dim)[0] == "?" for dim in dims_of(value) or ())
            continue
        dims = [str(dim)[0] if str(dim)[0] == "?" else str(dim) for dim in dims_of(value)]
        assert ",".join(dims) == shape
        for dim, size in zip(dims, array.shape, strict=True):
            assert dim in ("?", str(size)) or SIZES[dim] == size


def test_fusion_goes_on_after_attention_with_a_cache():
    text = """(float[B,S,16] x, float[2,B,2,T,8] past) => (float[B,S,48] y, float[] present) {
        a, present = ms.Attention<num_heads=2, unidirectional=1, do_rotary=1>(x, w, b, "", past)
        n = ms.SkipLayerNormalization(a, x, g)  p = MatMul(n, w)  y = ms.FastGelu(p, b)
    }"""
    model = contrib_model(text, **CONSTANTS)
    assert reasons(model) == {"Attention": "it rotates its own queries and keys"}
    assert op_types(rewrite_model(model).model) == ["Attention", "FusedMatMul"]


def after_unknown_op(declared, nodes):
    text = f"(float[B,S,8] x) => (float[B,S,8] y) <{declared}> {{ u = other.Op(x)  {nodes} }}"
    return rewrite_model(parse_model(text, domains=["other"], w=(8, 8), g=(8,))).model


def test_an_unknown_op_has_its_declared_rank_but_not_its_sizes():
    nodes = "n = LayerNormalization(u, g)  s = Shape(u)  y = Reshape(n, s)"
    model = after_unknown_op("float[1,1,8] u", nodes)
    assert op_types(model) == ["Op", "FusedLayerNorm"]
    (norm,) = (info for info in model.graph.value_info if info.name == "u")
    assert len(norm.type.tensor_type.shape.dim) == 3
    model = after_unknown_op("float[1,1,8] u", "s = Shape(u)  y = Expand(g, s)")
    assert "u" in model.graph.node[1].input


def test_a_declared_rank_of_0_may_stand_for_any():
    model = after_unknown_op("float u", "y = LayerNormalization(u, g)")
    assert op_types(model) == ["Op", "LayerNormalization"]


def test_the_type_of_an_undeclared_result_follows_from_its_readers():
    model = after_unknown_op("float[8] g", "r = Relu(u)  p = MatMul(r, w)  y = Tanh(p)")
    assert op_types(model) == ["Op", "FusedElementwise", "FusedMatMul"]
    model = after_unknown_op("float[8] g", "y = Cast<to=1>(u)")
    assert op_types(model) == ["Op", "Cast"]


def test_a_spelled_result_does_not_get_its_declared_layout_back():
    text = """(float[B,4,S,T] x) => (float[B,4,S,T] y) <float[B,C,S,T] c> {
        c = ms.FusedConv<activation="Relu", pads=[1,1,1,1]>(x, w)  y = Conv<pads=[1,1,1,1]>(c, w)
    }"""
    model = rewrite_model(contrib_model(text, w=(4, 4, 3, 3))).model
    (between,) = (
        info for info in model.graph.value_info if info.name in model.graph.node[0].output
    )
    assert between.type.tensor_type.shape.dim[3].dim_value == 4
