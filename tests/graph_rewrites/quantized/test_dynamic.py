"""Dynamically quantised layers, in each spelling that ONNX Runtime's tools give them."""

import json

import numpy as np
import onnx
import pytest

import ort_triton
from ort_triton.graph_rewrites import rewrite_model

from support.contrib import contrib_model, reasons, spelled
from support.fused import op_types
from support.graphs import assert_equivalent, random_feed, run_reference
from support.sessions import assert_kernels_agree, custom_nodes, launches_of

QUANTIZE = "q, s, z = DynamicQuantizeLinear(x)"
KINDS = [(np.int8, False), (np.uint8, True), (np.int8, True), (np.uint8, False)]
every_kind = pytest.mark.parametrize(("dtype", "per_channel"), KINDS)


def weights(name, shape, dtype=np.int8, per_channel=False, axis=-1):
    """Of 7 bits, with which the CPU provider's sums cannot saturate. As int8 it is symmetric."""
    rng = np.random.default_rng([*name.encode()])
    channels, low = shape[axis:][:1] * per_channel, -64 * (dtype == np.int8)
    zero = rng.integers(60, 70, channels) * (dtype == np.uint8)
    return {
        name: rng.integers(low, low + 128, shape).astype(dtype),
        f"{name}_scale": np.float32(rng.uniform(0.004, 0.008, channels)),
        f"{name}_zero": np.asarray(zero, dtype),
        f"{name}_bias": np.float32(rng.normal(size=shape[axis])),
    }


def layer(y, w, q="q, s, z", bias=True, op="MatMulInteger"):
    q, s, z = q.split(", ")
    return f"""{y}_i = {op}({q}, {w}, {z}, {w}_zero)  {y}_f = Cast<to=1>({y}_i)
        {y}_s = Mul({s}, {w}_scale)  {y + "_m" * bias} = Mul({y}_f, {y}_s)
        {f"{y} = Add({w}_bias, {y}_m)" * bias} """


def attributes_of(node):
    return json.loads(node.attribute[0].s)["attributes"]


def bytes_in(model):
    tensors = (t for t in model.graph.initializer if len(t.dims) > 1)
    return [t.data_type for t in tensors if t.data_type in (2, 3)]


def feeds_for(model):
    feed = random_feed(model, B=3, S=5)
    return [feed, {name: np.zeros_like(x) for name, x in feed.items()}]


@every_kind
def test_a_product_is_of_int8_and_has_no_zero_point_of_its_rows(dtype, per_channel):
    text = f"(float[B,S,16] x) => (y) {{ {QUANTIZE}  {layer('y', 'w')} }}"
    model = contrib_model(text, **weights("w", (16, 24), dtype, per_channel))
    result = spelled(model, feeds_for(model), kernels=True)
    assert op_types(result) == ["FusedDynamicQuantize", "FusedMatMul"]
    points = attributes_of(result.graph.node[1]).get("zero_points", [None, None])
    assert (points[0], points[1] is None) == (None, dtype == np.int8)
    assert bytes_in(result) == [onnx.TensorProto.INT8]
    assert rewrite_model(result).model == result


@pytest.mark.parametrize(
    "window",
    ["pads=[1,0,1,2]", "strides=[2,1]", 'auto_pad="SAME_UPPER"', "group=4, pads=[1,1,1,1]"],
)
def test_a_convolution_reads_bytes_that_lie_channels_last(window):
    constants = weights("w", (8, 2 if "group" in window else 8, 3, 3), np.uint8, axis=0)
    constants["w_bias"] = constants["w_bias"].reshape(8, 1, 1)
    body = layer("y", "w", op=f"ConvInteger<{window}>")
    model = contrib_model(f"(float[B,8,5,6] x) => (y) {{ {QUANTIZE}  {body} }}", **constants)
    quantizer, conv = spelled(model, feeds_for(model)[:1], kernels=True).graph.node
    assert json.loads(quantizer.attribute[0].s)["output_views"] == {"0": [0, 3, 1, 2]}
    assert (attributes_of(conv)["zero_points"][0] is None) == ("strides" in window)


@pytest.mark.parametrize(
    ("outputs", "reader"),
    [
        ("y, q, s, z", ""),
        ("y, d", "d = DequantizeLinear(q, s, z)"),
        ("y, d", "t = Transpose(q)  d = Cast<to=1>(t)"),
        ("y, d", "d = MatMulInteger(q, w)"),
    ],
)
def test_other_readers_see_unsigned_integers(outputs, reader):
    text = f"(float[B,16] x) => ({outputs}) {{ {QUANTIZE}  {layer('y', 'w')}  {reader} }}"
    spelled(contrib_model(text, **weights("w", (16, 24))), kernels=True)


