"""Spelled-out normalisations and GELUs, and the look-alikes that must stay as they are written."""

import math

import numpy as np
import onnxruntime as ort
import pytest

from ort_triton.graph_rewrites import rewrite_model

from support.fused import configs, op_types, rewritten
from support.graphs import (
    assert_equivalent,
    assert_outputs_agree,
    ints,
    parse_model,
    random_feed,
    run_reference,
)
from support.sessions import assert_kernels_agree

NUMBERS = {"zero": 0.0, "half": 0.5, "one": 1.0, "two": 2.0, "three": 3.0, "twelve": 12.0}
NUMBERS |= {"minus_half": -0.5, "twelfth": 1 / 12, "eps": 1e-3}

CENTRE = "m = ReduceMean<axes=[-1]>(x)  d = Sub(x, m)"
VARIANCE = "q = Pow(d, two)  v = ReduceMean<axes=[-1]>(q)"
DIVIDE = "e = Add(v, eps)  s = Sqrt(e)  n = Div(d, s)"
LAYER_NORM = f"{CENTRE}  {VARIANCE}  {DIVIDE}"
RMS = "q = Pow(x, two)  v = ReduceMean<axes=[-1]>(q)  e = Add(v, eps)"

NORMS = {
    "LayerNorm": LAYER_NORM,
    "repeated Sub": f"{CENTRE} again = Sub(x, m)  q = Mul(d, again)"
    f"  v = ReduceMean<axes=[2]>(q) {DIVIDE}",
    "inverse root": f"{CENTRE} {VARIANCE} e = Add(eps, v)  r = Pow(e, minus_half)  n = Mul(r, d)",
    "no epsilon": f"{CENTRE} {VARIANCE} s = Pow(v, half)  n = Div(d, s)",
    "sums": """t = ReduceSum<axes=[-1]>(x)  m = Div(t, twelve)  d = Sub(x, m)  q = Mul(d, d)
        u = ReduceSum<axes=[-1]>(q)  v = Mul(twelfth, u) """
    + DIVIDE,
    "axis regained": "k = ReduceMean<axes=[-1], keepdims=0>(x)  m = Unsqueeze<axes=[2]>(k)"
    f"  d = Sub(x, m) {VARIANCE} {DIVIDE}",
    "one pass": f"{CENTRE} q = Mul(x, x)  u = ReduceMean<axes=[-1]>(q)  mm = Mul(m, m)"
    f"  raw = Sub(u, mm)  v = Max(zero, raw) {DIVIDE}",
    "two axes": LAYER_NORM.replace("[-1]", "[1, 2]"),
    "RMS divided": f"{RMS} s = Sqrt(e)  n = Div(x, s)",
    "RMS reciprocal": f"{RMS} s = Sqrt(e)  r = Reciprocal(s)  n = Mul(x, r)",
    "RMS one over": f"{RMS} s = Sqrt(e)  r = Div(one, s)  n = Mul(r, x)",
}


def norm_model(norm, element="float", dtype=np.float32, **changes):
    text = f"""({element}[N,5,12] a, {element}[5,12] skip) => (y) {{
        x = Add(a, skip)  {norm}  scaled = Mul(n, g)  y = Add(scaled, b)
    }}"""
    return parse_model(text, opset=11, dtype=dtype, g=(12,), b=(12,), **NUMBERS | changes)


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_with_its_residual_and_affine_is_one_node(name):
    model = norm_model(NORMS[name])
    result = rewrite_model(model).model
    assert op_types(result) == ["FusedLayerNorm"]
    assert configs(result)[0].attributes.get("centred", True) == ("RMS" not in name)
    feeds = [random_feed(model, N=3)]
    assert_equivalent(result, model, feeds)
    assert_kernels_agree(result, model, feeds)


@pytest.mark.parametrize(
    ("name", "spelled", "changed"),
    [
        ("LayerNorm", "Pow(d, two)", "Pow(x, two)"),
        ("LayerNorm", "Pow(d, two)", "Pow(d, twelve)"),
        ("LayerNorm", "ReduceMean<axes=[-1]>(x)", "ReduceMean<axes=[-1]>(a)"),
        ("LayerNorm", "ReduceMean<axes=[-1]>(x)", "ReduceMean<axes=[1]>(x)"),
        ("LayerNorm", "ReduceMean<axes=[-1]>(q)", "ReduceMean<axes=[1]>(q)"),
        ("LayerNorm", "Sub(x, m)", "Sub(m, x)"),
        ("LayerNorm", "Div(d, s)", "Div(x, s)"),
        ("LayerNorm", "Div(d, s)", "Div(s, d)"),
        ("sums", "Div(t, twelve)", "Div(t, three)"),
        ("sums", "Mul(twelfth, u)", "Mul(twelve, u)"),
        ("one pass", "Max(zero, raw)", "Max(two, raw)"),
        ("RMS one over", "Div(one, s)", "Div(two, s)"),
        ("RMS reciprocal", "Mul(x, r)", "Mul(a, r)"),
    ],
)
def test_a_look_alike_of_a_norm_keeps_its_meaning(name, spelled, changed):
    assert spelled in NORMS[name]
    model = norm_model(NORMS[name].replace(spelled, changed))
    assert_equivalent(rewrite_model(model).model, model)


