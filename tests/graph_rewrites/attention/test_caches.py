"""Caches in standard ONNX: a Concat before attention, and the inputs of the Attention op."""

import numpy as np
import onnx
import pytest

from ort_triton.graph_rewrites import rewrite_model

from support.caches import (
    APPEND,
    HEADS,
    LLAMA,
    MERGE,
    PROJECTED,
    RESULTS,
    WEIGHTS,
    exported,
    growing_steps,
)
from support.contrib import reasons, spelled
from support.fused import configs, op_types
from support.graphs import assert_equivalent, ints, random_feed, run_reference

TURNED = "kt = Transpose<perm=[0,1,3,2]>(all_k)"
WIDENED = {
    "qs = Mul(rq, scale)  ks = Mul(kt, scale)": "qs = Cast<to=1>(rq)  ks = Cast<to=1>(kt)",
    "Where(cut, zero, never)": "Where(cut, zero32, never32)",
    "Where(nan, zero, p)": "Where(nan, zero32, p)",
    "o = MatMul(safe, all_v)": "w = Cast<to=1>(all_v)  o32 = MatMul(safe, w)  o = Cast<to=10>(o32)",
}
IN_FP32 = {"zero32": np.float32(0), "never32": np.float32(-np.inf)}


def changed(changes, **options):
    nodes = LLAMA
    for old, new in changes.items():
        assert old in nodes
        nodes = nodes.replace(old, new)
    return exported(nodes, **options)


def has_cache(model):
    return any("cache" in config.attributes for config in configs(model))


FOLDED = {
    "as exported": lambda: exported(),
    "scores in fp32": lambda: changed(WIDENED, element="float16", **IN_FP32),
    "heads repeated by Tile": lambda: changed(
        {"Expand(k5, k_apart)": "Tile(k5, twice)", "k6, k_joined": "k6, merged"},
        twice=ints(1, 1, 2, 1, 1),
        merged=ints(0, 4, -1, 16),
    ),
    "keys turned in three axes": lambda: changed(
        {
            TURNED: """folded = Concat<axis=0>(rest, count, i16)  k7 = Reshape(all_k, folded)
                back = Concat<axis=0>(k_b, i4, i16, count)
                k8 = Transpose<perm=[0,2,1]>(k7)  kt = Reshape(k8, back)"""
        },
        rest=ints(-1),
    ),
}


@pytest.mark.parametrize("case", FOLDED)
def test_rotation_append_and_repeats_are_one_node(case):
    model = FOLDED[case]()
    rewritten = spelled(model, growing_steps(model), kernels=case == "scores in fp32")
    assert op_types(rewritten) == ["FusedAttention"]


def test_an_earlier_reader_of_a_present_moves_behind_the_node():
    reader = {APPEND: f"{APPEND}  less = Neg(k)  z = Add(less, v)"}
    model = changed(reader, results=f"{RESULTS}, REAL[B,2,T,16] z")
    assert op_types(spelled(model, growing_steps(model))) == ["FusedAttention", "FusedElementwise"]


def test_an_epilogue_does_not_wait_for_its_own_present():
    tail = "peak = ReduceMax<keepdims=0>(k)  y0 = Reshape(o1, flat)  y = Add(y0, peak)"
    model = changed({"y = Reshape(o1, flat)": tail})
    assert has_cache(spelled(model, growing_steps(model)))


KEPT = {
    "heads repeated in turn": {"k5 = Unsqueeze(k, i2)": "k5 = Unsqueeze(k, i1)"},
    "scores that read the present": {
        "scores = Add(raw, bias)": "m = ReduceMax(v)  r = Mul(raw, m)  scores = Add(r, bias)"
    },
    "keys changed after the append": {
        TURNED: f"bent = Relu(all_k)  {TURNED.replace('all_k', 'bent')}"
    },
    "queries for the whole batch": {"qs = Mul(rq,": "first = Gather(rq, i0)  qs = Mul(first,"},
    "one present for both": {"MatMul(safe, all_v)": "MatMul(safe, all_k)"},
}


@pytest.mark.parametrize("case", KEPT)
def test_the_concat_stays_where_it_is_not_proven_to_be_the_cache(case):
    model = changed(KEPT[case])
    rewritten = spelled(model, growing_steps(model))
    assert "FusedAttention" in op_types(rewritten)
    assert not has_cache(rewritten)


