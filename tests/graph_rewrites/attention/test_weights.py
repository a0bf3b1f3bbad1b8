"""Attention takes in integer products, quantisers, and other steps on its probabilities."""

import numpy as np
import pytest

from ort_triton.graph_rewrites import rewrite_model

from support.attention import PRODUCT, layer, model_of
from support.fused import op_types
from support.graphs import assert_equivalent, ints, random_feed, run_reference
from support.sessions import assert_kernels_agree

SOFTMAX = f"{PRODUCT}  p = Softmax<axis=3>(s)"
FOLDED = "f = Reshape({}, rows)  g = Sqrt(f)  w = Reshape(g, whole)"
CONSTANTS = {"gates": (4, 1, 1), "rows": ints(-1, 5, 5), "whole": ints(-1, 4, 5, 5)}
INPUTS = "float[1,5,32] x, int64[1,5] mask"


def weighed(steps):
    used = {name: value for name, value in CONSTANTS.items() if name in steps}
    return layer(f"{SOFTMAX}  {steps}  o = MatMul(w, v)", inputs=INPUTS, **used)


@pytest.mark.parametrize(
    "steps",
    [
        "w = Mul(p, gates)",
        "w = Where(keep, p, one)",
        "a = Sqrt(p)  b = Neg(p)  c = Add(a, b)  w = Mul(c, p)",
        FOLDED.format("p"),
    ],
    ids=["head mask", "weights for masked keys", "branches", "reshaped"],
)
def test_steps_on_the_probabilities(steps):
    model = weighed(steps)
    rewritten, feeds = rewrite_model(model).model, [random_feed(model)]
    assert op_types(rewritten)[-1] == "FusedAttention"
    assert_equivalent(rewritten, model, feeds)
    assert_kernels_agree(rewritten, model, feeds)


def test_an_operand_before_a_reshape_is_left_with_a_reason():
    result = rewrite_model(weighed("a = Max(p, gates)  " + FOLDED.format("a")))
    assert "FusedAttention" not in op_types(result.model)
    assert "its weighted probabilities are reshaped" in str(result.report)


def on_integers(key_zero="zk", **constants):
    return model_of(
        f"""
        raw = MatMulInteger(q, kt, zq, {key_zero})  real = Cast<to=1>(raw)  s = Mul(real, small)
        sq = QuantizeLinear(s, coarse, zq)  sd = DequantizeLinear(sq, coarse, zq)
        masked = Add(sd, bias)  p = Softmax<axis=2>(masked)  pq = QuantizeLinear(p, fine, zk)
        sums = MatMulInteger(pq, v, zk, zq)  y = Cast<to=1>(sums)""",
        inputs="int8[2,9,16] q, uint8[2,16,21] kt, int8[2,21,8] v, float[2,1,21] bias",
        outputs="float[2,9,8] y",
        **{"zq": np.int8(-7), "zk": np.uint8(3), "small": 3e-5, "coarse": 0.037, "fine": 0.0021},
        **constants,
    )


def test_integer_products_keep_every_rounding():
    model = on_integers()
    rng = np.random.default_rng(0)
    feed = random_feed(model)
    feed |= {n: rng.integers(0, 256, feed[n].shape).astype(feed[n].dtype) for n in ("q", "kt", "v")}
    rewritten = rewrite_model(model).model
    assert op_types(rewritten) == ["FusedAttention"]
    (expected,) = run_reference(model, feed)
    np.testing.assert_array_equal(run_reference(rewritten, feed)[0], expected)
    assert_kernels_agree(rewritten, model, [feed])


def test_a_zero_point_for_each_key_is_left_with_a_reason():
    result = rewrite_model(on_integers("points", points=np.ones((2, 1, 21), np.uint8)))
    assert "FusedAttention" not in op_types(result.model)
    assert "a zero point of its products is not one constant" in str(result.report)
