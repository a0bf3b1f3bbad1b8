"""Sessions run kernels inside If, Loop and Scan, and see an overflow there."""

import numpy as np
import pytest

from ort_triton import InferenceSession, ep, rewrite_model

from support.fp16_cases import assert_near
from support.graphs import parse_model, random_feed, run_reference
from support.nesting import WRAPPERS, all_op_counts, wrapped
from support.sessions import assert_runs_like, deep_chain, providers, small_cnn
from support.stand_ins.fake_cuda import graph_count, recorded_launches

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")


def with_flags(model, feed):
    has_flag = "flag" in [each.name for each in model.graph.input]
    return [feed | {"flag": np.array(flag)} for flag in (True, False)] if has_flag else [feed]


def in_fp16(model, **options):
    return InferenceSession(model, providers=providers(), precision="fp16", **options)


def merged_decoder():
    """One layer with and without a cache. The branches share weights and the names of values."""
    layer = """q1 = MatMul(x, wq)  k1 = MatMul(x, wk)  v1 = MatMul(x, wv)
        q2 = Reshape(q1, heads)  q = Transpose<perm=[0,2,1,3]>(q2)
        k2 = Reshape(k1, heads)  k = Transpose<perm=[0,2,1,3]>(k2)
        v2 = Reshape(v1, heads)  v = Transpose<perm=[0,2,1,3]>(v2)
        {}  kt = Transpose<perm=[0,1,3,2]>(keys)  s = MatMul(q, kt)  p = Softmax(s)
        o = MatMul(p, values)  o1 = Transpose<perm=[0,2,1,3]>(o)  o2 = Reshape(o1, width)
        out = MatMul(o2, wo)"""
    cached = layer.format("keys = Concat<axis=2>(past_k, k)  values = Concat<axis=2>(past_v, v)")
    fresh = layer.format("keys = Identity(k)  values = Identity(v)")
    results = "float[B,S,32] {}, float[B,2,P,16] {}, float[B,2,P,16] {}"
    inner = results.format("out", "keys", "values")
    text = f"""(float[B,S,32] x, float[B,2,P,16] past_k, float[B,2,P,16] past_v, bool flag)
        => ({results.format("y", "new_k", "new_v")}) {{ y, new_k, new_v = If(flag) <
            then_branch = a () => ({inner}) {{ {cached} }},
            else_branch = b () => ({inner}) {{ {fresh} }}> }}"""
    weights = dict.fromkeys(("wq", "wk", "wv", "wo"), (32, 32))
    return parse_model(text, heads=np.array([0, 0, 2, 16]), width=np.array([0, 0, 32]), **weights)


@pytest.mark.parametrize("op_type", WRAPPERS)
@pytest.mark.parametrize("make", [small_cnn, deep_chain])
def test_regions_run_inside(make, op_type):
    model = wrapped(make(), op_type, cut=1)
    session = InferenceSession(model, providers=providers())
    for batch in (1, 1, 1, 2):  # A region replays its graph when a shape repeats.
        for feed in with_flags(model, random_feed(model, N=batch)):
            assert_runs_like(session, model, feed)


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_a_merged_decoder(precision):
    model = merged_decoder()
    rewritten = rewrite_model(model, precision=precision).model
    ops = all_op_counts(rewritten)
    assert (ops["FusedAttention"], ops["MatMul"]) == (2, 0)
    assert sum(np.prod(tensor.dims) for tensor in rewritten.graph.initializer) == 4 * 32 * 32
    session = InferenceSession(model, providers=providers(), precision=precision)
    for feed in with_flags(model, random_feed(model, B=1, S=2, P=3)):
        assert_runs_like(session, model, feed, precision and np.float16)


def test_kernels_know_an_outer_weight_as_a_constant():
    model = wrapped(deep_chain(), "If")
    with ep.record_nodes() as calls:
        InferenceSession(model, providers=providers()).run(None, random_feed(model))
    assert {tuple(x.buffer.constant for x in call.inputs[:2]) for _, call in calls} == {
        (False, True)
    }


def squashed():
    """The Tanh would hide that `h` overflows."""
    text = "(float[N,16] x) => (y) { p = MatMul(x, w)  r = Relu(p)  h = MatMul(r, u)  y = Tanh(h) }"
    return parse_model(
        text, w=np.eye(16, dtype=np.float32) * 200, u=np.eye(16, dtype=np.float32) / 1e3
    )


@pytest.mark.parametrize("outer", [None, *WRAPPERS])
@pytest.mark.parametrize("inner", WRAPPERS)
def test_an_overflow_inside_is_seen_and_learnt_from(inner, outer):
    model = wrapped(squashed(), inner)
    model = wrapped(model, outer) if outer else model
    calm = {"x": np.full((1, 16), 0.5, np.float32)}
    wild = {"x": np.linspace(1, 1000, 16, dtype=np.float32)[None]}
    session = in_fp16(model)
    for feed in with_flags(model, calm):
        assert_near(session.run(None, feed), run_reference(model, feed))
    assert not session.report.kept_in_fp32
    for feed in with_flags(model, wild):
        assert_near(session.run(None, feed), run_reference(model, feed))
    assert "too large for fp16" in str(session.report)

    told = rewrite_model(model, precision="fp16", sample_inputs=with_flags(model, wild))
    assert told.report.kept_in_fp32 == session.report.kept_in_fp32


