"""What the rewriter writes for attention is what the kernel reads."""

import numpy as np
import pytest

import ort_triton

from support.attention import SPELLINGS, layer, model_of, padded_feeds
from support.fused import op_types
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