def test_the_node_that_makes_a_tensor_quantises_it():
    body = f"r = Relu(x)  q, s, z = DynamicQuantizeLinear(r)  {layer('y', 'w')}"
    model = contrib_model(f"(float[B,S,64] x) => (y) {{ {body} }}", **weights("w", (64, 8)))
    feeds = [random_feed(model, B=batch, S=35) for batch in (2, 0, 1)]
    result = spelled(model, feeds[::2])
    assert_kernels_agree(result, model, feeds)
    assert op_types(result) == ["FusedElementwise", "FusedMatMul"]
    assert launches_of(result, feeds[0]) == 3


def test_rows_are_flattened_after_they_are_quantised():
    body = f"""r = Softmax<axis=2>(x)  f = Reshape(r, rows)  q, s, z = DynamicQuantizeLinear(f)
        {layer("y", "w")}"""
    constants = weights("w", (16, 8)) | {"rows": np.array([-1, 16])}
    result = spelled(contrib_model(f"(float[B,S,16] x) => (y, r) {{ {body} }}", **constants))
    assert op_types(result) == ["FusedSoftmax", "FusedMatMul"]


def test_a_product_of_two_activations():
    body = f"""{QUANTIZE}  t = Transpose<perm=[0,2,1]>(k)
        w, w_scale, w_zero = DynamicQuantizeLinear(t)
        {layer("p", "w", bias=False)}  y = Softmax<axis=2>(p)"""
    model = contrib_model(f"(float[B,S,8] x, float[B,T,8] k) => (y) {{ {body} }}")
    result = spelled(model, kernels=True)
    assert op_types(result)[2:] == ["FusedMatMul", "FusedSoftmax"]


def encoder(dtype=np.int8, per_channel=False):
    """Attention whose keys have no bias, and whose queries are scaled."""
    heads = "{0}_r = Reshape({0}, heads)  {0}_h = Transpose<perm={1}>({0}_r)".format
    body = f"""{QUANTIZE}  {layer("a0", "u")}  {layer("b", "v", bias=False)}  {layer("c", "w")}
        a = Mul(a0, quarter)
        {heads("a", [0, 2, 1, 3])}  {heads("b", [0, 2, 3, 1])}  {heads("c", [0, 2, 1, 3])}
        p = MatMul(a_h, b_h)  e = Softmax<axis=3>(p)  o = MatMul(e, c_h)
        t = Transpose<perm=[0,2,1,3]>(o)  h = Reshape(t, whole)
        hq, hs, hz = DynamicQuantizeLinear(h)  {layer("y", "n", "hq, hs, hz")}"""
    constants = {"heads": np.array([0, 0, 2, 8]), "whole": np.array([0, 0, 16]), "quarter": 0.25}
    for name in "uvwn":
        constants |= weights(name, (16, 16), dtype, per_channel)
    return contrib_model(f"(float[B,S,16] x) => (float[B,S,16] y) {{ {body} }}", **constants)


ENCODER = ["FusedDynamicQuantize", "FusedMatMul", "FusedAttention", "FusedMatMul"]


@every_kind
def test_projections_merge_whatever_their_scales(dtype, per_channel):
    result = spelled(encoder(dtype, per_channel), kernels=per_channel)
    assert op_types(result) == ENCODER
    assert len(bytes_in(result)) == 2


def test_static_projections_merge_with_their_quantisers():
    constants, body = {"zero": np.int8(3)}, ""
    for index, name in enumerate("uvw"):
        constants |= weights(name, (16, 8 * index + 8), per_channel=index == 1)
        constants |= {f"{name}_step": 0.37 + index, f"{name}_point": np.int8(7 * index)}
        body += f"""{name}_i = MatMulInteger(x, {name}, zero)  {name}_f = Cast<to=1>({name}_i)
            {name}_m = Mul({name}_f, {name}_scale)
            {name}_q = QuantizeLinear({name}_m, {name}_step{f", {name}_point" * bool(index)})
            {name}_y = DequantizeLinear({name}_q, {name}_step, {name}_point) """
    constants |= {f"{name}_point": constants[f"{name}_point"].view(np.uint8) for name in "uvw"}
    model = contrib_model(f"(int8[B,16] x) => (u_y, v_y, w_y) {{ {body} }}", **constants)
    feed = {"x": np.random.default_rng(0).integers(-64, 64, (5, 16), np.int8)}
    result = spelled(model, [feed], kernels=True)
    assert op_types(result) == ["FusedMatMul", "FusedElementwise"]
    [quantizer] = (s for s in attributes_of(result.graph.node[0])["epilogue"] if s.get("to") == 3)
    assert quantizer["args"][1] == 1, "the kernel divides by a scale for each column"
    [product] = [v for v in result.graph.value_info if v.name in result.graph.node[0].output]
    assert product.type.tensor_type.elem_type == onnx.TensorProto.INT8


