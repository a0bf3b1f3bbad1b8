"""Users' patterns through sessions: their kernels, fp16 and the cache."""

import copy
import logging
import re
import warnings

import numpy as np
import onnx
import pytest
import triton
import triton.language as tl

import ort_triton
from ort_triton import InferenceSession, ep, register_pattern, rewrite_model

from support.graphs import (
    assert_equivalent,
    assert_outputs_agree,
    ints,
    parse_model,
    random_feed,
    run_reference,
)
from support.sessions import providers
from support.user_patterns import (
    NORM,
    RMS_NORM,
    between_products,
    own_registries,  # noqa: F401
    rms_norm,
)


@triton.jit
def clamp_kernel(x, y):
    at = tl.program_id(0)
    tl.store(y + at, tl.minimum(tl.maximum(tl.load(x + at).to(tl.float32) / 16384, 0.0), 6.0))


def types_met(session, model, feed=None, computed_in=np.float16):
    """Those of the user's planner's tensors, in a run that gives the original's results."""
    feed = feed or random_feed(model)
    with ep.record_nodes() as calls:
        results = session.run(None, feed)
    assert_outputs_agree(results, run_reference(model, feed), computed_in=computed_in)
    tensors = (x for _, c in calls if c.op.name == "RMSNorm" for x in (*c.inputs, *c.outputs))
    return {str(x.dtype) for x in tensors}


def in_fp16(model, **options):
    return InferenceSession(model, providers=providers(use_tf32=0), precision="fp16", **options)


def test_the_kernel_runs():
    register_pattern(RMS_NORM)
    session = InferenceSession(model := between_products(), providers=providers(use_tf32=0))
    assert types_met(session, model, computed_in=None) == {"float32"}


@pytest.mark.parametrize("by_hand", [False, True])
def test_it_follows_the_model_into_fp16(by_hand):
    model = between_products()
    ort_triton.replace_pattern(model, RMS_NORM) if by_hand else register_pattern(RMS_NORM)
    session = in_fp16(model)
    assert types_met(session, model) == {"float16"} and not session.report.kept_in_fp32
    rewritten = rewrite_model(model, precision="fp16").model
    assert [node.op_type for node in rewritten.graph.node[-3:]] == [
        "FusedMatMul",
        "RMSNorm",
        "FusedMatMul",
    ]
    assert [function.name for function in rewritten.functions].count("RMSNorm") == 1
    assert_equivalent(rewritten, model, computed_in=np.float16)


@pytest.mark.parametrize(
    ("changes", "options", "reason"),
    [
        ({}, {"keep_fp32": "norm"}, "it was named"),
        ({}, {"keep_fp32": "r"}, "it was named"),
        ({"g": [1e5] * 8}, {}, "fp32"),
        ({"tail": "e = Exp(n)  y = MatMul(e, v)"}, {}, "fp32"),
    ],
)
def test_it_stays_in_fp32_where_its_nodes_would(changes, options, reason):
    register_pattern(RMS_NORM)
    session = in_fp16(model := between_products(**changes), **options)
    assert types_met(session, model) == {"float32"}
    assert reason in {each.node: each.reason for each in session.report.kept_in_fp32}["norm"]


def test_or_where_its_planner_refuses_fp16():
    @ort_triton.register_op("RMSNorm")
    def picky(plan, x, weight, *, eps: float):
        if x.dtype != np.float32:
            raise ValueError("only fp32")
        rms_norm(plan, x, weight, eps=eps)

    register_pattern(RMS_NORM)
    session = in_fp16(model := between_products())
    assert types_met(session, model) == {"float32"}
    assert "only fp32" in session.report.kept_in_fp32[0].reason


