"""QuantizeLinear and DequantizeLinear as steps, and what is stored between them."""

import ml_dtypes
import numpy as np
import onnxruntime as ort
import pytest

from support.contrib import reasons, spelled
from support.fused import configs, op_types
from support.graphs import random_feed, run_reference
from support.pairs import Grid, fused, integers, paired, steps_of, stored_types

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


@pytest.mark.parametrize(
    "dtype, zero, domain, opset, element",
    [
        (np.int8, -3, "", 10, "float"),
        (np.uint8, 100, "", 19, "float16"),
        (np.int16, 700, "", 21, "float"),
        (np.uint16, 9, "ms.", 12, "float"),
        (E4M3, 0, "", 19, "float"),
        (E5M2, 0, "", 21, "float"),
    ],
)
def test_rounding_and_saturation_also_when_the_runtime_optimises(
    dtype, zero, domain, opset, element
):
    text = "(REAL[B] x) => (REAL[B] y) { y = Pair(x, g) }"
    model = paired(text, domain=domain, opset=opset, element=element, g=Grid(-1, zero, dtype))
    extremes = [6e4, -6e4, -np.inf] + [np.nan] * (np.dtype(dtype).kind in "iu")
    extremes += [np.inf] * (element == "float")  # In fp16, ONNX Runtime 1.30 makes it the lowest.
    x = np.array([*np.arange(-9, 9) / 4, *extremes], "f2" if element == "float16" else "f4")
    result = spelled(model, [{"x": x}], kernels=True)
    session = ort.InferenceSession(result.SerializeToString(), providers=["CPUExecutionProvider"])
    np.testing.assert_array_equal(session.run(None, {"x": x}), run_reference(model, {"x": x}))


@pytest.mark.parametrize("axis", [1, -1])
def test_scales_along_an_axis_between_two_layers(axis):
    text = f"""(float[B,3,3,3] x) => (y) {{
        a = Conv(x, w)  b = Pair<axis={axis}>(a, g)  y = ReduceMax(b)
    }}"""
    grid = Grid([-5, -3, -4], [120, 128, 7], np.uint8)
    w = np.eye(3, dtype="f4").reshape(3, 3, 1, 1)
    result = fused(paired(text, g=grid, w=w), kernels=True)
    assert stored_types(result) == ["int8", "float32"]


def test_each_reader_dequantises_for_itself():
    text = """(float[B,2,4,4] x) => (p, m, s) {
        a = MaxPool<kernel_shape=[1,1], strides=[1,2]>(x)  n = Neg(a)  d = Pair(n, g)
        p = AveragePool<kernel_shape=[2,2]>(d)  m = GlobalAveragePool(d)  s = Softmax(d)
    }"""
    result = fused(paired(text, g=Grid(-5, 3)), kernels=True)
    assert stored_types(result) == ["int8", "float32", "float32", "float32"]


@pytest.mark.parametrize(
    "move",
    [
        "MaxPool<kernel_shape=[2,2], pads=[1,0,0,1]>(a)",
        "Concat<axis=1>(a, a)",
        "Pad(a, pads)",
        'Pad<mode="edge">(a, pads, half)',
        "Resize(a, , twice)",
        "Gather<axis=1>(a, picks)",
        "Transpose<perm=[0,2,3,1]>(a)",
    ],
)
def test_a_move_between_equal_pairs_works_on_signed_integers(move):
    text = f"(float[B,2,4,4] x) => (y) {{ a = Pair(x, g)  m = {move}  y = Pair(m, g) }}"
    sizes = {"pads": np.int64([0, 0, 1, 0, 0, 0, 2, 1]), "picks": np.int64([1, 1, 0])}
    model = paired(text, g=Grid(-5, 100, np.uint8), twice=[1, 1, 2, 2], half=0.5, **sizes)
    steps = [step for config in configs(fused(model)) for step in config.attributes["epilogue"]]
    assert [(s["args"][2], s["to"]) for s in steps if s["op"] == "QuantizeLinear"] == [(-28, 3)]


