"""GroupQueryAttention against ONNX Runtime's CPU kernel."""

import numpy as np
import onnx
import pytest
from onnxruntime.capi._pybind_state import get_all_operator_schema

from ort_triton.graph_rewrites import rewrite_model

from support.caches import (
    PROJECTED,
    TABLE_ROWS,
    WEIGHTS,
    grouped_queries,
    served_decoder,
    step,
    steps,
    tables,
)
from support.contrib import reasons, spelled
from support.fused import configs, op_types
from support.graphs import assert_equivalent, assert_outputs_agree, ints, run_reference
from support.sessions import assert_kernels_agree

ROTARY = ", do_rotary=1", ", cos, sin"
APART = {
    "nodes": "q, nk, nv = Split<axis=2>(x, widths)",
    "factors": "q, nk, nv",
    "widths": ints(64, 32, 32),
}
CASES = {
    "packed": lambda: grouped_queries(),
    "apart": lambda: grouped_queries(*ROTARY, **APART),
    "halves": lambda: grouped_queries(*ROTARY, element="float16"),
    "interleaved": lambda: grouped_queries(", do_rotary=1, rotary_interleaved=1", ROTARY[1]),
    "unused tables": lambda: grouped_queries("", ROTARY[1]),
    "window": lambda: grouped_queries(", local_window_size=2"),
    "window of one": lambda: grouped_queries(", local_window_size=1"),
    "cap and scale": lambda: grouped_queries(", softcap=1.5, scale=0.4"),
    "bias": lambda: grouped_queries(", softcap=3.0", ', "", "", "", b', ", REAL[B,1,S,T] b"),
    "oldest opset": lambda: grouped_queries(*ROTARY, opset=12),
    "presents unread": lambda: grouped_queries(results="REAL[B,S,64] y"),
}


def attention_of(model):
    (found,) = (each.attributes for each in configs(model) if "scores" in each.attributes)
    return found


@pytest.mark.parametrize("case", CASES)
def test_one_node_does_it_all(case):
    model = CASES[case]()
    # Versions of ONNX Runtime disagree on the window of a query that is padding.
    feeds = steps(model, padding=0 if "window" in case else 2)
    rewritten = spelled(model, feeds, kernels=case in ("halves", "bias", "window"))
    assert attention_of(rewritten).keys() >= {"cache", "lengths", "capacity", "causal"}
    fused = [op for op in op_types(rewritten) if op.startswith("Fused")]
    assert fused.count("FusedAttention") == 1
    assert len(fused) == 2 + (case == "bias")


def test_the_kernel_and_the_body_agree_on_the_window_of_padding():
    model = grouped_queries(", local_window_size=2")
    rewritten = rewrite_model(model).model
    assert_kernels_agree(rewritten, rewritten, [step(model, [5, 2], 5, 0)])


def test_only_the_front_of_a_head_may_turn():
    model = grouped_queries(*ROTARY)
    wide = onnx.printer.to_text(model).replace(",16]", ",32]").replace(",128]", ",256]")
    model = onnx.parser.parse_model(wide.replace(",64]", ",128]"))
    assert op_types(spelled(model, steps(model))).count("FusedElementwise") == 1


def test_positions_and_tables_may_be_fed():
    inputs = ", int64[B,S] at, REAL[N,8] c, REAL[N,8] s"
    model = grouped_queries(ROTARY[0], ", c, s, at", inputs)
    c, s = (np.float32(each) for each in tables().values())
    places = {(5, 3): [[9], [0]], (7,): [[3, 11, 2]]}
    feeds = [
        step(model, list(n), len(at[0]), 8, at=np.int64(at), c=c, s=s) for n, at in places.items()
    ]
    rewritten = spelled(model, feeds)

    y, *_ = run_reference(rewritten, feeds[0] | {"at": np.int64([[TABLE_ROWS], [-1]])})
    assert np.isnan(y).all()


def test_a_first_prompt_needs_no_past():
    model = grouped_queries(*ROTARY, pasts='"", ""')
    spelled(model, [step(model, [4, 2], 4, 0), step(model, [1], 1, 0)], kernels=True)


def test_a_constant_total_needs_no_node():
    model = grouped_queries(total=np.int32(6))
    del model.graph.input[-1]
    rewritten = spelled(model, [step(model, [6, 2], 1, 5), step(model, [4], 2, 9)])
    assert op_types(rewritten) == ["FusedElementwise", "FusedAttention"]


@pytest.mark.parametrize("rows", [6, 7])
def test_a_cache_of_a_fixed_size_needs_the_total_only_if_it_grows(rows):
    text = onnx.printer.to_text(grouped_queries(*ROTARY)).replace("B,2,T", f"2,2,{rows}")
    model = onnx.parser.parse_model(text.replace("B,S,", "2,1,").replace("B,2,P", "2,2,6"))
    rewritten = spelled(model, [step(model, [rows, 2], 1, 6)])
    assert ("ConstantOfShape" in op_types(rewritten)) == (rows > 6)