def test_an_overflow_that_the_kernel_would_hide_is_recovered_from():
    @ort_triton.register_op("Bounded")
    def bounded(plan, x):
        plan.launch(clamp_kernel, x.size, x, plan.output(x.shape))

    register_pattern("""<opset_import: ["": 18]> Bounded (x) => (y) {
        low = Constant<value_float=0.0>()  high = Constant<value_float=6.0>()
        k = Constant<value_float=0.00006103515625>()  q = Mul(x, k)  y = Clip(q, low, high) }""")
    ones = np.ones((8, 8), np.float32)
    nodes = "q = Mul(h, small)  n = Clip(q, zero, six)"
    model = between_products(nodes, w=ones * 2, small=2.0**-14, zero=0.0, six=6.0)
    session, feed = in_fp16(model), {"x": np.full((1, 1, 8), 5000, np.float32)}
    assert session.report.fused["Bounded"] == 1 and not session.report.kept_in_fp32
    for _ in range(2):
        assert_outputs_agree(session.run(None, feed), run_reference(model, feed), computed_in="f2")
    assert session.report.kept_in_fp32


def test_the_cache_tells_patterns_apart_and_a_miss_is_said_each_time(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("ORT_TRITON_CACHE_MODELS", "files")
    caplog.set_level(logging.INFO, "ort_triton.session")
    onnx.save(between_products(), path := tmp_path / "model.onnx")
    assert "RMSNorm" not in InferenceSession(path, providers=providers()).report.fused
    register_pattern(RMS_NORM.replace("2.0", "3.0"))
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="pattern of RMSNorm matches nothing.*not 3.0"):
            InferenceSession(path, providers=providers())
    assert caplog.text.count("found the rewritten model") == 1
    register_pattern(RMS_NORM)
    assert InferenceSession(path, providers=providers()).report.fused["RMSNorm"] == 1


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_the_cache_notices_a_planner_that_answers_otherwise(
    precision, tmp_path, monkeypatch, caplog
):
    def fickle(plan, x, weight, *, eps: float):
        if x.dtype in refused:
            raise ValueError("no longer")
        rms_norm(plan, x, weight, eps=eps)

    monkeypatch.setenv("ORT_TRITON_CACHE_MODELS", "files")
    caplog.set_level(logging.INFO, "ort_triton.session")
    ort_triton.register_op("RMSNorm")(fickle)
    register_pattern(RMS_NORM)
    onnx.save(model := between_products(), path := tmp_path / "model.onnx")
    feed, refused = random_feed(model), []
    for _ in range(2):
        InferenceSession(path, providers=providers(), precision=precision)
    refused.append(np.dtype("float16" if precision else "float32"))
    with warnings.catch_warnings(action="ignore"):  # The pattern may now match nothing.
        session = InferenceSession(path, providers=providers(), precision=precision)
    assert_outputs_agree(session.run(None, feed), run_reference(model, feed), computed_in="f2")
    assert caplog.text.count("found the rewritten model") == 1


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_inside_a_branch(precision):
    inner = re.sub(r"\b([hpmsrun])\b", r"\g<1>2", NORM).replace('["norm"]', "")
    text = f"""(float[B,S,8] x, bool flag) => (float[B,S,8] y) {{
        h = MatMul(x, w)  {NORM}  k = MatMul(n, w)
        y = If(flag) <
            then_branch = a () => (float[] t) {{ h2 = MatMul(k, w)  {inner}  t = MatMul(n2, w) }},
            else_branch = b () => (float[] e) {{ e = MatMul(k, w) }}> }}"""
    model = parse_model(text, w=(8, 8), g=(8,), two=2.0, eps=0.25, last=ints(-1))
    feed = random_feed(model) | {"flag": np.array(True)}
    by_hand = copy.deepcopy(model)
    assert ort_triton.replace_pattern(by_hand, RMS_NORM) == 2
    assert_equivalent(by_hand, model, [feed])
    for source in (by_hand, model):
        session = InferenceSession(source, providers=providers(use_tf32=0), precision=precision)
        dtype = "float16" if precision else "float32"
        assert types_met(session, model, feed, computed_in=dtype) == {dtype}
        register_pattern(RMS_NORM)
