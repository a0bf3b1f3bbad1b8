"""Softmax as an anchor, as an op and spelled out."""

import numpy as np
import pytest

from ort_triton.graph_rewrites import rewrite_model

from support.fused import configs, op_types, rewritten
from support.graphs import assert_equivalent, parse_model, random_feed
from support.sessions import assert_kernels_agree

SUM = "m = ReduceMax<axes=[1]>(x)  d = Sub(x, m)  e = Exp(d)  s = ReduceSum<axes=[1]>(e)"
SPELLINGS = {"Softmax": f"{SUM}  p = Div(e, s)", "LogSoftmax": f"{SUM}  l = Log(s)  p = Sub(d, l)"}


def check_one_node(softmax, opset, **constants):
    text = f"""(float[N,3,H,4] a, float[H,1] g) => (y) {{
        x = Mul(a, g)  {softmax}  y = Mul(p, g)
    }}"""
    model = parse_model(text, opset=opset, **constants)
    result, feeds = rewrite_model(model).model, [random_feed(model, H=5)]
    assert op_types(result).count("FusedSoftmax") == 1
    assert_equivalent(result, model, feeds)
    assert_kernels_agree(result, model, feeds)
    return result


@pytest.mark.parametrize("op_type", SPELLINGS)
@pytest.mark.parametrize(
    ("opset", "axis", "axes"),
    [
        (13, "", [3]),
        (13, "<axis=1>", [1]),
        (18, "<axis=-2>", [2]),
        (12, "", [1, 2, 3]),
        (11, "<axis=-2>", [2, 3]),
        (9, "<axis=0>", [0, 1, 2, 3]),
    ],
)
def test_the_op_in_each_opset(op_type, opset, axis, axes):
    [config] = configs(check_one_node(f"p = {op_type}{axis}(x)", opset))
    assert config.attributes["axes"] == axes


@pytest.mark.parametrize("op_type", SPELLINGS)
@pytest.mark.parametrize("axis", [1, 2, -1])
@pytest.mark.parametrize("opset", [11, 13])
def test_spelled_out(op_type, axis, opset):
    spelled = SPELLINGS[op_type].replace("[1]", f"[{axis}]")
    if opset == 13:
        spelled = spelled.replace(f"ReduceSum<axes=[{axis}]>(e)", "ReduceSum(e, axes)")
    assert "FusedReduce" not in op_types(check_one_node(spelled, opset, axes=np.int64([axis])))


@pytest.mark.parametrize(
    ("op_type", "spelled", "changed"),
    [
        ("Softmax", "ReduceMax<axes=[1]>(x)", "ReduceMax<axes=[0]>(x)"),
        ("Softmax", "ReduceMax<axes=[1]>(x)", "ReduceMax<axes=[1]>(other)"),
        ("Softmax", "ReduceSum<axes=[1]>", "ReduceSum<axes=[1], keepdims=0>"),
        ("Softmax", "Sub(x, m)", "Sub(m, x)"),
        ("Softmax", "Exp(d)", "Exp(x)"),
        ("Softmax", "Div(e, s)", "Div(s, e)"),
        ("Softmax", "Div(e, s)", "Div(d, s)"),
        ("LogSoftmax", "Sub(d, l)", "Sub(x, l)"),
        ("LogSoftmax", "Log(s)", "Sqrt(s)"),
    ],
)
def test_a_look_alike_keeps_its_meaning(op_type, spelled, changed):
    assert spelled in SPELLINGS[op_type]
    nodes = SPELLINGS[op_type].replace(spelled, changed)
    result = rewritten(f"(float[4,4] x, float[4,4] other) => (p) {{ {nodes} }}", opset=11)
    assert "FusedSoftmax" not in op_types(result.model)


def test_attention_is_found_around_a_spelled_out_softmax():
    text = f"""(float[2,5,8] q, float[2,8,5] k, float[2,5,8] v) => (y) {{
        x = MatMul(q, k)  {SPELLINGS["Softmax"].replace("[1]", "[2]")}  y = MatMul(p, v)
    }}"""
    assert op_types(rewritten(text, opset=11).model) == ["FusedAttention"]


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_classes_go_from_a_convolution_to_the_models_layout(precision):
    text = "(float[N,8,5,6] x) => (y) { c = Conv(x, w)  y = Softmax<axis=1>(c) }"
    model = parse_model(text, w=(21, 8, 1, 1))
    result = rewrite_model(model, precision=precision).model
    assert op_types(result) == ["FusedConv", "FusedSoftmax"]
    assert_kernels_agree(result, model, [random_feed(model)], precision and np.float16)
