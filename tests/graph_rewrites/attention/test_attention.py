"""Attention is recognised, and its body gives the original's results."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from ort_triton.graph_rewrites import rewrite_model
from ort_triton.ops.spec.node_format import Config

from support.attention import (
    GUARDED,
    MERGE,
    PADDING,
    POSITIONS,
    PRODUCT,
    PROJECTIONS,
    SPELLINGS,
    SPLIT,
    WEIGH,
    layer,
    model_of,
    padded_feeds,
)
from support.fused import op_types
from support.graphs import assert_equivalent, ints, random_feed, run_reference
from support.sessions import assert_kernels_agree

PLAIN = f"{PRODUCT}  masked = Identity(s)  {WEIGH}"
HEADS = "float[B,4,S,8] q, float[B,4,T,8] k, float[B,4,T,8] v"


def checked(model, feeds=None):
    result = rewrite_model(model)
    assert_equivalent(result.model, model, feeds or padded_feeds(model))
    assert rewrite_model(result.model).model == result.model
    return result


def attention_in(model):
    (node,) = (node for node in model.graph.node if node.op_type == "FusedAttention")
    return node, Config.from_json(node.attribute[0].s.decode()).attributes


def assert_reads_in_place(model):
    """One product on the graph's input, and one node from there to the graph's output."""
    node, _ = attention_in(model)
    (product,) = (other for other in model.graph.node if other.op_type == "FusedMatMul")
    assert (product.input[0], node.input[:3], node.output) == ("x", [*product.output] * 3, ["y"])


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_is_one_product_and_one_attention(name):
    assert_reads_in_place(checked(layer(SPELLINGS[name])).model)


@pytest.mark.parametrize("opset", [9, 10, 11, 13, 18])
def test_old_opsets(opset):
    future = np.triu(np.full((5, 5), -np.inf, np.float32), 1)
    core = f"{PRODUCT}  masked = Add(s, future)  {GUARDED}"
    model = layer(core, inputs="float[B,5,32] x, int64[B,5] mask", opset=opset, future=future)
    rewritten = checked(model, [random_feed(model)]).model
    assert_reads_in_place(rewritten)
    assert attention_in(rewritten)[1]["causal"]


@pytest.mark.parametrize("batch, length", [(1, 1), (1, 5), (3, 1)])
def test_static_axes_of_size_one(batch, length):
    inputs = f"float[{batch},{length},32] x, int64[{batch},{length}] mask"
    model = layer(SPELLINGS["eager"], inputs=inputs)
    assert_reads_in_place(checked(model, [random_feed(model)]).model)


@pytest.mark.parametrize("dtype, to", [(np.float16, 10), (ml_dtypes.bfloat16, 16)])
def test_a_mask_in_half_precision_is_added_with_rounding(dtype, to):
    model = layer(SPELLINGS["eager"], dtype=dtype, lowest=-65504.0)
    rewritten = rewrite_model(model).model
    onnx.checker.check_model(rewritten, full_check=True)
    assert_reads_in_place(rewritten)
    assert attention_in(rewritten)[1]["scores"][-1] == {"op": "Cast", "args": ["step2"], "to": to}
    unmasked = rewrite_model(layer(PLAIN, dtype=dtype)).model
    assert [step["op"] for step in attention_in(unmasked)[1]["scores"]] == ["Mul"]


def test_casts_around_the_softmax():
    core = f"""{PRODUCT}  wide = Cast<to=1>(s)  masked = Where(keep, wide, huge)
        p = Softmax(masked)  narrow = Cast<to=10>(p)  o = MatMul(narrow, v)"""
    assert_reads_in_place(checked(layer(core, dtype=np.float16, huge=np.float32(-1e30))).model)


@pytest.mark.parametrize("name", ["dynamo SDPA", "script SDPA", "arithmetic mask", "causal op"])
def test_conversion_to_fp16(name):
    model = layer(SPELLINGS[name])
    rewritten = rewrite_model(model, precision="fp16").model
    assert len(set(attention_in(rewritten)[0].input[:3])) == 1
    feeds = padded_feeds(model, empty_rows=False)
    assert_equivalent(rewritten, model, feeds, computed_in=np.float16)


PACKINGS = {
    "Split": f"q1, k1, v1 = Split<axis=2, num_outputs=3>(all)  {SPLIT}",
    "Slice": f"""
        q1 = Slice(all, c0, c32, any)  k1 = Slice(all, c32, c64, any)
        v1 = Slice(all, c64, c999, any)  {SPLIT}""",
    "Gather": """
        five = Reshape(all, thirds)  stack = Transpose<perm=[2,0,3,1,4]>(five)
        q = Gather(stack, i0)  k = Gather(stack, i1)  v = Gather(stack, i2)
        kt = Transpose<perm=[0,1,3,2]>(k)""",
    "interleaved": """
        four = Reshape(all, triples)  first = Transpose<perm=[0,2,1,3]>(four)
        q, k, v = Split<axis=3, num_outputs=3>(first)  kt = Transpose<perm=[0,1,3,2]>(k)""",
}


def packed(unpacking):
    bounds = {f"c{number}": ints(number) for number in (0, 32, 64, 999)}
    body = f"all = MatMul(x, w)  {unpacking}  {PLAIN}  {MERGE}"
    shapes = {"thirds": ints(0, 0, 3, 4, 8), "triples": ints(0, 0, 4, 24)}
    return model_of(body, w=(32, 96), **shapes, **bounds)


@pytest.mark.parametrize("name", PACKINGS)
def test_a_packed_projection_is_read_in_place(name):
    assert_reads_in_place(checked(packed(PACKINGS[name])).model)


def test_heads_split_in_another_order():
    body = f"{PROJECTIONS} {SPLIT} {PLAIN} {MERGE}".replace(
        "v2 = Reshape(v1, heads)  v = Transpose<perm=[0,2,1,3]>(v2)",
        "v2 = Reshape(v1, swapped)  v = Transpose<perm=[0,3,1,2]>(v2)",
    )
    assert_reads_in_place(checked(model_of(body, swapped=ints(0, 0, 8, 4))).model)


def test_heads_merged_without_a_transpose():
    body = f"{PROJECTIONS} {SPLIT} {PLAIN}  shape = Shape(x)  y = Reshape(o, shape)"
    assert_reads_in_place(checked(model_of(body)).model)


FOLDED = """
    b = Shape<end=1>(x)  n = Shape<start=1, end=2>(x)  bh = Mul(b, four)
    rows = Concat<axis=0>(bh, n, eight)  square = Concat<axis=0>(bh, n, n)
    apart = Concat<axis=0>(b, four, n, n)  result = Concat<axis=0>(b, four, n, eight)
    q3 = Reshape(q, rows)  k3 = Reshape(k, rows)  v3 = Reshape(v, rows)
    k4 = Transpose<perm=[0,2,1]>(k3)  s = MatMul(q3, k4)  bias = Where(keep, zero, lowest)
    {}  p = Softmax(masked)  o3 = MatMul(p, v3)  o = Reshape(o3, result)"""


@pytest.mark.parametrize(
    "masking",
    [
        "s4 = Reshape(s, apart)  sum = Add(s4, bias)  masked = Reshape(sum, square)",
        "each = Expand(bias, apart)  bias3 = Reshape(each, square)  masked = Add(s, bias3)",
    ],
)
def test_heads_folded_into_the_batch(masking):
    model = layer(FOLDED.format(masking), four=ints(4), eight=ints(8))
    assert_reads_in_place(checked(model).model)
    static = "float[2,5,32] x, int64[2,5] mask"
    model = layer(FOLDED.format(masking), inputs=static, four=ints(4), eight=ints(8))
    assert_reads_in_place(checked(model, [random_feed(model)]).model)


def test_a_folded_bias_may_take_its_sizes_from_another_input():
    """As BLOOM's slopes do. Neither of two multiples of 4 can be broadcast, so they are equal."""
    masking = """
        own = Shape<end=1>(slopes)  each = Mul(own, four)  flat = Concat<axis=0>(each, single, any)
        row = Reshape(slopes, flat)  sloped = Add(s, row)  open = Concat<axis=0>(b, four, n, any)
        s4 = Reshape(sloped, open)  sum = Add(s4, bias)  masked = Reshape(sum, square)"""
    inputs = "float[B,S,32] x, int64[B,S] mask, float[B,4,S] slopes"
    sizes = {"four": ints(4), "eight": ints(8), "single": ints(1)}
    assert_reads_in_place(checked(layer(FOLDED.format(masking), inputs=inputs, **sizes)).model)


