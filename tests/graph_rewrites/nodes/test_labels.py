import numpy as np
import pytest

from ort_triton.graph_rewrites import rewrite_model

from support.fused import op_types, rewritten
from support.graphs import assert_equivalent, parse_model

NUMBERS = {
    "zero": 0.0,
    "half": 0.5,
    "one": 1.0,
    "two": 2.0,
    "three": 3.0,
    "six": 6.0,
    "twenty": 20.0,
    "root2": 1.41421354,
    "gain": 0.797884583,
    "cubic": 0.044715,
    "quick": 1.702,
}

ERF = "d = Div(h, root2) f = Erf(d) e = Add(f, one)"
TANH = "k = Mul(cubic, cube) s = Add(h, k) g = Mul(gain, s) t = Tanh(g) e = Add(t, one)"
WIDE_ERF = "d = Div(h, root2) u = Cast<to=1>(d) f = Erf(u) n = Cast<to={type}>(f) e = Add(n, one)"

ACTIVATIONS = [
    ("GELU", "y = Gelu(h)"),
    ("GELU", 'y = Gelu<approximate="tanh">(h)'),
    ("GELU", f"{ERF} m = Mul(h, e) y = Mul(m, half)"),
    ("GELU", f"{ERF} m = Mul(half, e) y = Mul(h, m)"),
    ("GELU", f"{WIDE_ERF} m = Mul(h, e) y = Mul(m, half)"),
    ("GELU", f"q = Mul(h, h) cube = Mul(h, q) {TANH} m = Mul(h, e) y = Mul(half, m)"),
    ("GELU", f"cube = Pow(h, three) {TANH} m = Mul(half, e) y = Mul(h, m)"),
    ("GELU", f"m = Mul(h, half) cube = Pow(h, three) {TANH} y = Mul(m, e)"),
    ("quick GELU", "k = Mul(h, quick) s = Sigmoid(k) y = Mul(h, s)"),
    ("SiLU", "s = Sigmoid(h) y = Mul(h, s)"),
    ("HardSwish", "y = HardSwish(h)"),
    ("HardSwish", "s = HardSigmoid<alpha=0.166666672>(h) y = Mul(h, s)"),
    ("HardSwish", "a = Add(h, three) c = Clip(a, zero, six) m = Mul(h, c) y = Div(m, six)"),
    ("HardSigmoid", "y = HardSigmoid<alpha=0.166666672, beta=0.5>(h)"),
    ("HardSwish", "a = Add(h, three) c = Clip(a, zero, six) d = Div(c, six) y = Mul(h, d)"),
    ("HardSigmoid", "a = Add(h, three) c = Clip(a, zero, six) y = Div(c, six)"),
    ("ReLU6", "r = Relu(h) y = Min(r, six)"),
    ("ReLU6", "y = Clip(h, zero, six)"),
    ("ReLU", "y = Clip(h, zero)"),
    ("ReLU", "y = Max(h, zero)"),
    ("LeakyRelu", "y = LeakyRelu<alpha=0.0001>(h)"),
    ("Mish", "s = Softplus(h) t = Tanh(s) y = Mul(h, t)"),
    ("Mish", "y = Mish(h)"),
    ("Softplus", "y = Softplus(h)"),
    ("Softplus", "g = Greater(h, twenty) s = Softplus(h) y = Where(g, h, s)"),
    ("HardSigmoid + Mul", "s = HardSigmoid(h) y = Mul(h, s)"),
    ("Sigmoid + Mul", "s = Sigmoid(h) y = Mul(s, s)"),
    ("ReLU6", "c = Clip(h, zero, six) z = Mul(h, zero) y = Add(c, z)"),
    ("SiLU", "s = Sigmoid(h) z = Mul(h, zero) g = Add(s, z) y = Mul(h, g)"),
    ("Clip", "y = Clip(h, zero, twenty)"),
    ("scale + Sigmoid + Mul", "k = Mul(h, two) s = Sigmoid(k) y = Mul(h, s)"),
]


@pytest.mark.parametrize(("name", "spelling"), ACTIVATIONS)
@pytest.mark.parametrize(("dtype", "onnx_type"), [(np.float32, 1), (np.float16, 10)])
def test_activation_is_named_for_what_it_computes(dtype, onnx_type, name, spelling):
    model = parse_model(
        f"""({"float" if onnx_type == 1 else "float16"}[2,3,4] x) => (y) {{
            p = MatMul(x, w)  h = Add(b, p)  {spelling.format(type=onnx_type)}
        }}""",
        opset=20,
        ir_version=9,
        dtype=dtype,
        w=(4, 5),
        b=(5,),
        **NUMBERS,
    )
    result = rewrite_model(model)
    assert_equivalent(result.model, model)
    assert op_types(result.model) == ["FusedMatMul"]
    assert result.report.fused == {f"MatMul + bias + {name}": 1}


SQUARE = "q = Pow(a, two) h = Mul(q, half)"
LOSSES = [
    f"{SQUARE} n = Less(a, one) l = Sub(a, half) e = Where(n, h, l)",
    f"{SQUARE} n = Less(a, six) s = Div(h, six) l = Sub(a, three) e = Where(n, s, l)",
    """n = Less(a, two) h = Mul(a, half) s = Mul(h, a) o = Sub(a, one) l = Mul(o, two)
    e = Where(n, s, l)""",
]
REDUCTIONS = {
    "": "y = Identity(e)",
    "mean": "m = ReduceMean(e) y = Squeeze(m)",
    "sum": "y = ReduceSum<keepdims=0>(e)",
}


@pytest.mark.parametrize("spelling", LOSSES)
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_exported_loss_is_one_node(reduction, spelling):
    result = rewritten(
        f"""(float[N,7] x, float[7] t) => (float{"" if reduction else "[N,7]"} y) {{
            d = Sub(x, t)  a = Abs(d)  {spelling}  {REDUCTIONS[reduction]}
        }}""",
        **NUMBERS,
    )
    assert op_types(result.model) == ["FusedReduce" if reduction else "FusedElementwise"]
    assert next(iter(result.report.fused)).startswith("Sub + Abs + ")


def test_a_step_is_named_after_its_op():
    result = rewritten(
        "(float[3,4] x) => (y) { p = MatMul(x, w)  s = Sin(p)  y = Relu(s) }", w=(4, 5)
    )
    assert result.report.fused == {"MatMul + Sin + ReLU": 1}