def test_a_statistic_that_is_also_an_output_is_still_computed():
    text = f"(float[5,12] x) => (n, m) {{ {LAYER_NORM} }}"
    assert op_types(rewritten(text, opset=13, **NUMBERS).model) == ["FusedReduce", "FusedLayerNorm"]


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("name", ["LayerNorm", "RMS reciprocal"])
def test_a_norm_converted_to_fp16_has_no_casts_and_does_not_overflow(name, opset):
    norm = NORMS[name].replace("<axes=[-1]>(x)", "(x, last)").replace("<axes=[-1]>(q)", "(q, last)")
    text = f"""(float[2,12] a) => (y) {{
        x = MatMul(a, w)  {norm if opset == 18 else NORMS[name]}  h = Mul(n, g)  y = MatMul(h, w)
    }}"""
    numbers = NUMBERS | {"eps": 1e-12}
    model = parse_model(text, opset=opset, w=(12, 12), g=(12,), last=ints(-1), **numbers)
    feed = {"a": random_feed(model)["a"] * np.float32([[3000], [0]])}
    result = rewrite_model(model, precision="fp16").model
    assert op_types(result) == ["FusedElementwise", "FusedMatMul", "FusedMatMul"]
    inner = {info.type.tensor_type.elem_type for info in result.graph.value_info}
    assert inner == {10}
    assert_equivalent(result, model, [feed], computed_in=np.float16)
    assert_kernels_agree(result, model, [feed], np.float16)
    optimised = ort.InferenceSession(result.SerializeToString(), None, ["CPUExecutionProvider"])
    assert_outputs_agree(optimised.run(None, feed), run_reference(model, feed), computed_in="f2")


def test_a_half_precision_norm_between_casts_is_one_node():
    text = f"""(float16[5,12] h) => (y) {{
        x = Cast<to=1>(h)  {NORMS["RMS one over"]}  narrow = Cast<to=10>(n)  y = Mul(g, narrow)
    }}"""
    model = parse_model(text, opset=17, g=np.linspace(-1, 2, 12, dtype=np.float16), **NUMBERS)
    result, feed = rewrite_model(model).model, {"h": random_feed(model)["h"] * np.float16(900)}
    assert op_types(result) == ["FusedLayerNorm"]
    assert_equivalent(result, model, [feed])
    assert_kernels_agree(result, model, [feed])


@pytest.mark.parametrize(("element", "to", "fuses"), [("float16", 10, True), ("float", 1, False)])
def test_only_a_half_precision_norm_gives_up_float64(element, to, fuses):
    text = f"""({element}[5,12] x) => (y) {{
        m = ReduceMean<axes=[-1]>(x)  narrow = Sub(x, m)  d = Cast<to=11>(narrow)
        {VARIANCE}  {DIVIDE}  y = Cast<to={to}>(n)
    }}"""
    result = rewritten(text, opset=13, dtype=np.float64, **NUMBERS).model
    assert (op_types(result) == ["FusedLayerNorm"]) == fuses


def test_a_norm_over_channels_stays_channels_last():
    text = f"""(float[N,3,4,4] a) => (y) {{
        x = Conv(a, w)  {LAYER_NORM.replace("[-1]", "[1]")}  h = Mul(g, n)  y = Conv(h, u)
    }}"""
    model = parse_model(text, opset=13, w=(8, 3, 1, 1), g=(8, 1, 1), u=(2, 8, 2, 2), **NUMBERS)
    result = rewrite_model(model).model
    assert op_types(result) == ["FusedConv", "FusedLayerNorm", "FusedConv"]
    assert configs(result)[1].input_views[0] == configs(result)[1].output_views[0] == (0, 3, 1, 2)
    assert_equivalent(result, model)
    assert_kernels_agree(result, model, [random_feed(model)])


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize("axes", ["[3]", "[2, 3]", "[2]", "[1, 2, 3]", "[0, 2, 3]"])
@pytest.mark.parametrize("name", ["LayerNorm", "RMS divided"])
def test_a_norm_over_any_open_axes_is_one_node(name, axes, precision):
    text = f"""(float[N,3,H,W] a, float[N,8,1,1] style) => (y) {{
        x = Conv(a, w)  {NORMS[name].replace("[-1]", axes)}  h = Mul(style, n)  y = Conv(h, u)
    }}"""
    model = parse_model(text, opset=13, w=(8, 3, 1, 1), u=(2, 8, 2, 2), **NUMBERS)
    result, feeds = rewrite_model(model, precision=precision).model, [random_feed(model, H=5, W=7)]
    assert op_types(result) == ["FusedConv", "FusedLayerNorm", "FusedConv"]
    assert_equivalent(result, model, feeds, computed_in=precision and np.float16)
    assert_kernels_agree(result, model, feeds, precision and np.float16)


