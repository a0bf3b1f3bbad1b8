import numpy as np
import pytest

from ort_triton.graph_rewrites import rewrite_model

from support.fused import op_types, rewritten
from support.graphs import assert_equivalent, ints, parse_model, random_feed
from support.sessions import assert_kernels_agree


def reduction(op_type, to, width="W"):
    text = f"""(float[40,{width}] x) => (y) {{
        b = Greater(x, zero)  n = Cast<to={to}>(b)  y = {op_type}<keepdims=0>(n, last)
    }}"""
    return parse_model(text, opset=20, ir_version=9, zero=0, last=ints(1))


@pytest.mark.parametrize(
    ("op_type", "to", "width"),
    [("ReduceMax", 7, "W"), ("ReduceMin", 6, "W"), ("ReduceMax", 9, 2), ("ReduceSum", 7, 2)],
)
def test_it_is_one_node_with_its_test(op_type, to, width):
    model = reduction(op_type, to, width)
    result, feeds = rewrite_model(model).model, [random_feed(model, W=n) for n in (2, 0)]
    assert op_types(result) == ["FusedReduce"]
    assert_equivalent(result, model, feeds)
    assert_kernels_agree(result, model, feeds)


@pytest.mark.parametrize("width", ["W", 2**24 + 1])
def test_a_count_that_fp32_might_round_stays(width):
    (entry,) = rewrite_model(reduction("ReduceSum", 7, width)).report.left_alone
    assert entry.op_type == "ReduceSum"


def test_any_infinity_as_exporters_ask_for_it():
    text = """(float16[N,L] x) => (y) {
        wide = Cast<to=11>(x)  flags = IsInf(wide)  ones = Cast<to=7>(flags)
        count = ReduceSum<keepdims=0>(ones)  y = Greater(count, zero)
    }"""
    feeds = [{"x": np.float16([[1, last]])} for last in (65504, -np.inf, np.nan)]
    assert op_types(rewritten(text, feeds=feeds, zero=np.int64(0)).model) == ["FusedReduce"]
