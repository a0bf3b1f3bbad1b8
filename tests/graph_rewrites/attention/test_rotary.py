"""Queries and keys are rotated in one launch, however the rotation is spelled."""

import numpy as np
import pytest

from ort_triton import ep
from ort_triton.graph_rewrites import rewrite_model

from support.attention import MERGE, PROJECTIONS, SPLIT, model_of
from support.fused import op_types
from support.graphs import assert_equivalent, ints, random_feed
from support.sessions import assert_kernels_agree, open_session

TOKENS = "float[B,S,32] x, int64[B,S] ids"


def check(model):
    feed = random_feed(model, B=2, S=5)
    feed["ids"] = np.arange(10).reshape(2, 5) % 7
    rewritten = rewrite_model(model).model
    assert op_types(rewritten) == ["FusedMatMul", "FusedElementwise", "FusedAttention"]
    assert_equivalent(rewritten, model, [feed])
    assert_kernels_agree(rewritten, model, [feed])
    session, before = open_session(rewritten), ep.launch_count()
    session.run(None, feed)
    assert ep.launch_count() - before == 3


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("turned", [8, 4])
def test_the_op_with_positions(turned, interleaved):
    op = f"RotaryEmbedding<interleaved={interleaved}, rotary_embedding_dim={turned}, num_heads=4>"
    body = f"""{PROJECTIONS} {SPLIT}  a = {op}(q, cos, sin, ids)  b = {op}(k, cos, sin, ids)
        o = Attention(a, b, v)  {MERGE}"""
    check(model_of(body, inputs=TOKENS, cos=(7, turned // 2), sin=(7, turned // 2)))


def test_a_position_outside_the_tables_gives_nan():
    inputs = "float[1,1,4,8] x, int64[1,4] ids"
    body = "y = RotaryEmbedding(x, cos, sin, ids)"
    model = model_of(body, inputs=inputs, outputs="y", opset=23, cos=(7, 4), sin=(7, 4))
    feed = random_feed(model) | {"ids": ints(6, 7, -1, 0)[None]}
    (y,) = open_session(rewrite_model(model).model).run(None, feed)
    assert np.isnan(y[0, 0]).sum(axis=1).tolist() == [0, 8, 8, 0]


@pytest.mark.parametrize("interleaved", [0, 1])
def test_the_op_in_three_dimensions_with_shared_heads(interleaved):
    body = f"""{PROJECTIONS}
        a = RotaryEmbedding<interleaved={interleaved}, num_heads=4>(q1, cos, sin)
        b = RotaryEmbedding<interleaved={interleaved}, num_heads=2>(k1, cos, sin)
        y = Attention<q_num_heads=4, kv_num_heads=2>(a, b, v1)"""
    inputs = f"{TOKENS}, float[B,S,4] cos, float[B,S,4] sin"
    check(model_of(body, inputs=inputs, wk=(32, 16), wv=(32, 16), bv=(16,)))


def test_halves_that_are_sliced_and_joined():
    rotate = """{0}a = Slice({0}, start, half, any)  {0}b = Slice({0}, half, stop, any)
        {0}n = Neg({0}b)  {0}j = Concat<axis=3>({0}n, {0}a)
        {0}c = Mul({0}, cos)  {0}s = Mul({0}j, sin)  {0}r = Add({0}c, {0}s)"""
    body = f"""{PROJECTIONS} {SPLIT} {rotate.format("q")} {rotate.format("k")}
        o = Attention(qr, kr, v)  {MERGE}"""
    inputs = f"{TOKENS}, float[S,8] cos, float[S,8] sin"
    check(model_of(body, inputs=inputs, start=ints(0), half=ints(4), stop=ints(8)))


@pytest.mark.parametrize(
    "size, half, reason", [("D", 4, "heads of a known size"), (8, "H", "not known to fit")]
)
def test_open_sizes_are_left_with_a_reason(size, half, reason):
    inputs = f"float[B,4,S,{size}] x, float[B,S,{half}] cos"
    model = model_of("y = RotaryEmbedding(x, cos, cos)", inputs=inputs, outputs="y", opset=23)
    (entry,) = rewrite_model(model).report.left_alone
    assert reason in entry.reason