def test_one_head_in_three_dimensions():
    body = f"""{PROJECTIONS}  kt = Transpose<perm=[0,2,1]>(k1)
        s = MatMul(q1, kt)  p = Softmax(s)  y = MatMul(p, v1)"""
    assert_reads_in_place(checked(model_of(body)).model)


def test_sequence_first():
    body = f"{PROJECTIONS} {SPLIT} {PLAIN}  o1 = Transpose<perm=[2,0,1,3]>(o)"
    body = body.replace("[0,2,1,3]", "[1,2,0,3]").replace("[0,2,3,1]", "[1,2,3,0]")
    assert_reads_in_place(checked(model_of(f"{body}  y = Reshape(o1, hidden)")).model)


def test_cross_attention_merges_keys_and_values():
    body = f"{PROJECTIONS} {SPLIT} {PLAIN} {MERGE}"
    body = body.replace("(x, wk)", "(memory, wk)").replace("(x, wv)", "(memory, wv)")
    rewritten = checked(model_of(body, inputs="float[B,S,32] x, float[B,T,32] memory")).model
    assert op_types(rewritten) == ["FusedMatMul", "FusedMatMul", "FusedAttention"]


def grouped_queries():
    repeat = """{0}2 = Reshape({0}1, two)  {0}3 = Transpose<perm=[0,2,1,3]>({0}2)
        {0}4 = Unsqueeze({0}3, axis)  {0}5 = Expand({0}4, twice)  {0} = Reshape({0}5, all)"""
    body = f"""{PROJECTIONS}  q2 = Reshape(q1, heads)  q = Transpose<perm=[0,2,1,3]>(q2)
        all = Shape(q)  {repeat.format("k")}  {repeat.format("v")}
        kt = Transpose<perm=[0,1,3,2]>(k)  {PLAIN}  {MERGE}"""
    narrow = {"wk": (32, 16), "wv": (32, 16), "bv": (16,), "two": ints(0, 0, 2, 8)}
    return body, narrow | {"axis": ints(2), "twice": ints(1, 1, 2, 1, 1)}


