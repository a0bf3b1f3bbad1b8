import numpy as np
import onnx_ir as ir
import pytest

from ort_triton.graph_rewrites import rewrite_model

from support.graphs import assert_equivalent, ints, parse_model, random_feed
from support.normalising import normalise


def convert(model, feeds=None):
    """The op types that compute in fp16, those that compute in fp32, and the report."""
    result = normalise(model, precision="fp16")
    assert_equivalent(result.model, model, feeds, computed_in=np.float16)
    assert result.model.graph.input == model.graph.input
    graph = ir.from_proto(result.model).graph
    assert all(
        np.isfinite(value.const_value.numpy()).all() for value in graph.initializers.values()
    )
    half, single = (
        " ".join(n.op_type for n in graph if n.op_type != "Cast" and n.outputs[0].dtype == dtype)
        for dtype in (ir.DataType.FLOAT16, ir.DataType.FLOAT)
    )
    return half, single, result


def test_only_the_boundary_is_cast():
    text = """(float[N,3,4,4] x) => (r, y) {
        c = Conv(x, w)  n = BatchNormalization(c, g, g, g, v)  r = Relu(n)
        big = Resize(r, , scales)  y = GlobalAveragePool(big)
    }"""
    model = parse_model(text, w=(2, 3, 1, 1), g=(2,), v=[1, 2], scales=[1, 1, 2, 2])
    half, single, result = convert(model)
    assert (half, single) == ("Conv Relu Resize GlobalAveragePool", "")
    assert sum(node.op_type == "Cast" for node in result.model.graph.node) == 3
    assert not result.report.notes


def test_batch_norm_is_folded_before_rounding():
    text = "(float[1,1,4] x) => (y) { c = Conv(x, w)  y = BatchNormalization(c, g, o, o, v) }"
    model = parse_model(text, w=[[[1e6]]], g=[1], o=[0], v=[1e12])
    assert convert(model)[:2] == ("Conv", "")


def test_lone_batch_norm_stays_in_fp32():
    text = "(float[1,2,4] x) => (y) { n = BatchNormalization(x, g, g, g, v)  y = Relu(n) }"
    assert convert(parse_model(text, g=(2,), v=[1, 2]))[:2] == ("Relu", "Mul Add")


@pytest.mark.parametrize(("first", "second"), [(1e6, 1e-6), (1e-7, 1e7)])
def test_weights_outside_the_range_stay_in_fp32_and_are_reported(first, second):
    text = "(float[3,2] x) => (y) { p = MatMul(x, u)  q = MatMul(p, w)  y = Tanh(q) }"
    half, single, result = convert(parse_model(text, u=[[first], [first]], w=[[second]]))
    assert (half, single) == ("", "MatMul MatMul Tanh")
    assert "kept in fp32" in result.report.notes[0]


def test_fully_masked_row_stays_uniform():
    text = """(float[2,3] x, int64[2,3] keep) => (y) {
        s = MatMul(x, w)
        k = Cast<to=1>(keep)  drop = Sub(one, k)  mask = Mul(drop, lowest)
        masked = Add(s, mask)  p = Softmax(masked)
        y = MatMul(p, w)
    }"""
    model = parse_model(text, w=(3, 3), one=1.0, lowest=-3.4e38)
    feed = random_feed(model) | {"keep": np.int64([[1, 1, 0], [0, 0, 0]])}
    assert convert(model, [feed])[:2] == ("MatMul MatMul", "Sub Mul Add Softmax")


def test_second_rewrite_does_not_narrow_a_mask_that_fusion_hid():
    text = """(float[2,3] x, bool[2,3] keep) => (y) {
        mask = Where(keep, zero, lowest)  masked = Add(x, mask)  y = Softmax(masked)
    }"""
    model = parse_model(text, zero=0.0, lowest=-3.4e38)
    once = rewrite_model(model, precision="fp16").model
    twice = rewrite_model(once, precision="fp16")
    assert twice.model.graph.node == once.graph.node
    assert "already fused" in twice.report.notes[0]
    feed = random_feed(model) | {"keep": np.zeros((2, 3), bool)}
    assert_equivalent(twice.model, model, [feed])


def test_variance_and_epsilon_stay_in_fp32():
    text = """(float[2,4] x) => (y) {
        squares = Mul(x, x)  variance = ReduceMean(squares, last)  safe = Add(variance, epsilon)
        deviation = Sqrt(safe)  n = Div(x, deviation)  y = Mul(n, g)
    }"""
    model = parse_model(text, last=ints(-1), epsilon=1e-12, g=(4,))
    feed = {"x": np.float32([[0, 0, 0, 0], [900, -700, 3, 1]])}
    assert convert(model, [feed])[:2] == ("Mul", "Mul ReduceMean Add Sqrt Div")


def test_positions_keep_their_digits():
    text = """(int64[3] at, float[3] x) => (y) {
        real = Cast<to=1>(at)  angle = Mul(real, speed)  wave = Sin(angle)  y = Mul(x, wave)
    }"""
    model = parse_model(text, speed=0.77)
    feed = random_feed(model) | {"at": ints(3, 4097, 70001)}
    assert convert(model, [feed])[:2] == ("Mul", "Mul Sin")


def test_a_bucket_is_computed_in_fp32_until_it_is_an_integer():
    text = """(int64[2000] distance) => (y) {
        real = Cast<to=1>(distance)  log = Log(real)  scaled = Mul(log, per_octave)
        bucket = Cast<to=7>(scaled)  row = Gather(table, bucket)  y = Neg(row)
    }"""
    model = parse_model(text, per_octave=2.886, table=(32,))
    assert convert(model, [{"distance": np.arange(1, 2001)}])[:2] == ("Gather Neg", "Log Mul")


def test_a_bound_that_is_never_reached_affects_only_its_node():
    text = "(float[3] x) => (y) { c = Clip(x, low, high)  y = Neg(c) }"
    assert convert(parse_model(text, low=0.0, high=3e38))[:2] == ("Neg", "Clip")


def test_subgraphs_and_ops_without_a_kernel_read_fp32():
    text = """(float[2,2] x, bool flag) => (y) {
        p = MatMul(x, w)  d = Det(p)
        z = If(flag) <
            then_branch = yes () => (float[2,2] t) { t = Mul(p, w) },
            else_branch = no () => (float[2,2] e) { e = Add(p, d) }
        >
        y = Relu(z)
    }"""
    model = parse_model(text, w=(2, 2))
    feeds = [random_feed(model) | {"flag": np.array(flag)} for flag in (True, False)]
    assert convert(model, feeds)[:2] == ("MatMul Relu", "Det If")


def test_the_models_own_casts_are_merged():
    text = """(float16[2,3] x) => (y) {
        wide = Cast<to=1>(x)  p = MatMul(wide, w)  y = Cast<to=10>(p)
    }"""
    result = convert(parse_model(text, w=(3, 3)))[2]
    assert [node.op_type for node in result.model.graph.node] == ["MatMul"]
