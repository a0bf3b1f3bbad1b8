"""Masks give the original's answer for any scores and any shapes, in bodies and in kernels."""

import re

import numpy as np
import pytest

from ort_triton import rewrite_model

from support.fused import configs, op_types
from support.graphs import assert_equivalent, ints, parse_model, random_feed
from support.sessions import assert_kernels_agree

LENGTH = 136
"""More than any block of keys or queries."""
PAST = np.tri(LENGTH, dtype=bool)
LOWEST = float(np.finfo(np.float32).min)
ADDED, CHOSEN = "t = Add(s, m)", "t = Where(past, s, fill)"
WEIGH = "p = Softmax(t)  y = MatMul(p, v)"
GUARDED = "p = Softmax(t)  n = IsNaN(p)  g = Where(n, zero, p)  y = MatMul(g, v)"


def model_of(body, fill=-np.inf, *, more="", dtype=np.float32, sizes=(LENGTH,) * 3):
    """One head. `m` is a causal mask of `fill`, and `s` the scaled product."""
    kind = "float16" if dtype == np.float16 else "float"
    inputs = ", ".join(f"{kind}[1,1,{n},4] {name}" for name, n in zip("qkv", sizes, strict=True))
    if "Attention" not in body:
        body = f"kt = Transpose<perm=[0,1,3,2]>(k)  r = MatMul(q, kt)  s = Mul(r, half)  {body}"
    constants = {"m": np.where(PAST, 0, fill).astype(dtype), "past": PAST, "fill": fill}
    constants |= {"zero": 0.0, "half": 0.5, "four": 4.0, "large": 2.0**15, "one": np.int64(1)}
    used = {name: value for name, value in constants.items() if name in re.findall(r"\w+", body)}
    text = f"({inputs}{more}) => ({kind}[?,?,?,4] y) {{ {body} }}"
    return parse_model(text, opset=23, ir_version=10, dtype=dtype, **used)


def check(model, feeds, computed_in=None, **options):
    """The attributes of its fused attention."""
    rewritten = rewrite_model(model, **options).model
    assert "Softmax" not in op_types(rewritten) and "Attention" not in op_types(rewritten)
    assert_equivalent(rewritten, model, feeds, computed_in=computed_in)
    assert_kernels_agree(rewritten, model, feeds, computed_in)
    fused = [node.op_type for node in rewritten.graph.node if node.domain]
    return configs(rewritten)[fused.index("FusedAttention")].attributes


