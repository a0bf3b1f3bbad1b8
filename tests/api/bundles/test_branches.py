"""A bundle keeps no node in a subgraph for which it may have no plan."""

import numpy as np
import onnx
import pytest

from ort_triton import rewrite_model
from ort_triton.bundles.branches import leave_to_bodies, unforeseeable
from ort_triton.graph_rewrites.files import saving

from support.graphs import assert_outputs_agree, parse_model, random_feed, run_reference
from support.nesting import all_op_counts, wrapped
from support.sessions import run_python, small_gemm

COMPILE = """import sys, numpy as np, ort_triton
feeds = [{"x": np.ones((1, 16), np.float32), "flag": np.array(True)}]
ort_triton.compile_model(sys.argv[1], sys.argv[2], feeds=feeds, gpu="h100")"""


def steered_by(condition):
    text = f"""(float[N,16] x, bool flag) => (float[N,16] y) {{ h = MatMul(x, w)  {condition}
        y = If(c) <then_branch = a () => (float[N,16] t) {{ ["inner"] t = MatMul(h, w) }},
                   else_branch = b () => (float[N,16] e) {{ e = Hardmax(h) }}> }}"""
    return parse_model(text, w=(16, 16), one=np.array([1]), zero=0.0)


@pytest.mark.parametrize(
    ("condition", "with_feeds", "with_made_up_inputs"),
    [
        ("s = Shape<end=1>(h)  c = Equal(s, one)", False, False),
        ("c = Not(flag)", False, True),
        ("m = ReduceMax<keepdims=0>(h)  c = Less(zero, m)", True, True),
    ],
)
def test_what_a_dry_run_cannot_foresee(condition, with_feeds, with_made_up_inputs, tmp_path):
    rewrite_model(steered_by(condition), path := tmp_path / "model.onnx")
    found = ["inner" in unforeseeable(path, is_made_up) for is_made_up in (False, True)]
    assert found == [with_feeds, with_made_up_inputs]


def test_only_the_named_nodes_are_inlined_and_no_data_is_left_over(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "MAX_INLINE_BYTES", 0)
    model = steered_by("c = Not(flag)")
    rewrite_model(model, path := tmp_path / "model.onnx")
    with pytest.warns(UserWarning, match="1 node.*'inner', are left to ONNX Runtime"):
        assert leave_to_bodies(path, ["inner", "other"]) == ["other"]
    ops = all_op_counts(onnx.load(path))
    assert (ops["FusedMatMul"], ops["MatMul"], len([*tmp_path.iterdir()])) == (1, 1, 2)
    feed = random_feed(model) | {"flag": np.array(False)}
    assert_outputs_agree(run_reference(path, feed), run_reference(model, feed))


def test_a_branch_that_no_feed_takes_is_left_to_onnx_runtime(tmp_path):
    onnx.save(wrapped(small_gemm(), "If"), source := tmp_path / "model.onnx")
    result = run_python("-c", COMPILE, source, tmp_path / "bundle", without_kernels=True)
    assert result.returncode == 0, result.stderr
    assert "are left to ONNX Runtime" in result.stderr and "have no plans" not in result.stderr
    ops = all_op_counts(onnx.load(tmp_path / "bundle" / "model.onnx"))
    assert (ops["FusedMatMul"], ops["Tanh"]) == (1, 1)
