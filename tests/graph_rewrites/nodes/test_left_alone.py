import numpy as np
import pytest

from ort_triton.graph_rewrites import rewrite_model
from ort_triton.graph_rewrites.nodes.anchors import ANCHORS

from support.fused import op_types, rewritten
from support.graphs import ints, parse_model

IMAGE = "(float[1,2,4,4] x) => (float[?,?,?,?] y)"

REASONS = [
    ("(double[2,2] x) => (y) { y = MatMul(x, x) }", "no kernel for float64"),
    ("(int32[2,2] x) => (y) { y = MatMul(x, x) }", "no kernel for int32"),
    ("(int64[2,2] x) => (y) { y = ReduceSum(x) }", "no kernel for int64"),
    ("(float[1,1,2,2,2,2] x) => (y) { y = Conv(x, x) }", "4 spatial"),
    ("(float[1,1,2,2,2,2] x) => (y) { y = MaxPool<kernel_shape=[1,1,1,1]>(x) }", "4 spatial"),
    ("(float[1,1,4] x) => (y, i) { y, i = MaxPool<kernel_shape=[2]>(x) }", "indices"),
    ("(float[2,2] x, int64[1] a) => (float[?,?] y) { y = ReduceSum(x, a) }", "not constant"),
    ("(float[2,2] x) => (y) { y = ReduceSum<noop_with_empty_axes=1>(x) }", "no axis"),
    ("(float[] x) => (float[] y) { y = GlobalMaxPool(x) }", "rank is unknown"),
    ("(float[2] x) => (int64[] y) { u = other.Op(x) p = MatMul(u, u) y = Shape(p) }", "unknown"),
    (IMAGE + "{ y = Conv<strides=[0,1]>(x, w) }", "strides=[0, 1] is invalid"),
    (IMAGE + "{ y = Conv<pads=[1,1]>(x, w) }", "pads=[1, 1] is invalid"),
    (IMAGE + "{ y = ConvTranspose<strides=[100,100]>(x, w) }", "multiply to more than 4096"),
    (IMAGE + "{ y = Conv<group=0>(x, w) }", "group=0 is invalid"),
    (IMAGE + '{ y = Conv<auto_pad="SAME">(x, w) }', "auto_pad='SAME' is invalid"),
    (IMAGE + '{ y = Conv<auto_pad="VALID", pads=[1,1,1,1]>(x, w) }', "both auto_pad and pads"),
    (IMAGE + "{ y = Conv<kernel_shape=[3,3]>(x, w) }", "disagrees with its weight"),
    (IMAGE + "{ y = Conv<strides=2>(x, w) }", "attribute 'strides' is invalid"),
    (IMAGE + "{ y = Conv<colour=2>(x, w) }", "attribute 'colour' is invalid"),
    (IMAGE + "{ y = MaxPool<kernel_shape=[2,2], pads=[2,0,0,0]>(x) }", "smaller than its kernel"),
    ("(float[2,3] x, float[1] g) => (y) { y = LayerNormalization(x, g) }", "shaped as a row"),
    ("(float[2,3] x, float[3] g) => (y, m) { y, m = LayerNormalization(x, g) }", "statistics"),
    (
        """(float[2,2] x) => (float[2,2] y) {
            y = other.Apply<body = a () => (float[2,2] t) { t = MatMul(x, x) }>() }""",
        "inside a subgraph",
    ),
]


@pytest.mark.parametrize(("text", "reason"), REASONS)
def test_each_anchor_left_alone_has_a_reason(text, reason):
    result = rewrite_model(parse_model(text, domains=["other"], w=(2, 2, 1, 1)))
    assert not result.report.fused
    (entry,) = (each for each in result.report.left_alone if each.op_type in ANCHORS)
    assert reason in entry.reason


def test_float_math_on_sizes_stays_with_onnx_runtime():
    result = rewritten(
        """(float[N,L] x) => (y) {
            s = Shape<start=1>(x)  f = Cast<to=1>(s)  root = Sqrt(f)  r = Relu(x)  y = Div(r, root)
        }"""
    )
    assert result.report.fused == {"ReLU": 1}


def test_float_math_that_only_makes_sizes_stays_with_onnx_runtime():
    result = rewritten(
        """(float[1,1,2,2] x, float[4] zoom) => (float[?,?,?,?] y) {
            a = Abs(zoom)  s = Max(a, one)  y = Resize(x, , s)
        }""",
        one=1.0,
        feeds=[{"x": np.ones((1, 1, 2, 2), np.float32), "zoom": np.float32([1, 1, -2, 3])}],
    )
    assert not result.report.fused


def test_a_tensor_reshaped_by_computed_sizes_is_not_a_size():
    result = rewritten(
        "(float[N,4] x, float[M,2] like) => (y) { s = Shape(like) r = Reshape(x, s) y = Relu(r) }",
        feeds=[{"x": np.ones((1, 4), np.float32), "like": np.ones((2, 2), np.float32)}],
    )
    assert result.report.fused == {"ReLU": 1}


@pytest.mark.parametrize(
    "nodes",
    [
        "i = Cast<to=11>(p) y = Cast<to=1>(i)",
        "y = Cast<to=11>(p)",
    ],
)
def test_steps_that_float32_cannot_express_stay_outside(nodes):
    result = rewritten(f"(float[4,4] x) => (y) {{ p = MatMul(x, w) {nodes} }}", w=(4, 4))
    assert result.report.fused["MatMul"] == 1


@pytest.mark.parametrize(
    ("size", "stride", "op_type"),
    [("L", 2, "FusedConv"), (7, 3, "FusedConv"), (6, 3, "Conv"), ("L", 3, "Conv")],
)
def test_same_convolution_stays_if_onnx_runtime_may_skip_its_first_inputs(size, stride, op_type):
    result = rewritten(
        f"""(float[1,2,{size}] x) => (y) {{
            y = Conv<auto_pad="SAME_UPPER", strides=[{stride}]>(x, w)
        }}""",
        w=(2, 2, 1),
    )
    assert op_types(result.model) == [op_type]


@pytest.mark.parametrize(
    "nodes",
    [
        "s = Shape(x)  f = Cast<to=1>(s)  h = Expand(f, target)",
        "q = SplitToSequence(x)  n = SequenceLength(q)  h = Cast<to=1>(n)",
    ],
)
def test_readers_of_other_values_on_the_host_stay_with_onnx_runtime(nodes):
    result = rewritten(f"(float[N] x) => (y) {{ {nodes}  y = Sqrt(h) }}", target=ints(2, 3))
    assert not result.report.fused