def rivalling(model, score, keys=(3, LENGTH - 1)):
    """An ordinary feed, and some with every score at -`score` but one, which is at +`score`."""
    ordinary = random_feed(model)
    feeds, size = [ordinary], 2.0 ** (np.log2(score) // 2)
    for key in keys:
        k = np.full_like(ordinary["k"], -score / size / 2)
        k[..., key, :] *= -1
        feeds.append(ordinary | {"q": np.full_like(ordinary["q"], size), "k": k})
    return feeds


@pytest.mark.parametrize("masking", [ADDED, CHOSEN], ids=["Add", "Where"])
@pytest.mark.parametrize("fill, score", [(-1e4, 2.0**14), (-65504.0, 2.0**17), (-1e9, 2.0**30)])
def test_scores_outweigh_a_finite_fill(masking, fill, score):
    model = model_of(f"{masking}  {WEIGH}", fill)
    attributes = check(model, rivalling(model, score))
    assert attributes["causal"] and attributes["future"]


def test_scores_outweigh_the_lowest_float():
    model = model_of(f"u = Mul(s, four)  t = Add(u, m)  {WEIGH}", LOWEST)
    assert check(model, rivalling(model, 0.75 * 2.0**126))["causal"]


def test_a_scale_lifts_ordinary_products_over_the_fill():
    model = model_of(f"a = Relu(s)  u = Mul(a, large)  t = Add(u, m)  {WEIGH}", -65504.0)
    assert check(model, rivalling(model, 4.0)[1:])["causal"]


@pytest.mark.parametrize("masking", [ADDED, CHOSEN], ids=["Add", "Where"])
def test_a_file_in_fp16(masking):
    model = model_of(f"{masking}  {WEIGH}", -1e4, dtype=np.float16)
    assert check(model, rivalling(model, 2.0**14))["causal"]


@pytest.mark.parametrize("fill", [-65504.0, LOWEST])
def test_a_file_converted_to_fp16(fill):
    model = model_of(f"{ADDED}  {WEIGH}", fill)
    assert check(model, rivalling(model, 2.0**17), np.float16, precision="fp16")["causal"]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_the_op_adds_a_finite_mask(dtype):
    model = model_of("y = Attention<scale=0.5>(q, k, v, m)", -65504.0, dtype=dtype)
    assert check(model, rivalling(model, 40960.0))["causal"]


def test_a_score_that_does_not_follow_the_product_reads_its_mask():
    model = model_of(f"u = Mul(s, s)  t = Add(u, m)  {WEIGH}", -1e4)
    assert "causal" not in check(model, rivalling(model, 64.0)[1:])


PADDED = {
    "one mask": "both = And(past, keep)  b = Where(both, zero, fill)  t = Add(s, b)",
    "two masks": "b = Where(keep, zero, fill)  u = Add(s, m)  t = Add(u, b)",
    "their sum": "b = Where(keep, zero, fill)  u = Add(m, b)  t = Add(s, u)",
    "chosen": "u = Add(s, m)  t = Where(keep, u, fill)",
}


@pytest.mark.parametrize("name", PADDED)
@pytest.mark.parametrize("fill", [-1e9, LOWEST, -np.inf])
def test_rows_that_padding_hides_whole(name, fill):
    model = model_of(f"{PADDED[name]}  {GUARDED}", fill, more=f", bool[{LENGTH}] keep")
    feed = random_feed(model) | {"keep": np.arange(LENGTH) >= 40}
    assert check(model, [feed]).get("causal", False) == (fill == -np.inf)


@pytest.mark.parametrize("fill", [LOWEST, -np.inf])
def test_the_op_gives_zeros_for_rows_that_padding_hides_whole(fill):
    body = "both = And(past, keep)  b = Where(both, zero, fill)  y = Attention(q, k, v, b)"
    model = model_of(body, fill, more=f", bool[{LENGTH}] keep")
    feed = random_feed(model) | {"keep": np.arange(LENGTH) >= 40}
    assert check(model, [feed, spoiled(feed, "q", 2, np.nan)])["causal"]


def spoiled(feed, name, row, value):
    array = feed[name].copy()
    array[..., row, 1] = value
    return feed | {name: array}


SPELLINGS = {
    "Add": f"{ADDED}  {WEIGH}",
    "Where": f"{CHOSEN}  {WEIGH}",
    "guarded": f"{ADDED}  {GUARDED}",
    "causal op": "y = Attention<is_causal=1>(q, k, v)",
    "masked op": "y = Attention(q, k, v, past)",
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_nan_and_infinity_in_the_future_reach_the_past(name):
    model = model_of(SPELLINGS[name])
    feed = random_feed(model)
    feeds = [spoiled(feed, factor, -1, x) for factor in "kv" for x in (np.nan, np.inf)]
    assert check(model, feeds)["causal"]


def test_nan_in_the_future_of_a_bias_reaches_the_past():
    more = f", float[1,1,{LENGTH},{LENGTH}] bias"
    model = model_of(f"u = Add(s, bias)  t = Add(u, m)  {WEIGH}", more=more)
    feed = random_feed(model)
    feed["bias"][..., 0, -1], feed["bias"][..., 40, -1] = np.nan, np.inf
    assert check(model, [feed])["causal"]


def test_a_guard_does_not_hide_nan_among_the_values():
    model = model_of(f"t = Where(keep, s, fill)  {GUARDED}", more=", bool[20] keep", sizes=[20] * 3)
    feed = spoiled(random_feed(model), "v", 17, np.nan)
    check(model, [spoiled(feed, "q", 2, np.nan), feed | {"keep": np.zeros(20, bool)}])


@pytest.mark.parametrize("queries", ["Q", 1])
def test_a_mask_broadcasts_any_axis(queries):
    more = ", float[B,H,R,C] bias"
    model = model_of(f"t = Add(s, bias)  {WEIGH}", more=more, sizes=(queries, "K", "V"))
    sizes = [
        {"Q": 1, "K": 3, "V": 3, "B": 1, "H": 1, "R": 40, "C": 3},
        {"Q": 3, "K": 1, "V": 40, "B": 1, "H": 1, "R": 1, "C": 40},
        {"Q": 1, "K": 1, "V": 5, "B": 2, "H": 3, "R": 4, "C": 5},
        {"Q": 3, "K": 5, "V": 5, "B": 2, "H": 1, "R": 1, "C": 1},
    ]
    check(model, [random_feed(model, **each) for each in sizes])


def test_a_causal_mask_is_broadcast_with_its_scores():
    body = f"""both = Shape<start=2>(s)  all = Expand(fill, both)  future = Trilu(all, one)
        u = Add(s, future)  t = Add(u, bias)  {WEIGH}"""
    model = model_of(body, more=", float[R,C] bias", sizes="QKV")
    sizes = [
        {"Q": 1, "K": 70, "V": 70, "R": LENGTH, "C": 70},
        {"Q": 3, "K": 1, "V": 40, "R": 3, "C": 40},
    ]
    assert check(model, [random_feed(model, **each) for each in sizes])["causal"]


def test_what_follows_sees_the_broadcast_shape():
    text = """(float[1,2,Q,4] q, float[B,2,K,4] k, float[C,2,K,4] v, float[R,K] m) => (y, size) {
        kt = Transpose<perm=[0,1,3,2]>(k)  s = MatMul(q, kt)  t = Add(s, m)  p = Softmax(t)
        o = MatMul(p, v)  h = Transpose<perm=[0,2,1,3]>(o)  r = Reshape(h, merged)
        y = MatMul(r, w)  size = Shape(r)
    }"""
    model = parse_model(text, merged=ints(0, 0, 8), w=(8, 3))
    feeds = [random_feed(model, Q=1, B=b, C=c, K=5, R=3) for b, c in ((1, 2), (2, 1))]
    assert [step["op"] for step in check(model, feeds)["epilogue"]] == ["Transpose", "Reshape"]


def test_scales_beyond_fp32_are_not_multiplied_together():
    model = model_of(f"a = Mul(s, fill)  t = Mul(a, fill)  {WEIGH}", 2.0**70, sizes=[5] * 3)
    feed = random_feed(model)
    check(model, [feed | {name: feed[name] * np.float32(2.0**-60) for name in "qk"}])
