"""Layers of dequantised tensors, in integers or 8-bit floats where that is exact."""

import ml_dtypes
import numpy as np
import pytest

from ort_triton.graph_rewrites import rewrite_model

from support.flips import assert_same_but_for_flips
from support.fused import configs, op_types
from support.graphs import assert_equivalent, random_feed, run_reference
from support.pairs import Grid, fused, integers, labels_of, paired, steps_of, stored_types

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
CHANNELS = [-9, -8, -10, -9, -8, -9]


def layer(call, weight, x="B,6,5,5", before="", axis=0, **constants):
    text = f"""(REAL[{x}] x) => (y) {{
        a = Pair(x, g)  w = DequantizeLinear<axis={axis}>(wq, k_s, k_z)  {before}
        c = {call}  y = Pair(c, h)
    }}"""
    grids = {"g": Grid(-5, 110, np.uint8), "k": Grid(CHANNELS), "h": Grid(-4, 9)}
    return paired(text, wq=weight, **grids | constants)


def attributes_of(model):
    return configs(model)[-1].attributes


def test_a_residual_network_keeps_bytes_channels_last():
    text = """(float[B,3,6,6] x) => (y) {
        a = Pair(x, g)  u = DequantizeLinear<axis=0>(uq, k_s)  b = DequantizeLinear(bq, g_s)
        c = Conv<pads=[1,1,1,1]>(a, u, b)  r = Relu(c)  d = Pair(r, low)
        m = MaxPool<kernel_shape=[2,2], strides=[2,2]>(d)  p = Pair(m, low)
        v = DequantizeLinear<axis=0>(vq, k_s)  e = Conv(p, v, b)  f = Pair(e, g)
        s = Add(f, p)  t = Pair(s, low)
        w = DequantizeLinear<axis=0>(wq, k_s)  y = Conv<pads=[1,1,1,1], group=6>(t, w)
    }"""
    weights = {"uq": integers(6, 3, 3, 3), "vq": integers(6, 6, 1, 1), "wq": integers(6, 1, 3, 3)}
    grids = {"g": Grid(-5, 110, np.uint8), "low": Grid(-6, 0, np.uint8), "k": Grid(CHANNELS)}
    result = fused(paired(text, bq=integers(6, dtype=np.int32, high=9), **weights, **grids), True)
    assert stored_types(result) == ["int8", "int8", "int8", "float32"]
    assert all(each.output_views[0] == (0, 3, 1, 2) for each in configs(result)[:3])
    assert steps_of(result) == [
        "Cast Mul Add Quantize",
        "",
        "Cast Mul Add Quantize Dequantize Dequantize Add Quantize",
        "Cast Mul",
    ]
    stem, _, pointwise, depthwise = (config.attributes for config in configs(result))
    assert [step["op"] for step in stem["prologues"][0]] == ["QuantizeLinear"]
    assert stem["zero_points"] == [2, None] and "weight_sums" in stem
    assert "zero_points" not in pointwise and pointwise["epilogue"][-1]["args"][1] == 1
    assert "zero_points" in depthwise and "weight_sums" not in depthwise


@pytest.mark.parametrize(
    "weight, grid, has_zero",
    [
        (integers(6, 6, 3, 3, dtype=np.uint8), Grid(CHANNELS, 128, np.uint8), False),
        (integers(6, 6, 3, 3, dtype=np.uint8, high=99), Grid(-8, 40, np.uint8), False),
        (integers(6, 6, 3, 3, dtype=ml_dtypes.int4), Grid([-6] * 6, 1, ml_dtypes.int4), False),
        (integers(6, 6, 3, 3), Grid(-9, 5), True),
        (integers(6, 6, 3, 3, dtype=np.uint8), Grid(CHANNELS, range(120, 126), np.uint8), True),
    ],
)
def test_a_weight_has_a_zero_point_only_if_it_needs_one(weight, grid, has_zero):
    model = layer("Conv<pads=[1,0,1,1]>(a, w)", weight, k=grid, opset=21, ir_version=10)
    assert (attributes_of(fused(model, has_zero))["zero_points"][1] is not None) == has_zero


def test_a_pad_joins_the_convolution():
    pads = np.int64([0, 0, 0, 1, 0, 0, 1, 2])
    before = "p = Pad(a, pads)  e = Pair(p, g)"
    result = fused(layer("Conv(e, w)", integers(6, 6, 3, 3), before=before, pads=pads))
    assert attributes_of(result)["pads"] == [0, 1, 1, 2]


@pytest.mark.parametrize(
    "before, call, axis",
    [
        ("", "MatMul(a, w)", 1),
        ("t = Transpose(w)  p = MatMul(a, t)", "Add(b, p)", 0),
        ("", "Gemm<transB=1, alpha=0.5, beta=2.0>(a, w, b)", 0),
    ],
)
def test_a_product_takes_its_zero_point_into_its_bias(before, call, axis):
    b = np.float32(range(6)) / 8
    result = fused(layer(call, integers(6, 6), "B,6", before, axis, b=b), kernels=axis == 1)
    assert steps_of(result)[-1] == "Cast Mul Add Quantize Dequantize"
    assert "zero_points" not in attributes_of(result)


def test_a_product_of_two_activations():
    before = "t = Transpose<perm=[0,2,1]>(x)  e = Pair(t, h)"
    result = fused(layer("MatMul(a, e)", integers(6, 6), "B,4,6", before), kernels=True)
    assert None not in attributes_of(result)["zero_points"]


