"""Which nodes go to fp16. tests/end_to_end/test_fp16.py has the answers that this protects."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

from ort_triton.graph_rewrites import rewrite_model

from support.graphs import assert_equivalent, ints, parse_model, random_feed
from support.normalising import normalise


def convert(model, feeds=None, **options):
    """The op types that compute in fp16, those that compute in fp32, and the result."""
    result = normalise(model, precision="fp16", **options)
    assert_equivalent(result.model, model, feeds, computed_in=np.float16)
    assert result.model.graph.input == model.graph.input
    graph = ir.from_proto(result.model).graph
    halves = [v for v in graph.initializers.values() if v.dtype == ir.DataType.FLOAT16]
    assert all(np.isfinite(value.const_value.numpy()).all() for value in halves)
    nodes = [node for node in graph if node.op_type != "Cast"]
    half, single = (
        " ".join(node.op_type for node in nodes if node.outputs[0].dtype == dtype)
        for dtype in (ir.DataType.FLOAT16, ir.DataType.FLOAT)
    )
    return half, single, result


def reasons(result):
    return {entry.node: entry.reason for entry in result.report.kept_in_fp32}


def test_products_and_what_flows_between_them():
    text = """(float[N,3,4,4] x) => (r, y) {
        centred = Sub(x, mean)
        c = Conv(centred, w)  n = BatchNormalization(c, g, g, g, v)  r = Relu(n)
        big = Resize(r, , scales)  pooled = GlobalAveragePool(big)
        logits = Conv(pooled, u)  y = Softmax<axis=1>(logits)
    }"""
    weights = {"w": (2, 3, 1, 1), "g": (2,), "v": [1, 2], "u": (5, 2, 1, 1)}
    half, single, result = convert(parse_model(text, mean=0.4, scales=[1, 1, 2, 2], **weights))
    assert (half, single) == ("Conv Relu Resize GlobalAveragePool Conv", "Sub Softmax")
    assert sum(node.op_type == "Cast" for node in result.model.graph.node) == 3
    assert result.report.notes == ["In fp16: 2 of 2 products, and 78% of the weights."]
    assert not result.report.kept_in_fp32


def test_a_model_without_products_is_not_converted():
    text = "(float[3] x) => (y) { a = Mul(x, k)  y = Relu(a) }"
    half, single, result = convert(parse_model(text, k=3.0))
    assert (half, single) == ("", "Mul Relu")
    assert "0 of 0 products" in str(result.report)


def test_batch_norm_is_folded_before_rounding():
    text = "(float[1,1,4] x) => (y) { c = Conv(x, w)  y = BatchNormalization(c, g, o, o, v) }"
    model = parse_model(text, w=[[[1e6]]], g=[1], o=[0], v=[1e12])
    assert convert(model)[:2] == ("Conv", "")


def test_lone_batch_norm_stays_in_fp32():
    text = """(float[1,2,4] x) => (y) {
        c = Conv(x, w)  r = Relu(c)  n = BatchNormalization(r, g, g, g, v)  y = Conv(n, w)
    }"""
    model = parse_model(text, w=(2, 2, 1), g=(2,), v=[1, 2])
    assert convert(model)[:2] == ("Conv Relu Conv", "Mul Add")


@pytest.mark.parametrize(("first", "second"), [(1e6, 1e-6), (1e-7, 1e7)])
def test_weights_outside_the_range_stay_in_fp32_and_are_reported(first, second):
    text = "(float[3,4] x) => (y) { p = MatMul(x, u)  q = MatMul(p, w)  y = Tanh(q) }"
    model = parse_model(text, u=np.eye(4, dtype="f") * first, w=np.eye(4, dtype="f") * second)
    half, single, result = convert(model)
    assert (half, single) == ("", "MatMul MatMul Tanh")
    assert (
        reasons(result)["p"] == f"its values are too {'large' if first > 1 else 'small'} for fp16"
    )


def test_a_tiny_scale_on_a_branch_leaves_the_stream_in_fp16():
    text = """(float[2,4] x) => (y) {
        h = MatMul(x, w)  branch = MatMul(h, w)  faint = Mul(branch, scale)
        total = Add(h, faint)  r = Relu(total)  y = MatMul(r, w)
    }"""
    model = parse_model(text, w=(4, 4), scale=[1e-6] * 4)
    assert convert(model)[:2] == ("MatMul MatMul Relu MatMul", "Mul Add")


@pytest.mark.parametrize("lowest", [-3.4e38, -1e4])
def test_fully_masked_row_keeps_its_weights(lowest):
    text = """(float[2,4] x, bool[2,4] keep) => (y) {
        s = MatMul(x, w)
        k = Cast<to=1>(keep)  drop = Sub(one, k)  mask = Mul(drop, lowest)
        masked = Add(s, mask)  p = Softmax(masked)
        y = MatMul(p, w)
    }"""
    model = parse_model(text, w=(4, 4), one=1.0, lowest=lowest)
    feed = random_feed(model) | {"keep": np.array([[1, 1, 0, 1], [0, 0, 0, 0]], bool)}
    assert convert(model, [feed])[:2] == ("MatMul Sub MatMul", "Mul Add Softmax")


def test_second_rewrite_does_not_narrow_a_mask_that_fusion_hid():
    text = """(float[2,3] x, bool[2,3] keep) => (y) {
        mask = Where(keep, zero, lowest)  masked = Add(x, mask)  y = Softmax(masked)
    }"""
    model = parse_model(text, zero=0.0, lowest=-3.4e38)
    once = rewrite_model(model, precision="fp16").model
    twice = rewrite_model(once, precision="fp16")
    assert twice.model.graph.node == once.graph.node
    assert list(reasons(twice).values()) == ["it is already fused"]
    feed = random_feed(model) | {"keep": np.zeros((2, 3), bool)}
    assert_equivalent(twice.model, model, [feed])


def test_variance_and_epsilon_stay_in_fp32():
    text = """(float[2,4] x) => (y) {
        h = MatMul(x, w)
        squares = Mul(h, h)  variance = ReduceMean(squares, last)  safe = Add(variance, epsilon)
        deviation = Sqrt(safe)  n = Div(h, deviation)  y = MatMul(n, w)
    }"""
    model = parse_model(text, last=ints(-1), epsilon=1e-12, w=(4, 4))
    feed = {"x": np.float32([[0, 0, 0, 0], [900, -700, 3, 1]])}
    assert convert(model, [feed])[:2] == ("MatMul MatMul", "Mul ReduceMean Add Sqrt Div")


def test_positions_keep_their_digits_until_they_are_a_wave():
    text = """(int64[4] at, float[2,4] x) => (y) {
        real = Cast<to=1>(at)  angle = Mul(real, speed)  wave = Sin(angle)
        h = MatMul(x, w)  turned = Mul(h, wave)  y = MatMul(turned, w)
    }"""
    model = parse_model(text, speed=0.77, w=(4, 4))
    feed = random_feed(model) | {"at": ints(3, 4097, 70001, 9)}
    assert convert(model, [feed])[:2] == ("MatMul Mul MatMul", "Mul Sin")


def test_a_bucket_is_computed_in_fp32_until_it_is_an_integer():
    text = """(int64[2000] distance) => (y) {
        real = Cast<to=1>(distance)  log = Log(real)  scaled = Mul(log, per_octave)
        bucket = Cast<to=7>(scaled)  row = Gather(table, bucket)  y = MatMul(row, w)
    }"""
    model = parse_model(text, per_octave=2.886, table=(32, 4), w=(4, 4))
    assert convert(model, [{"distance": np.arange(1, 2001)}])[:2] == ("Gather MatMul", "Log Mul")


TWO_LAYERS = "h = MatMul(x, w)  r = Relu(h)  z = MatMul(r, w)"


@pytest.mark.parametrize(
    ("ending", "kept"),
    [
        ("y = ArgMax(z)", {}),
        ("p = Softmax(z)  y = Log(p)", {}),
        ("y = Sin(z)", {}),
        ("y = Sin(h)", {"h": "Sin"}),
        ("y = Det(r)", {"h": "Det"}),
        ("s = Sin(h)  q = Mul(s, s)  y = Add(h, q)", {}),
        ("p = Softmax(z)  q = MatMul(p, w)  a = Abs(q)  y = Sqrt(a)", {"q": "Sqrt"}),
        ("a = CumSum(z, axis)  y = Sin(a)", {"h": "CumSum", "z": "CumSum"}),
        ("a = Atan(z)  y = MatMul(a, w)", {"h": "Atan", "z": "Atan"}),
        (
            "a = Abs(z)  n = ReduceSum<keepdims=0>(a)  y = Range(k, n, k)",
            {"h": "Range", "z": "Range"},
        ),
    ],
)
def test_how_far_back_a_reader_keeps_products_in_fp32(ending, kept):
    text = f"(float[4,4] x) => (y) {{ {TWO_LAYERS}  {ending} }}"
    result = convert(parse_model(text, w=(4, 4), k=0.5, axis=np.int64(0)))[2]
    assert reasons(result) == {k: f"{op} needs the digits of its result" for k, op in kept.items()}


@pytest.mark.parametrize(
    ("ending", "named", "kept"),
    [("Round", [], ""), ("Neg", ["scores"], "scores mixed"), ("Neg", ["mixed"], "mixed scores")],
)
def test_the_products_of_attention_have_one_type(ending, named, kept):
    text = f"""(float[1,4,8] x) => (y) {{
        h = MatMul(x, w)  keys = Transpose<perm=[0,2,1]>(h)  scores = MatMul(h, keys)
        p = Softmax(scores)  mixed = MatMul(p, h)  out = MatMul(mixed, w)  y = {ending}(out)
    }}"""
    result = rewrite_model(parse_model(text, w=(8, 8)), precision="fp16", keep_fp32=named)
    assert result.report.fused["Attention"] == 1
    assert list(reasons(result)) == kept.split()


def test_a_bound_that_is_never_reached_affects_only_its_node():
    text = "(float[2,4] x) => (y) { h = MatMul(x, w)  c = Clip(h, low, high)  y = MatMul(c, w) }"
    assert convert(parse_model(text, w=(4, 4), low=0.0, high=3e38))[:2] == ("MatMul MatMul", "Clip")


def test_unknown_ops_are_reported():
    text = """(float[4,4] x, bool flag) => (float[4,4] y) {
        h = MatMul(x, w)  r = Relu(h)  p = MatMul(r, w)
        z = If(flag) <
            then_branch = yes () => (float[4,4] t) { t = MatMul(p, w) },
            else_branch = no () => (float[4,4] e) { e = Neg(p) }
        >
        g = com.microsoft.Inverse(z)  y = MatMul(g, w)
    }"""
    model = parse_model(text, w=(4, 4), domains=["com.microsoft"])
    feeds = [random_feed(model) | {"flag": np.array(flag)} for flag in (True, False)]
    half, _, result = convert(model, feeds)
    assert half == "MatMul Relu MatMul MatMul"
    assert reasons(result) == {
        "g": "nothing is known of ops from com.microsoft",
    }
    assert "Kept in fp32:" in str(result.report)
    assert "4 of 4 products" in str(result.report)


def test_integer_products_keep_their_scales_in_fp32():
    text = """(float[2,4] x) => (y) {
        xq = QuantizeLinear(x, scale)  xd = DequantizeLinear(xq, scale)
        wd = DequantizeLinear(wq, scale)  wt = Transpose(wd)
        h = MatMul(xd, wt)  r = Relu(h)
        rq = QuantizeLinear(r, scale)  rd = DequantizeLinear(rq, scale)  y = MatMul(rd, wt)
    }"""
    model = parse_model(text, scale=0.02, wq=np.arange(16, dtype=np.int8).reshape(4, 4))
    assert convert(model)[:2] == ("", "Mul Add Mul Add")


def test_the_models_own_casts_are_merged():
    text = """(float16[2,4] x) => (y) {
        wide = Cast<to=1>(x)  p = MatMul(wide, w)  y = Cast<to=10>(p)
    }"""
    result = convert(parse_model(text, w=(4, 4)))[2]
    assert [node.op_type for node in result.model.graph.node] == ["MatMul"]


def three_layers():
    text = """(float[N,4] x) => (y) {
        ["block.0/in"] a = MatMul(x, w)  ["block.0/out"] b = MatMul(a, w)  y = MatMul(b, w)
    }"""
    return parse_model(text, w=(4, 4))


@pytest.mark.parametrize(
    ("names", "kept"),
    [
        ("block.0/out", ["block.0/out"]),
        (["y"], ["y"]),
        (["block.0/*"], ["block.0/in", "block.0/out"]),
    ],
)
def test_named_nodes_stay_in_fp32(names, kept):
    _, single, result = convert(three_layers(), keep_fp32=names)
    assert single.split() == ["MatMul"] * len(kept)
    assert reasons(result) == dict.fromkeys(kept, "it was named")


def test_a_name_follows_a_gemm_that_becomes_a_matmul():
    text = """(float[2,3,4] x) => (y) {
        rows = Reshape(x, flat)  ["dense"] h = Gemm(rows, w, b)  y = Reshape(h, whole)
    }"""
    model = parse_model(text, flat=ints(-1, 4), whole=ints(2, 3, 4), w=(4, 4), b=(4,))
    assert convert(model, keep_fp32=["dense"])[:2] == ("", "MatMul Add")


@pytest.mark.parametrize(("size", "reason"), [(1e5, "too large"), (1e-7, "too small")])
def test_samples_show_what_does_not_fit(size, reason):
    text = """(float[N,4] x) => (y) {
        h = MatMul(x, w)  n = LayerNormalization<epsilon=1e-30>(h, g)  y = MatMul(n, w)
    }"""
    model = parse_model(text, w=(4, 4), g=[1] * 4)
    sample = {"x": random_feed(model)["x"] * np.float32(size)}
    empty = random_feed(model, N=0)
    half, _, result = convert(model, [sample], sample_inputs=[empty, sample])
    assert half == "MatMul"
    assert reasons(result) == {"h": f"its values are {reason} for fp16"}


def test_samples_that_fit_change_nothing():
    model = three_layers()
    plain = rewrite_model(model, precision="fp16").model
    assert rewrite_model(model, precision="fp16", sample_inputs=random_feed(model)).model == plain


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"keep_fp32": ["blok"]}, ValueError, "'blok', which is the name of no node"),
        ({"sample_inputs": {"z": np.ones(4, "f")}}, ValueError, "sample_inputs: .*'x'"),
        ({"sample_inputs": [np.ones(4, "f")]}, TypeError, "must map input names to arrays"),
        ({"keep_fp32": "y", "precision": None}, ValueError, "need precision='fp16'"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        rewrite_model(three_layers(), **{"precision": "fp16"} | options)


def test_a_moved_batch_axis_before_a_product_opens_with_all_optimisations():
    """ONNX Runtime's CPU provider crashes on the plain spelling in fp16."""
    text = (
        "(float[T,1,8] x, float[T,F] a) => (y) { t = Transpose<perm=[1,2,0]>(x)  y = MatMul(t, a) }"
    )
    model = parse_model(text)
    rewritten = rewrite_model(model, precision="fp16").model
    body = rewritten.functions[-1]
    assert [node.op_type for node in body.node][:3] == ["Transpose", "Sum", "MatMul"]
    onnx.checker.check_model(rewritten)
    session = ort.InferenceSession(rewritten.SerializeToString(), None, ["CPUExecutionProvider"])
    assert session.run(None, random_feed(model))[0].shape == (1, 8, 2)
