"""The report names exactly the nodes that ONNX Runtime still has to work on."""

import pytest

from ort_triton.graph_rewrites import rewrite_model

from support.graphs import ints, parse_model


def report_of(text, **options):
    return rewrite_model(parse_model(text, domains=["com.microsoft"], **options)).report


def left(text, **options):
    return [(each.node, each.reason) for each in report_of(text, **options).left_alone]


@pytest.mark.parametrize(
    ("element", "node", "reason"),
    [
        ("float", "Det(x)", "there is no kernel for this op"),
        ("float", "com.microsoft.Inverse(x)", "it is an op of the domain com.microsoft"),
        ("double", "Tanh(x)", "there is no kernel for this use of it, with float64"),
        ("double", "Softmax(x)", "there is no kernel for float64"),
    ],
)
def test_each_kind_of_node_has_its_reason(element, node, reason):
    assert left(f"({element}[2,2] x) => ({element}[] y) {{ y = {node} }}") == [("y", reason)]


def test_an_old_opset():
    text = "(float[2] x) => (y) { y = Relu(x) }"
    assert left(text, opset=5) == [("y", "the model's opset is older than 9")]


def test_subgraphs_but_not_their_reshapes_or_sizes():
    text = """(float[N,2] x, bool c) => (float[?,?] y) { s = Shape(x)  y = If(c) <
        then_branch = a () => (float[?,?] t) { t = Hardmax(x) },
        else_branch = b () => (float[?,?] e) { n = Neg(x)  z = Abs(s)  e = Reshape(n, z) }> }"""
    assert sorted(left(text)) == [
        ("t", "there is no kernel for this op"),
        ("y", "it only runs its subgraphs, which are rewritten"),
    ]


def test_arithmetic_on_sizes_is_no_work_but_its_use_on_a_tensor_is():
    text = """(float[N,L] x) => (y) {
        s = Shape<start=1>(x)  f = Cast<to=1>(s)  root = Sqrt(f)  y = Div(x, root)
    }"""
    assert left(text) == [("y", "it reads a size, which ONNX Runtime keeps on the CPU")]


def test_a_size_that_is_computed_from_a_tensor_is_work():
    text = """(int64[N,L] mask, float[9] x) => (float[?] y) {
        total = ReduceSum<keepdims=0>(mask)  end = Reshape(total, one)  y = Slice(x, zero, end)
    }"""
    assert [node for node, _ in left(text, zero=ints(0), one=ints(1))] == ["total", "y"]


def test_a_softmax_that_is_not_attention_is_fused_and_explained_apart():
    report = report_of("(float[4,4] x) => (y) { p = Softmax(x)  y = MatMul(p, x) }")
    assert not report.left_alone and report.fused["Softmax"] == 1
    assert [each.node for each in report.unfused_attention] == ["p"]
    assert "Not fused as attention:" in str(report)


def test_a_node_that_two_passes_refuse_is_listed_once():
    text = "(double[4,4] x) => (y) { p = Softmax(x)  y = MatMul(p, x) }"
    assert left(text) == [(name, "there is no kernel for float64") for name in "py"]