def test_an_overflow_in_one_iteration_of_which_nothing_else_remains():
    text = """(float[T,1,16] x, float[1,16] first) => (float[1,16] y, float[T,1,16] all) {
        y, all = Scan(first, x) <num_scan_inputs=1, scan_output_axes=[0],
            body = step (float[1,16] h, float[1,16] row) => (float[1,16] next, float[1,16] out) {
                p = MatMul(row, w)  q = MatMul(p, u)  next = Tanh(q)  out = Sub(next, h) }> }"""
    eye = np.eye(16, dtype=np.float32)
    model = parse_model(text, w=eye * 200, u=eye / 1e3)
    feed = random_feed(model, T=3)
    feed["x"][1, 0, 0] = 1000
    session = in_fp16(model)
    assert_near(session.run(None, feed), run_reference(model, feed))
    assert "too large for fp16" in str(session.report)


def test_a_scalar_that_is_both_a_result_and_the_alarm():
    model = wrapped(parse_model("(float[16] x) => (y) { y = MatMul(x, w) }", w=(16,)), "If")
    session = in_fp16(model)
    for feed in with_flags(model, random_feed(model)):
        assert_runs_like(session, model, feed, np.float16)


def test_an_overflow_in_a_value_of_unknown_rank():
    text = """(float[] x) => (float[] y) {
        p = MatMul(x, w)  r = Relu(p)  h = MatMul(r, u)  y = Tanh(h) }"""
    eye = np.eye(16, dtype=np.float32)
    model = wrapped(parse_model(text, w=eye * 200, u=eye / 1e3), "If")
    session = in_fp16(model)
    for feed in with_flags(model, {"x": np.linspace(1, 1000, 16, dtype=np.float32)[None]}):
        assert_near(session.run(None, feed), run_reference(model, feed))
    assert "too large for fp16" in str(session.report)


def test_a_loop_that_waits_for_a_choice_ends_after_an_overflow():
    text = """(float[1,16] x, bool go) => (int64[1] y) { y = Loop("", go, last) <
        body = step (int64 i, bool more, int64[1] old) => (bool again, int64[1] token) {
            p = MatMul(x, w)  q = MatMul(p, u)  token = ArgMax<axis=1, keepdims=0>(q)
            other = Less(token, last)  again = Squeeze(other) }> }"""
    eye = np.eye(16, dtype=np.float32)
    model = parse_model(text, w=eye * 200, u=eye, last=np.array([15]))
    session = in_fp16(model)
    assert not session.report.kept_in_fp32
    feed = {"x": np.linspace(400, 1000, 16, dtype=np.float32)[None], "go": np.array(True)}
    assert session.run(None, feed)[0] == 15


def test_a_loop_that_runs_until_it_converges_stays_in_fp32():
    text = """(float[1,16] x, bool go) => (float[1,16] y) { b = MatMul(x, w)  y = Loop("", go, x) <
        body = step (int64 i, bool more, float[1,16] h) => (bool again, float[1,16] next) {
            p = Gemm<alpha=0.3>(h, w, b)  next = Tanh(p)  d = Sub(next, h)  a = Abs(d)
            worst = ReduceMax<keepdims=0>(a)  again = Greater(worst, tolerance) }> }"""
    model = parse_model(text, w=(16, 16), tolerance=1e-5)
    session = in_fp16(model)
    assert [each.reason for each in session.report.kept_in_fp32] == [
        "Greater needs the digits of its result"
    ] * 2
    assert_runs_like(session, model, random_feed(model) | {"go": np.array(True)})


@pytest.mark.parametrize("cut", [0, 1, 2])
@pytest.mark.parametrize("op_type", WRAPPERS)
def test_digits_and_ranges_are_followed_across_scopes(op_type, cut):
    text = """(float[N,16] x) => (y, z) {
        big = Mul(x, huge)  angle = MatMul(x, w)  y = Sin(angle)  z = MatMul(big, w) }"""
    model = wrapped(parse_model(text, w=(16, 16), huge=1e6), op_type, cut)
    reasons = {each.reason for each in rewrite_model(model, precision="fp16").report.kept_in_fp32}
    assert reasons == {"Sin needs the digits of its result", "its values are too large for fp16"}


@pytest.mark.fake_cuda
def test_the_cuda_provider_runs_regions_inside_and_replays_them():
    for op_type in ("Loop", "Scan", "If"):
        model, replays = wrapped(deep_chain(), op_type), graph_count("replayed")
        session = InferenceSession(model, providers=["CUDAExecutionProvider"])
        with recorded_launches() as launches:
            for feed in with_flags(model, random_feed(model)) * 4:
                session.run(None, feed)
        assert sum("few_rows" in launch.kernel for launch in launches) == 8 * 5
        assert graph_count("replayed") > replays
