"""Quantised weights are merged and narrowed as floats are."""

import numpy as np
import pytest

from ort_triton import InferenceSession
from ort_triton.graph_rewrites import rewrite_model

from support.blocked_weights import assert_products_read_blocks, blocked, stored
from support.contrib import TYPES, contrib_model, spelled
from support.fp16_cases import assert_near
from support.fused import op_types
from support.graphs import assert_equivalent, ints, random_feed, run_reference
from support.sessions import assert_kernels_agree, launches_of, providers


def model_of(text, weights, element="float", **constants):
    """`name = NBITS(x)` in the text is a product by the weight of that name."""
    for name, options in weights.items():
        call, own = blocked(f"w{name}", dtype=TYPES[element], **options)
        before, _, after = text.partition(f" {name} = NBITS(")
        x, _, after = after.partition(")")
        text, constants = f"{before} {name} = {call.format(x)}{after}", constants | own
    return contrib_model(text, element=element, opset=21, **constants)


ATTENTION = """(float[B,S,32] x) => (float[B,S,16] y) {
    q = NBITS(x)  k = NBITS(x)  v = NBITS(x)  biased = Add(k, b)
    y = ms.MultiHeadAttention<num_heads=2>(q, biased, v)
}"""
SIZES = {"k": 32, "n": 16}


@pytest.mark.parametrize(
    "zeros, points",
    [
        ((None, None, None), ""),
        (("packed", None, "packed"), "uint8"),
        ((None, "float", "packed"), "float32"),
    ],
)
def test_queries_keys_and_values_are_one_product(zeros, points):
    weights = {name: SIZES | {"zero": zero} for name, zero in zip("qkv", zeros, strict=True)}
    result = spelled(model_of(ATTENTION, weights, b=(16,)), kernels=points == "uint8")
    assert op_types(result) == ["FusedMatMul", "FusedAttention"]
    assert_products_read_blocks(result, 1)
    expected = [("float32", 48, 2), ("uint8", 48, 16), *[(points, 48, 2)] * bool(points)]
    assert stored(result) == sorted(expected)


@pytest.mark.parametrize("other", [{"bits": 8}, {"block": 32}])
def test_only_weights_that_are_packed_alike_are_merged(other):
    result = spelled(model_of(ATTENTION, {"q": SIZES, "k": SIZES, "v": SIZES | other}, b=(16,)))
    assert op_types(result) == ["FusedMatMul", "FusedMatMul", "FusedAttention"]


SERVED = """(
    float[B,S,32] x, float[B,1,P,16] keys, float[B,1,P,16] values, int32[B] last, int32 total
) => (float[B,S,32] y, float[B,1,T,16] all_keys, float[B,1,T,16] all_values) {
    q = NBITS(x)  k = NBITS(x)  v = NBITS(x)
    y, all_keys, all_values = ms.GroupQueryAttention<num_heads=2, kv_num_heads=1, do_rotary=1>(
        q, k, v, keys, values, last, total, cos, sin)
}"""


@pytest.mark.parametrize("bits_of_values, products", [(4, 1), (8, 2)])
def test_projections_that_are_rotated_and_cached_are_merged(bits_of_values, products):
    weights = {"q": SIZES | {"n": 32}, "k": SIZES, "v": SIZES | {"bits": bits_of_values}}
    model = model_of(SERVED, weights, cos=(8, 8), sin=(8, 8))
    lengths = {"last": np.int32([4]), "total": np.array(5, np.int32)}
    assert_products_read_blocks(
        result := spelled(model, [random_feed(model, B=1, P=3) | lengths]), products
    )
    assert op_types(result).count("FusedElementwise") == 1  # The tables of the rotation.


GATED = """(REAL[B,S,32] x) => (REAL[B,S,32] y) {
    g = NBITS(x)  u = NBITS(x)  s = Sigmoid(g)  a = Mul(g, s)  h = Mul(a, u)
    d = NBITS(h)  y = Add(d, x)
}"""


def gated(element="float", **options):
    weights = {"g": SIZES | options, "u": SIZES, "d": {"k": 16, "n": 32}}
    return model_of(GATED, weights, element)


def test_a_gate_runs_in_the_epilogue():
    model = gated("float16")
    result = rewrite_model(model)
    assert result.report.fused == {"4-bit MatMul + SiLU + Mul": 1, "4-bit MatMul + residual": 1}
    assert_products_read_blocks(result.model, 2)
    assert_kernels_agree(result.model, model, [feed := random_feed(model)])
    assert launches_of(result.model, feed) == 2


@pytest.mark.parametrize("zero", [None, "float"])
def test_fp16(zero):
    model = gated(zero=zero)
    result = rewrite_model(model, precision="fp16", sample_inputs=random_feed(model))
    assert result.report.notes == ["In fp16: 3 of 3 products, and 100% of the weights."]
    assert_products_read_blocks(result.model, 2)
    assert_equivalent(result.model, model, computed_in=np.float16)


@pytest.mark.parametrize(
    "bits, scale, reason", [(4, 3e5, "too large"), (8, 1e5, "too large"), (8, 2e-3, "too small")]
)
def test_weights_that_do_not_fit_fp16_stay_in_fp32(bits, scale, reason):
    """The scales of the large ones would fit, and so would the weights of the small one."""
    text = "(float[B,32] x) => (float[B,16] y) { y = NBITS(x) }"
    model = model_of(text, {"y": SIZES | {"bits": bits, "scale": scale}})
    result = rewrite_model(model, precision="fp16")
    assert [entry.reason for entry in result.report.kept_in_fp32] == [
        f"its values are {reason} for fp16"
    ]
    assert_equivalent(result.model, model)


def test_a_tied_embedding_is_narrowed_with_its_head():
    text = """(int64[B,S] ids) => (float[B,S,16] y) {
        table = Reshape(wy, rows)  e = ms.GatherBlockQuantized<block_size=16>(table, ids, wy_s)
        n = SimplifiedLayerNormalization<epsilon=1e-5>(e, gain)  y = NBITS(n)
    }"""
    model = model_of(text, {"y": SIZES}, rows=ints(16, 16), gain=(32,))
    result = rewrite_model(model, precision="fp16").model
    assert stored(result) == [("float16", 16, 2), ("uint8", 16, 16)]
    assert_equivalent(result, model, computed_in=np.float16)


@pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")
def test_a_session_recovers_from_an_overflow():
    model = gated()
    session = InferenceSession(model, None, providers(), precision="fp16")
    calm = random_feed(model)
    for feed in (calm, {"x": calm["x"] * 1e3}, calm):
        assert_near(session.run(None, feed), run_reference(model, feed))
    assert "too large for fp16" in str(session.report)
    assert all(label.startswith("4-bit") for label in session.report.fused if "MatMul" in label)