def test_fp16_leaves_the_cache_in_its_type_and_in_the_node():
    ends = {"q0, k0, v0 = Split<axis=2>(x, widths)": PROJECTED, "y = Res": "z = Res"}
    model = changed(ends | {"flat)": "flat)  y = MatMul(z, u)"}, **WEIGHTS)
    result = rewrite_model(model, precision="fp16")
    assert_equivalent(result.model, model, growing_steps(model), computed_in=np.float16)
    assert op_types(result.model)[-3:] == ["FusedMatMul", "FusedAttention", "FusedMatMul"]
    assert op_types(result.model).count("FusedMatMul") == 2
    assert has_cache(result.model)
    assert len(result.report.kept_in_fp32) == 2


def with_op(call, opset=23, **options):
    return exported(f"{HEADS}  {call}  {MERGE}", opset=opset, ir_version=10, **options)


@pytest.mark.parametrize(
    "call",
    [
        'o, k, v = Attention<is_causal=1>(q, nk, nv, "", pk, pv)',
        "o, k, v = Attention<softcap=2.0>(q, nk, nv, shown, pk, pv)",
        "o, k, v = Attention<is_causal=1>(q, nk, nv, shown, pk, pv)",
        "k = Concat<axis=2>(pk, nk)  v = Concat<axis=2>(pv, nv)  o = Attention(q, k, v, shown)",
    ],
)
def test_the_op_with_a_past(call):
    model = with_op(call)
    assert op_types(spelled(model, growing_steps(model))) == ["FusedAttention"]


def test_a_causal_op_after_a_concat_keeps_its_diagonal():
    model = with_op(f"{APPEND.replace('rnk', 'nk')}  o = Attention<is_causal=1>(q, k, v)")
    assert not has_cache(spelled(model, growing_steps(model)))


@pytest.mark.parametrize("pasts", [', "", pk, pv', ""])
def test_the_op_in_three_axes(pasts):
    nodes = f"""q, nk, nv = Split<axis=2>(x, widths)
        y, k, v = Attention<is_causal=1, q_num_heads=4, kv_num_heads=2>(q, nk, nv {pasts})"""
    model = exported(nodes, opset=23, ir_version=10)
    assert has_cache(spelled(model, growing_steps(model))) == bool(pasts)


@pytest.mark.skipif(
    "left_window_size" not in onnx.defs.get_schema("Attention").attributes,
    reason="this version of ONNX has no windows",
)
def test_the_op_with_a_window():
    model = with_op(
        'o, k, v = Attention<is_causal=1, left_window_size=1>(q, nk, nv, "", pk, pv)', 25
    )
    like, feeds = with_op("o, k, v = Attention(q, nk, nv, shown, pk, pv)"), growing_steps(model)
    for feed in feeds:
        *_, new, total = feed["shown"].shape
        ahead = np.arange(total) - np.c_[total - new : total]
        feed["shown"][:] = (ahead == 0) | (ahead == -1)
    spelled(model, feeds, like=like, kernels=True)


def with_lengths(options):
    call = f'o = Attention{options}(q, pk, pv, "", "", "", lengths)'
    return with_op(call, 24, inputs=", int64[B] lengths", results="REAL[B,S,64] y")


def test_the_op_reads_no_key_past_its_lengths():
    model = with_lengths("")
    feed = random_feed(model, B=3, S=2, P=6) | {"lengths": ints(6, 3, 1)}
    rewritten = spelled(model, [feed])
    (expected,) = run_reference(rewritten, feed)
    feed["pk"][1, :, 3:] = feed["pv"][1, :, 3:] = np.nan
    np.testing.assert_array_equal(run_reference(rewritten, feed)[0], expected)


def test_causal_queries_end_at_the_lengths():
    """Not every version of ONNX Runtime puts the diagonal there, so a mask says where it is."""
    model, lengths = with_lengths("<is_causal=1>"), ints(6, 3, 1)
    like = with_op(
        "o = Attention(q, pk, pv, shown)", inputs=", int64[B] lengths", results="REAL[B,S,64] y"
    )
    shown = np.arange(6) <= (lengths[:, None] - [2, 1])[:, None, :, None]
    feed = random_feed(model, B=3, S=2, P=6) | {"lengths": lengths, "shown": shown}
    spelled(model, [feed], like=like, kernels=True)


def test_a_mask_that_may_end_with_the_lengths_is_left_alone():
    call = 'o = Attention(q, pk, pv, shown, "", "", lengths)'
    model = with_op(call, 24, inputs=", int64[B] lengths", results="REAL[B,S,64] y")
    assert "before its keys" in reasons(model)["Attention"]