def test_repeated_heads_are_shared():
    body, constants = grouped_queries()
    assert_reads_in_place(checked(model_of(body, **constants)).model)


def test_nodes_share_a_body_only_if_their_heads_repeat_alike():
    inputs = "float[B,4,S,8] q, float[B,4,S,8] k, float[B,2,S,8] g, float[B,1,S,8] h"
    body = "a = Attention(q, k, k)  b = Attention(a, g, g)  c = Attention(b, h, h)"
    model = model_of(f"{body}  y = Attention(c, g, g)", inputs=inputs, outputs="float[B,4,S,8] y")
    overloads = [node.overload for node in checked(model, [random_feed(model)]).model.graph.node]
    assert overloads == ["body0", "body1", "body2", "body1"]


def test_heads_repeated_in_turn_are_shared():
    body, constants = grouped_queries()
    model = model_of(body, **constants | {"axis": ints(1), "twice": ints(1, 2, 1, 1, 1)})
    assert_reads_in_place(checked(model).model)


def test_one_query_head_is_broadcast_over_repeated_heads():
    body, constants = grouped_queries()
    body = body.replace("raw = MatMul(q,", "q0th = Gather<axis=1>(q, first)  raw = MatMul(q0th,")
    checked(model_of(body, first=ints(0), **constants))