def test_a_spelled_out_group_norm_takes_in_its_reshapes():
    text = f"""(float[N,6,T] a) => (float[N,6,T] y) {{
        x = Reshape(a, grouped)  {LAYER_NORM}  whole = Shape(a)  y = Reshape(n, whole)
    }}"""
    result = rewritten(text, opset=13, grouped=ints(0, 2, -1), **NUMBERS)
    assert op_types(result.model) == ["FusedLayerNorm"]
    assert result.report.fused == {"GroupNormalization": 1}


def test_the_rms_normalization_op():
    text = "(float[N,12] a, float[12] s) => (y) { x = Add(a, s)  y = RMSNormalization(x, g) }"
    model = parse_model(text, opset=23, ir_version=11, g=(12,))
    result = rewrite_model(model).model
    assert op_types(result) == ["FusedLayerNorm"]
    assert_equivalent(result, model)
    assert_kernels_agree(result, model, [random_feed(model)])


GELU_NUMBERS = {"root": math.sqrt(2), "inverse": math.sqrt(0.5), "cubic": 0.044715}
GELU_NUMBERS |= {"slope": math.sqrt(2 / math.pi), **NUMBERS}
ERF = "z = Div(x, root)  c = Erf(z)  e = Add(c, one)"
TANH = "k = Mul(cubic, p)  s = Add(x, k)  z = Mul(slope, s)  c = Tanh(z)  e = Add(one, c)"
GELUS = {
    "erf, half last": f"{ERF} h = Mul(x, e)  y = Mul(h, half)",
    "erf, half inside": f"{ERF} h = Mul(half, e)  y = Mul(x, h)",
    "erf, multiplied": "z = Mul(inverse, x)  c = Erf(z)  h = Div(x, two)  t = Mul(h, c)"
    "  y = Add(h, t)",
    "tanh, power": f"p = Pow(x, three) {TANH} h = Mul(x, half)  y = Mul(h, e)",
    "tanh, products": f"q = Mul(x, x)  p = Mul(x, q) {TANH} h = Mul(x, e)  y = Mul(half, h)",
    "tanh, factored": """u = Mul(x, slope)  k = Mul(cubic, x)  q = Mul(k, x)  s = Add(one, q)
        z = Mul(u, s)  c = Tanh(z)  e = Add(one, c)  h = Mul(half, x)  y = Mul(h, e)""",
}


def gelu_model(gelu, element="float", dtype=np.float32, **changes):
    text = f"({element}[9,8] a) => (y) {{ product = MatMul(a, w)  x = Add(product, b)  {gelu} }}"
    return parse_model(text, opset=13, dtype=dtype, w=(8, 8), b=(8,), **GELU_NUMBERS | changes)


def steps(model):
    return [step["op"] for config in configs(model) for step in config.attributes["epilogue"]]


@pytest.mark.parametrize("name", GELUS)
@pytest.mark.parametrize(("element", "dtype"), [("float", np.float32), ("float16", np.float16)])
def test_every_spelling_of_gelu_is_one_step(name, element, dtype):
    model = gelu_model(GELUS[name], element, dtype)
    result = rewrite_model(model).model
    assert steps(result) == ["Add", "Gelu"]
    assert_equivalent(result, model)
    assert_kernels_agree(result, model, [random_feed(model)])


@pytest.mark.parametrize("name", ["erf, half last", "tanh, power"])
def test_gelu_is_one_step_after_conversion_to_fp16(name):
    model = gelu_model(GELUS[name])
    result = rewrite_model(model, precision="fp16").model
    assert steps(result) == ["Cast", "Cast", "Add", "Gelu"]
    assert_equivalent(result, model, computed_in=np.float16)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("erf, half last", {"root": 1.4140625}),
        ("erf, half last", {"root": np.nextafter(np.float32(math.sqrt(2)), np.float32(2))}),
        ("erf, half last", {"half": 0.5001}),
        ("erf, half inside", {"one": 1.001}),
        ("tanh, power", {"cubic": 0.0447}),
        ("tanh, power", {"three": 2.0}),
    ],
)
def test_gelu_with_another_constant_stays_as_written(name, changes):
    model = gelu_model(GELUS[name], **changes)
    result = rewrite_model(model).model
    assert "Gelu" not in steps(result)
    assert_equivalent(result, model)


def test_a_gate_on_another_tensor_is_not_gelu():
    model = gelu_model(GELUS["erf, half last"].replace("Mul(x, e)", "Mul(product, e)"))
    result = rewrite_model(model).model
    assert "Gelu" not in steps(result)
    assert_equivalent(result, model)
