"""What the rewriter writes for attention is what the kernel reads."""

import numpy as np
import pytest

import ort_triton

from support.attention import PRODUCT, SPELLINGS, WEIGH, layer, model_of, padded_feeds
from support.fused import configs, op_types
from support.graphs import assert_equivalent, ints, random_feed
from support.sessions import assert_kernels_agree

OTHERS = {
    "grouped heads, sequence first": """
        t = Transpose<perm=[1,0,2]>(x)  q = MatMul(t, wq)  k = MatMul(t, a)  v = MatMul(t, b)
        o = Attention<q_num_heads=4, kv_num_heads=2>(q, k, v)  y = Transpose<perm=[1,0,2]>(o)""",
    "one head, with a mask seen through a view": """
        q = MatMul(x, wq)  k = Transpose<perm=[0,2,1]>(x)  s = MatMul(q, k)
        keep = Cast<to=9>(mask)  wide = Unsqueeze(keep, axis)  masked = Where(wide, s, lowest)
        p = Softmax(masked)  y = MatMul(p, x)""",
}


def assert_kernels_give_the_original(model):
    rewritten = ort_triton.rewrite_model(model).model
    assert "FusedAttention" in op_types(rewritten)
    assert_kernels_agree(rewritten, model, padded_feeds(model)[1:])


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling(name):
    assert_kernels_give_the_original(layer(SPELLINGS[name]))


@pytest.mark.parametrize("name", OTHERS)
def test_other_arrangements(name):
    constants = {"a": (32, 16), "b": (32, 16), "axis": np.array([1])}
    assert_kernels_give_the_original(model_of(OTHERS[name], **constants))


def assert_fused_into(model, *nodes):
    rewritten, feeds = ort_triton.rewrite_model(model).model, [random_feed(model, B=4)]
    assert op_types(rewritten) == [f"Fused{name}" for name in nodes]
    assert_equivalent(rewritten, model, feeds)
    assert_kernels_agree(rewritten, model, feeds)
    return rewritten


def test_each_window_has_a_mask_of_its_own():
    core = f"""{PRODUCT}  placed = Add(s, table)  apart = Reshape(placed, windows)
        shifted = Add(apart, seams)  masked = Reshape(shifted, together)  {WEIGH}"""
    shapes = {"windows": ints(-1, 2, 4, 5, 5), "together": ints(-1, 4, 5, 5)}
    inputs = "float[B,5,32] x, int64[B,5] mask"
    model = layer(core, inputs=inputs, table=(4, 5, 5), seams=(2, 1, 5, 5), **shapes)
    assert_fused_into(model, "MatMul", "Attention")


def test_relative_terms_are_gathered_as_they_are_loaded():
    core = f"""{PRODUCT}  a = MatMul(q, wa)  b = MatMul(k, wb)  all = Expand(distances, scores)
        ahead = GatherElements<axis=3>(a, all)  back = GatherElements<axis=3>(b, all)
        turned = Transpose<perm=[0,1,3,2]>(back)  both = Add(ahead, turned)
        masked = Add(s, both)  {WEIGH}"""
    distances = np.subtract.outer(range(5), range(5)).clip(-3, 3) + 3
    constants = {"wa": (4, 8, 7), "wb": (4, 8, 7), "scores": ints(4, 4, 5, 5)}
    inputs = "float[4,5,32] x, int64[4,5] mask"
    model = layer(core, inputs=inputs, distances=distances, **constants)
    rewritten = assert_fused_into(model, "MatMul", "MatMul", "MatMul", "Attention")
    assert not configs(rewritten)[-1].input_views  # The terms stay in rows, as they are gathered.


def test_values_that_are_cast_to_fp32_are_read_in_fp16():
    core = f"""{PRODUCT}  wide = Cast<to=1>(s)  p = Softmax(wide)  values = Cast<to=1>(v)
        mean = MatMul(p, values)  o = Cast<to=10>(mean)"""
    model = layer(core, inputs="float[B,5,32] x, int64[B,5] mask", dtype=np.float16)
    product, attention = assert_fused_into(model, "MatMul", "Attention").graph.node
    assert attention.input == [*product.output] * 3