@pytest.mark.parametrize("value_width", [16, 24])
def test_the_op_in_three_dimensions(value_width):
    body = f"{PROJECTIONS}  y = Attention<q_num_heads=4, kv_num_heads=2>(q1, k1, v1)"
    weights = {"wk": (32, 16), "wv": (32, value_width), "bv": (value_width,)}
    model = model_of(body, outputs=f"float[B,S,{2 * value_width}] y", **weights)
    assert_reads_in_place(checked(model).model)


@pytest.mark.parametrize("queries, keys", [(1, 4), (2, 5), (5, 2)])
def test_the_causal_op_aligns_at_the_top_left(queries, keys):
    body = "y = Attention<is_causal=1>(q, k, v)"
    model = model_of(body, inputs=HEADS, outputs="float[B,4,S,8] y")
    feeds = [random_feed(model, S=queries, T=keys)]
    assert op_types(checked(model, feeds).model) == ["FusedAttention"]


def test_heads_that_are_also_outputs_are_kept():
    model = layer(PLAIN, outputs="float[B,S,32] y, float[B,4,S,8] k, float[B,4,S,8] o")
    assert attention_in(checked(model).model)[0].output == ["o", "y"]


def test_attention_on_the_result_of_attention():
    body = f"""kt = Transpose<perm=[0,1,3,2]>(k)  {PLAIN}
        again = MatMul(o, kt)  weights = Softmax(again)  y = MatMul(weights, v)"""
    model = model_of(body, inputs=HEADS, outputs="float[B,4,S,8] y")
    assert op_types(checked(model).model) == ["FusedAttention"] * 2


SQUARE = "n = Shape<start=1, end=2>(x)  nn = Concat<axis=0>(n, n)"
MASKS = {
    "chosen": (f"{POSITIONS}  masked = Where(past, s, never)", True),
    "added": (f"{POSITIONS}  bias = Where(past, zero, lowest)  masked = Add(s, bias)", True),
    "Trilu": (f"{SQUARE}  a = Expand(never, nn)  t = Trilu(a, i1)  masked = Add(s, t)", True),
    "a band": (f"{SQUARE}  a = Expand(never, nn)  t = Trilu(a, i2)  masked = Add(s, t)", False),
    "strict": (f"{POSITIONS}  m = Less(range, rows)  masked = Where(m, s, lowest)", False),
    "reversed": (f"{POSITIONS}  masked = Where(past, never, s)", False),
    "transposed": (f"{POSITIONS}  m = Transpose(past)  masked = Where(m, s, never)", False),
    "gentle": (f"{POSITIONS}  masked = Where(past, s, zero)", False),
    "then capped": (f"{POSITIONS}  m = Where(past, s, never)  masked = Tanh(m)", False),
    "padded": (f"{POSITIONS}  m = And(keep, past)  masked = Where(m, s, never)", True),
    # A row that is all padding weighs the future too.
    "finite, padded": (f"{POSITIONS}  m = And(keep, past)  masked = Where(m, s, lowest)", False),
}


@pytest.mark.parametrize("name", MASKS)
def test_only_a_mask_that_excludes_the_future_is_causal(name):
    masking, is_causal = MASKS[name]
    node, attributes = attention_in(checked(layer(f"{PRODUCT}  {masking}  {GUARDED}")).model)
    assert attributes.get("causal", False) == is_causal
    assert len(node.input) == (3 if is_causal and name != "padded" else 4)


def test_a_mask_of_zeros_is_dropped():
    core = f"""{PRODUCT}  shape = Shape(s)  all = Expand(yes, shape)
        bias = Where(all, zero, lowest)  masked = Add(s, bias)  {WEIGH}"""
    rewritten = checked(layer(core, yes=np.ones((1, 1), bool))).model
    assert op_types(rewritten) == ["FusedMatMul", "FusedAttention"]