def test_what_training_leaves_with_any_scales():
    text = """(float[B,6,9,9] x) => (y) {
        a = Pair(x, g)  w = Pair<axis=0>(weight, k)  c = Conv(a, w)
        n = BatchNormalization(c, gamma, beta, beta, variance)  r = Relu(n)  y = Pair(r, g)
    }"""
    grids = {"g": Grid(-5.3), "k": Grid(np.add(CHANNELS, 0.4))}
    norm = {"gamma": (6,), "beta": (6,), "variance": [1, 2, 3, 4, 5, 6]}
    model = paired(text, weight=(6, 6, 3, 3), **grids, **norm)
    result, feed = rewrite_model(model).model, random_feed(model)
    assert steps_of(result) == ["Quantize", "Cast Mul Add Relu Quantize Dequantize"]
    assert_same_but_for_flips(*(run_reference(m, feed)[0] for m in (result, model)), step=2**-5.3)


def test_a_model_in_fp16_scales_its_sums_in_fp32():
    weight = integers(6, 6, low=-3, high=4)
    model = layer("MatMul(a, w)", weight, "B,6", axis=1, k=Grid(-1), element="float16")
    assert steps_of(fused(model))[-1] == "Cast Mul Add Quantize Dequantize"


@pytest.mark.parametrize(
    "call, options",
    [
        ("Conv(a, w)", {"axis": 1}),
        ("Conv(a, w)", {"g": Grid(-8, 0, np.int16), "opset": 21}),
        ("ConvTranspose(a, w)", {}),
    ],
)
def test_a_layer_that_stays_in_floats_has_its_weight_in_floats(call, options):
    model = layer(call, integers(6, 6, 2, 2), **options)
    assert "Integer" not in labels_of(model)
    assert "prologues" not in attributes_of(fused(model))


@pytest.mark.parametrize("depth, is_integer", [(65_000, True), (66_000, False)])
def test_sums_that_might_overflow_stay_in_floats(depth, is_integer):
    weight = np.full((depth, 1), -128, np.int8)
    model = layer("MatMul(a, w)", weight, f"1,{depth}", k=Grid(-20), g=Grid(-5, -128))
    assert ("Integer" in labels_of(model)) == is_integer
    assert_equivalent(rewrite_model(model).model, model, [{"x": np.full((1, depth), 9, "f4")}])


@pytest.mark.parametrize(
    "first, depth, is_integer",
    [
        ("Abs", 33_000, True),
        ("Abs", 34_000, False),
        ("Abs", "K", False),
        ("Softmax", "K", True),
        ("Softmax<axis=0>", "K", False),
    ],
)
def test_so_do_those_of_two_activations(first, depth, is_integer):
    text = f"""(float[1,{depth}] x, float[{depth},2] z) => (y) {{
        p = {first}(x)  a = Pair(p, g)  b = Pair(z, g)  y = MatMul(a, b)
    }}"""
    model, count = paired(text, g=Grid(-15, -128)), 70_000 if depth == "K" else depth
    assert ("Integer" in labels_of(model)) == is_integer
    feed = {"x": np.ones((1, count), "f4"), "z": np.ones((count, 2), "f4")}
    assert_equivalent(rewrite_model(model).model, model, [feed], computed_in=np.float16)


@pytest.mark.parametrize("zero", [0, 128])
@pytest.mark.parametrize(
    "call, x, w", [("MatMul", (2, 32), (32, 3)), ("Conv", (1, 32, 2, 2), (3, 32, 1, 1))]
)
def test_no_body_multiplies_uint8_by_int8(call, x, w, zero):
    """Without VNNI, ONNX Runtime would add pairs of those products in 16 bits."""
    text = f"""(uint8{[*x]} x) => (y) {{
        a = DequantizeLinear(x, g_s, g_z)  w = DequantizeLinear(wq, k_s, k_z)  y = {call}(a, w)
    }}"""
    grids = {"g": Grid(-5, zero, np.uint8), "k": Grid(-8, 128, np.uint8)}
    model = paired(text, wq=np.full(w, 255, np.uint8), **grids)
    assert "Integer" in labels_of(model)
    assert_equivalent(rewrite_model(model).model, model, [{"x": np.full(x, 255, np.uint8)}])


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_layers_of_8_bit_floats(dtype):
    text = """(float[B,6,4,4] x) => (y) {
        a = Pair(x, g)  u = Pair<axis=0>(first, k)  c = Conv<pads=[1,1,1,1]>(a, u, b)  r = Relu(c)
        d = Pair(r, g)  v = DequantizeLinear(second, g_s)  e = Conv(d, v)  f = Flatten(e)
        p = Pair(f, g)  w = DequantizeLinear(third, g_s)  y = Gemm<transB=1>(p, w, b)
    }"""
    shapes = {"second": (2, 6, 1, 1), "third": (6, 32)}
    weights = {
        name: integers(*shape, low=-4, high=5).astype(dtype) for name, shape in shapes.items()
    }
    first, b = integers(6, 6, 3, 3, low=-4, high=5, dtype="f4") / 16, np.float32(range(6)) / 4
    grids = {"g": Grid(-2, 0, dtype), "k": Grid([-4] * 3 + [-5] * 3, 0, dtype)}
    result = fused(paired(text, first=first, b=b, **weights, **grids), kernels=dtype == E4M3)
    assert stored_types(result) == [np.dtype(dtype).name] * 3 + ["float32"]
    assert op_types(result)[1:] == ["FusedConv", "FusedConv", "FusedMatMul"]
    assert not any("prologues" in config.attributes for config in configs(result))


def test_8_bit_floats_of_two_types_are_widened():
    weight = integers(6, 6, low=-4, high=5).astype(E5M2)
    grids = {"g": Grid(-2, 0, E4M3), "k": Grid(-2, 0, E5M2)}
    assert stored_types(fused(layer("MatMul(a, w)", weight, "B,6", **grids))) == ["float32"] * 2