@pytest.mark.parametrize("move", ['Resize<mode="linear">(a, , twice)', "Pad(a, pads, third)"])
def test_a_move_that_makes_new_values_stays_in_floats(move):
    text = f"(float[B,2,4,4] x) => (y) {{ a = Pair(x, g)  y = {move} }}"
    pads = np.int64([0, 0, 1, 0, 0, 0, 2, 1])
    fused(paired(text, g=Grid(-3), twice=[1, 1, 2, 2], third=1 / 3, pads=pads))


def test_each_part_of_a_concat_is_quantised_where_it_is_made():
    text = """(int8[B,4] q) => (y) {
        x = DequantizeLinear(q, g_s)  w = DequantizeLinear(wq, g_s)  u = DequantizeLinear(uq, g_s)
        a = MatMul(x, w)  b = MatMul(x, u)  r = Relu(b)  c = Concat<axis=1>(a, r)  y = Pair(c, g)
    }"""
    result = fused(paired(text, g=Grid(-5), wq=integers(4, 3), uq=integers(4, 5)))
    assert stored_types(result) == ["int8", "int8", "float32"]


@pytest.mark.parametrize(
    "between, last, roundings",
    [
        ("Mul(a, half)", Grid(-6, 3), 1),
        ("Identity(a)", Grid(-5, 4), 2),
        ("Mul(a, half)", Grid(-5, 3), 2),
        ("Sub(half, a)", Grid(-5, 3), 2),
    ],
)
def test_only_a_rounding_that_changes_nothing_is_removed(between, last, roundings):
    text = f"(float[B,40] x) => (y) {{ a = Pair(x, g)  b = {between}  y = Pair(b, h) }}"
    (steps,) = steps_of(fused(paired(text, g=Grid(-5, 3), h=last, half=0.5)))
    assert steps.count("Quantize") == roundings


@pytest.mark.parametrize(
    "clamp, grid, is_kept",
    [
        ("Relu(x)", Grid(-6, -128), False),
        ("Clip(x, zero, one)", Grid(-8, 0, np.uint8), False),
        ("Relu(x)", Grid(-6, -127), True),
        ("Clip(x, zero, one)", Grid(-7, 0, np.uint8), True),
    ],
)
def test_saturation_replaces_a_clamp(clamp, grid, is_kept):
    text = f"(float[B,40] x) => (y) {{ c = {clamp}  y = Pair(c, g) }}"
    (steps,) = steps_of(fused(paired(text, g=grid, zero=0.0, one=1.0)))
    assert (steps != "Quantize Dequantize") == is_kept


@pytest.mark.parametrize("reader", ["Identity(t)", "Cast<to=1>(t)", "Concat<axis=0>(t, u)"])
def test_bytes_that_anything_else_sees_stay_unsigned(reader):
    text = f"""(float[4,4] x, uint8[4,4] u) => (y, z) {{
        y = Pair(x, g)  t = Transpose(y_q)  z = {reader}
    }}"""
    assert "int8" not in stored_types(fused(paired(text, g=Grid(-5, 100, np.uint8))))


def test_scales_that_a_run_gives():
    text = "(float[B,4] x, float g_s, uint8 g_z) => (y) { a = Pair(x, g)  y = MatMul(a, w) }"
    model = paired(text, w=(4, 3))
    feed = random_feed(model) | {"g_s": np.array(0.03, "f4"), "g_z": np.array(90, "u1")}
    assert op_types(spelled(model, [feed], kernels=True)) == ["FusedElementwise", "FusedMatMul"]


@pytest.mark.parametrize(
    "attributes, grid",
    [("<block_size=2>", Grid([[-5, -4]] * 3)), ("<saturate=0>", Grid(-9, 0, E4M3))],
)
def test_left_alone(attributes, grid):
    text = f"""(float[3,4] x) => (y) {{
        q = QuantizeLinear{attributes}(x, g_s, g_z)  y = Cast<to=1>(q)
    }}"""
    model = paired(text, opset=21, g=grid)
    assert "QuantizeLinear" in reasons(model, random_feed(model))