def test_a_mask_of_zeros_that_adds_to_the_batch_is_kept():
    body = f"kt = Transpose<perm=[0,1,3,2]>(k)  {PRODUCT}  masked = Add(s, zeros)  {WEIGH}"
    inputs, zeros = HEADS.replace("B", "1"), np.zeros((3, 1, 1, 1), np.float32)
    model = model_of(body, inputs=inputs, outputs="float[3,4,S,8] o", zeros=zeros)
    assert len(attention_in(checked(model).model)[0].input) == 4


def test_a_guard_applies_only_where_the_model_has_one():
    for name, is_finite in (("script SDPA", True), ("unguarded", False)):
        model = layer(SPELLINGS[name])
        (y,) = run_reference(rewrite_model(model).model, padded_feeds(model)[-1])
        assert np.isfinite(y).all() == is_finite


REFUSALS = {
    "probabilities have another reader": (PLAIN, "float[B,S,32] y, float[B,4,S,S] p"),
    "scores have another reader": (PLAIN, "float[B,S,32] y, float[B,4,S,S] raw"),
    "not over the last axis": (PLAIN.replace("axis=3", "axis=2"), None),
    "go to a Hardmax": (PLAIN.replace("o = MatMul(p", "r = Hardmax(p)  o = MatMul(r"), None),
    "have another reader": (SPELLINGS["script SDPA"], "float[B,S,32] y, bool[B,4,S,S] nan"),
    "not a product": (PLAIN.replace("Identity", "Hardmax"), None),
    "scores are reshaped": (
        PLAIN.replace(
            "masked = Identity(s)", "t = Reshape(s, keys)  u = Abs(t)  z = Shape(s)"
        ).replace("p = Softmax", "masked = Reshape(u, z)  p = Softmax"),
        None,
    ),
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_look_alikes_are_left_with_a_reason(reason):
    core, outputs = REFUSALS[reason]
    result = checked(layer(core, outputs=outputs or "float[B,S,32] y"))
    assert "FusedAttention" not in op_types(result.model)
    (entry,) = result.report.unfused_attention or result.report.left_alone
    assert reason in entry.reason


@pytest.mark.parametrize(
    "reason, size, dtype",
    [("wider than 256", 264, np.float32), ("no kernel for float64", 8, np.float64)],
)
def test_what_the_kernel_cannot_take_is_left(reason, size, dtype):
    inputs, outputs = HEADS.replace("8]", f"{size}]"), f"float[B,4,S,{size}] o"
    body = f"kt = Transpose<perm=[0,1,3,2]>(k)  {PLAIN}"
    report = checked(model_of(body, inputs=inputs, outputs=outputs, dtype=dtype)).report
    assert reason in (report.unfused_attention or report.left_alone)[0].reason


def test_a_classifier_is_not_reported_as_attention():
    assert not checked(model_of("s = MatMul(x, wq)  y = Softmax(s)")).report.unfused_attention


def test_heads_are_merged_after_a_mask_with_sizes_of_its_own():
    body = f"""{PROJECTIONS} {SPLIT} {PRODUCT}  masked = Add(s, bias)  {WEIGH}  shape = Shape(x)
        o1 = Transpose<perm=[0,2,1,3]>(o)  y = Reshape(o1, shape)"""
    model = model_of(body, inputs="float[B,S,32] x, float[C,1,R,S] bias")
    feeds = [random_feed(model, B=3, S=4, C=c, R=r) for c, r in ((3, 4), (1, 1))]
    assert_reads_in_place(checked(model, feeds).model)


def test_heads_split_by_the_sizes_of_another_input():
    body = f"""sizes = Shape(mask)  split = Concat<axis=0>(sizes, any, eight)
        merged = Concat<axis=0>(sizes, any)  {PROJECTIONS} {SPLIT} {PADDING} {SPELLINGS["eager"]}
        o1 = Transpose<perm=[0,2,1,3]>(o)  o2 = Reshape(o1, merged)  y = MatMul(o2, wo)"""
    model = model_of(body.replace(", heads)", ", split)"), eight=ints(8), wo=(32, 32))
    rewritten = checked(model).model
    assert "Transpose" not in op_types(rewritten)
    assert op_types(rewritten)[-2:] == ["FusedAttention", "FusedMatMul"]
    assert op_types(rewritten).count("FusedElementwise") == 1  # The mask.


def test_sizes_of_an_unrelated_input_are_not_trusted():
    body = f"""sizes = Shape(other)  split = Concat<axis=0>(sizes, any, eight)
        {PROJECTIONS} {SPLIT} {PLAIN}""".replace(", heads)", ", split)")
    inputs, outputs = "float[B,S,32] x, float[C,T] other", "float[C,H,T,8] o"
    model = model_of(body, inputs=inputs, outputs=outputs, eight=ints(8))
    checked(model, [random_feed(model, B=2, S=6, C=c, T=t) for c, t in ((2, 6), (3, 4), (2, 3))])


WHOLE, PAST = np.ones((3, 3), bool), np.tri(3, dtype=bool)


@pytest.mark.parametrize(
    "steps, constants",
    [
        ("m = Where(c, s, wide)", {"c": WHOLE}),
        ("t = Cast<to=9>(wide)  o = Or(c, t)  m = Where(o, s, never)", {"c": WHOLE}),
        ("a = Where(c, s, wide)  m = Where(c, a, never)", {"c": PAST}),
        ("a = Add(s, deep)  m = Reshape(a, c)", {"c": np.array([1, 3, 3])}),
        ("a = Sub(s, e)  m = Where(c, a, n)", {"c": PAST, "e": 1e6, "n": -1e5}),
        ("a = Mul(s, e)  m = Add(a, c)", {"c": np.float32(~PAST * -7e4), "e": 1e5}),
    ],
    ids=[
        "a branch never taken has the batch",
        "a mask that hides nothing has the batch",
        "only the future has the batch",
        "a bias adds an axis for a while",
        "the past is lower than the mask",
        "the scores outweigh the mask",
    ],
)
def test_what_seems_idle_in_the_scores_still_counts(steps, constants):
    body = f"""
        k = Transpose<perm=[0,2,1]>(x)  s = MatMul(x, k)  {steps}  p = Softmax(m)  y = MatMul(p, x)
    """
    inputs = "float[1,3,8] x, float[4,1,1] wide, float[1,1,3,3] deep"
    model = model_of(body, inputs=inputs, outputs="y", **constants)
    assert_equivalent(rewrite_model(model).model, model)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    "steps, is_fused",
    [
        ("a = Mul(s, scale)  m = Floor(a)", True),
        ("c = Greater(s, one)  m = Where(c, s, large)", True),
        ("a = IsInf(s)  b = Less(s, one)  c = Xor(a, b)  m = Where(c, s, zero)", True),
        ("m = Sin(s)", True),
        ("a = Cast<to=7>(s)  b = Div(a, i2)  m = CastLike(b, s)", False),
    ],
)
def test_scores_may_jump(steps, is_fused, dtype):
    body = f"""
        k = Transpose<perm=[0,2,1]>(x)  s = MatMul(x, k)  {steps}  p = Softmax(m)  y = MatMul(p, x)
    """
    model = model_of(body, inputs="float[2,5,8] x", outputs="y", dtype=dtype, opset=20)
    feeds = [{"x": random_feed(model)["x"].round() / 2}]  # So that the products are exact.
    result = checked(model, feeds).model
    assert ("FusedAttention" in op_types(result)) == is_fused
    assert_kernels_agree(result, model, feeds)


def test_booleans_from_the_scores_are_compared_in_an_old_opset():
    body = """
        k = Transpose(x)  s = MatMul(x, k)  a = Greater(s, one)  c = Equal(a, keep)
        m = Where(c, s, zero)  p = Softmax(m)  y = MatMul(p, x)
    """
    model = model_of(body, inputs="float[5,8] x, bool[5,5] keep", outputs="y", opset=9)
    assert op_types(checked(model, [random_feed(model)]).model) == ["FusedAttention"]