def test_floats_between_the_products_become_fp16():
    model = encoder()
    result = rewrite_model(model, precision="fp16").model
    assert op_types(result) == ENCODER
    types = {v.name: v.type.tensor_type.elem_type for v in result.graph.value_info}
    assert {types[node.output[0]] for node in result.graph.node[1:3]} == {onnx.TensorProto.FLOAT16}


@pytest.mark.parametrize("size", [1, 1e6], ids=["fits", "overflows"])
def test_a_session_in_fp16_sees_an_overflow_through_a_quantiser(size):
    body = f"""{QUANTIZE}  {layer("h", "u")}  hq, hs, hz = DynamicQuantizeLinear(h)
        {layer("y", "w", "hq, hs, hz")}"""
    constants = weights("u", (16, 16)) | weights("w", (16, 16))
    model = contrib_model(f"(float[B,16] x) => (y) {{ {body} }}", **constants)
    feed = {"x": random_feed(model)["x"] * np.float32(size)}
    session = ort_triton.InferenceSession(model.SerializeToString(), precision="fp16")
    [actual], [expected] = session.run(None, feed), run_reference(model, feed)
    assert abs(actual - expected).max() < abs(expected).max() / 128


@every_kind
@pytest.mark.parametrize(
    "body",
    [
        "y = ms.DynamicQuantizeMatMul(x, w, w_scale, w_zero, w_bias)",
        "y = ms.DynamicQuantizeMatMul(x, w, w_scale)",
        f"{QUANTIZE}  y = ms.MatMulIntegerToFloat(q, w, s, w_scale, z, w_zero, w_bias)",
        f'{QUANTIZE}  y = ms.MatMulIntegerToFloat(q, w, s, w_scale, "", w_zero)',
    ],
)
def test_contrib_products(body, dtype, per_channel):
    text = f"(float[B,S,16] x) => (float[B,S,24] y) {{ {body} }}"
    result = spelled(contrib_model(text, **weights("w", (16, 24), dtype, per_channel)))
    assert op_types(result) == ["FusedDynamicQuantize", "FusedMatMul"]


def test_a_scale_for_each_row_is_left_alone():
    text = """(uint8[3,16] q, float[3,1] s) => (float[3,8] y) {
        y = ms.MatMulIntegerToFloat(q, w, s, w_scale) }"""
    why = reasons(contrib_model(text, **weights("w", (16, 8))))
    assert why == {"MatMulIntegerToFloat": "its first factor is not quantised as a whole"}


@pytest.mark.parametrize("options", ["", ", unidirectional=1"])
@every_kind
def test_quantised_embeddings_and_attention(dtype, per_channel, options):
    tables = {"words": (9, 16), "places": (12, 16), "kinds": (2, 16), "gamma": (16,), "beta": (16,)}
    constants = weights("w", (16, 48), dtype, per_channel)
    for name, shape in tables.items():
        constants |= weights(name, shape, np.uint8)
    parameters = ", ".join(f"{name}_{kind}" for kind in ("scale", "zero") for name in tables)
    text = f"""(int32[B,S] ids, int32[B,S] segments, int32[B,S] mask) => (float[B,S,16] y) {{
        x, lengths = ms.QEmbedLayerNormalization(
            ids, segments, {", ".join(tables)}, mask, {parameters})
        {QUANTIZE}
        y = ms.QAttention<num_heads=2{options}>(q, w, w_bias, s, w_scale, lengths, z, w_zero) }}"""
    model = contrib_model(text, **constants)
    feed = random_feed(model, B=2, S=5) | {"mask": np.int32(np.arange(5) < [[5], [3]])}
    result = spelled(model, [feed], kernels=per_channel and not options and dtype == np.int8)
    assert len(custom_nodes(result)) == len(result.graph.node)
    assert {"FusedLayerNorm", "FusedMatMul", "FusedAttention"} <= set(op_types(result))
    assert_equivalent(result, model, [feed])