def test_norms_of_queries_and_keys_share_a_node():
    """Only the CUDA kernel takes their weights."""
    (schema,) = (each for each in get_all_operator_schema() if each.name == "GroupQueryAttention")
    if "q_norm_weight" not in [formal.name for formal in schema.inputs]:
        pytest.skip("this version of ONNX Runtime has no such inputs")
    gains = {"gq": (16,), "gk": (16,)}
    model = grouped_queries(ROTARY[0], ', cos, sin, "", "", "", "", "", gq, gk', **gains)
    nodes = APART["nodes"] + "".join(
        f"""  {x}1 = Reshape({x}, heads)
        {x}2 = SimplifiedLayerNormalization<epsilon=1e-6>({x}1, {g})
        {x}3 = Reshape({x}2, flat)"""
        for x, g in (("q", "gq"), ("nk", "gk"))
    )
    shapes = {"heads": ints(0, 0, -1, 16), "flat": ints(0, 0, -1)}
    like = grouped_queries(
        *ROTARY, **gains, **APART | shapes | {"nodes": nodes, "factors": "q3, nk3, nv"}
    )
    rewritten = rewrite_model(model).model
    assert op_types(rewritten).count("FusedLayerNorm") == 1
    assert_equivalent(rewritten, like, steps(model))


@pytest.mark.parametrize(
    "length, rows, total",
    [(5, 4, 4), (-1, 4, 4), (4, 2, 4), (TABLE_ROWS + 1, 20, 4)],
    ids=["full", "negative", "short past", "short tables"],
)
def test_a_length_that_does_not_fit_gives_nan_in_its_own_row(length, rows, total):
    model = grouped_queries(*ROTARY)
    feed, rewritten = step(model, [2, 3], 1, rows, total), rewrite_model(model).model
    expected = run_reference(rewritten, feed)
    actual = run_reference(rewritten, feed | {"last": np.int32([length - 1, 2])})
    assert np.isnan(actual[0][0]).all()
    assert np.isfinite(expected[0]).all()
    assert_outputs_agree([x[1] for x in actual], [x[1] for x in expected])


def test_padding_in_a_first_prompt_is_never_read():
    model = grouped_queries()
    feed = step(model, [4, 2], 4, 0)
    expected, *_ = run_reference(model, feed)
    feed["x"][1, 2:, 64:] = np.nan
    assert_outputs_agree(run_reference(rewrite_model(model).model, feed)[:1], [expected])


def test_layers_share_their_lengths_angles_and_capacity():
    model = served_decoder(layers=3)
    result = rewrite_model(model)
    assert_equivalent(result.model, model, steps(model))
    ops = op_types(result.model)
    assert [ops.count(op) for op in ("FusedElementwise", "ConstantOfShape")] == [1, 1]
    assert [ops.count(op) for op in ("FusedAttention", "FusedMatMul")] == [3, 6]
    assert [entry.op_type for entry in result.report.left_alone] == ["ReduceSum"]
    assert not result.report.notes


def test_fp16_leaves_attention_in_the_type_of_its_cache():
    model = grouped_queries(*ROTARY, nodes=PROJECTED, factors="q0, k0, v0", **WEIGHTS)
    result = rewrite_model(model, precision="fp16")
    assert_equivalent(result.model, model, steps(model), computed_in=np.float16)
    assert op_types(result.model).count("FusedMatMul") == 1
    assert [entry.op_type for entry in result.report.kept_in_fp32] == ["GroupQueryAttention"]


@pytest.mark.parametrize(
    "more, inputs, factors, reason",
    [
        ("", ", REAL[B,S,64] q, REAL[B,K,32] kv", "q, kv, kv", "no new rows"),
        (", cos, sin, at", ", int64[B,M] at", 'x, "", ""', "more positions"),
    ],
)
def test_inputs_of_other_lengths_are_left_alone(more, inputs, factors, reason):
    model = grouped_queries(", do_rotary=1" * bool(more), more, inputs, factors=factors)
    assert reason in str(rewrite_model(model).report)


def test_heads_that_are_normalised_as_rows_keep_their_length():
    """As Qwen3 is exported."""
    nodes = f"""{PROJECTED}
        q1 = Reshape(q0, rows)  q2 = SimplifiedLayerNormalization(q1, g)  q3 = Reshape(q2, wide)
        k1 = Reshape(k0, rows)  k2 = SimplifiedLayerNormalization(k1, g)  k3 = Reshape(k2, narrow)
    """
    shapes = {"rows": ints(0, -1, 16), "wide": ints(0, -1, 64), "narrow": ints(0, -1, 32)}
    model = grouped_queries(nodes=nodes, factors="q3, k3, v0", g=(16,), **shapes, **WEIGHTS)
    result = rewrite_model(model).model
    assert "FusedAttention" in op_types(result)
    assert_equivalent(result, model, steps(model))


def test_bf16_is_fused_too():
    text = onnx.printer.to_text(grouped_queries(", local_window_size=3"))
    result = rewrite_model(onnx.parser.parse_model(text.replace("float[", "bfloat16[")))
    onnx.checker.check_model(result.model, full_check=True)
    assert attention_of(result.model)["window"] == 3


@pytest.mark.parametrize(
    "options, more, reason",
    [
        (", smooth_softmax=1", "", "sink"),
        ("", ', "", "", "", "", sinks', "sink"),
        (", local_window_size=0", "", "window is empty"),
    ],
)
def test_left_alone(options, more, reason):
    model = grouped_queries(options, more, sinks=(4,))
    assert reason in reasons(model, steps(model)[1])["GroupQueryAttention"]
