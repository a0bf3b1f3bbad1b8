"""Dims that only share a name are checked in each run, at no cost to the GPU."""

import onnx
import onnxruntime as ort
import pytest

from ort_triton import InferenceSession, rewrite_model

from support.graphs import (
    assert_equivalent,
    assert_outputs_agree,
    ints,
    parse_model,
    random_feed,
    run_reference,
)
from support.sessions import assert_kernels_agree, custom_nodes, open_session, providers
from support.stand_ins.fake_cuda import recorded_launches

MESSAGE = "requires that the inputs 'x', 'ids' agree in their batch size and length"


def split_by_another_input(batch="B", first="h = MatMul(x, w)", opset=18):
    text = f"""(float[{batch},S,8] x, float[{batch},S] ids) => (float[?,?,8] y) {{
        sizes = Shape(ids)  split = Concat<axis=0>(sizes, heads)
        {first}  r = Reshape(h, split)
        q = Transpose<perm=[0,2,1,3]>(r)  k = Transpose<perm=[0,2,3,1]>(r)
        s = MatMul(q, k)  p = Softmax<axis=3>(s)  o = MatMul(p, q)
        t = Transpose<perm=[0,2,1,3]>(o)  whole = Shape(x)  y = Reshape(t, whole)
    }}"""
    return parse_model(text, opset=opset, w=(8, 8), heads=ints(-1, 4))


def feed_of(model, x, ids):
    feeds = [random_feed(model, B=batch, S=length) for batch, length in (x, ids)]
    return {"x": feeds[0]["x"], "ids": feeds[1]["ids"]}


@pytest.mark.parametrize("batch, opset", [("B", 18), ("B", 9), (2, 18)])
def test_sizes_that_differ_are_an_error_that_names_the_inputs(batch, opset):
    model = split_by_another_input(batch, opset=opset)
    rewritten = rewrite_model(model).model
    assert [node.op_type for node in custom_nodes(rewritten)] == ["FusedMatMul", "FusedAttention"]
    assert rewrite_model(rewritten).model == rewritten
    assert_equivalent(rewritten, model)
    assert_kernels_agree(rewritten, model, [feed_of(model, (3, 4), (3, 4))])
    bodies = ort.InferenceSession(rewritten.SerializeToString(), providers=["CPUExecutionProvider"])
    others = [(2, 2), (2, 3), (2, 5), *([(1, 4), (4, 2)] if batch == "B" else [])]
    for session in (bodies, open_session(rewritten)):
        for ids in others:
            with pytest.raises(Exception, match=MESSAGE):
                session.run(None, feed_of(model, (2, 4), ids))


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_a_check_survives_renaming_pruning_and_a_second_rewrite(precision):
    model = split_by_another_input()
    rewritten = rewrite_model(model, precision=precision).model
    renamed = onnx.compose.add_prefix(rewritten, "a/", rename_inputs=False, rename_functions=False)
    pruned = onnx.utils.Extractor(renamed).extract_model(["x", "ids"], ["a/y"])
    for edited in (pruned, rewrite_model(renamed).model):
        with pytest.raises(Exception, match=MESSAGE):
            run_reference(edited, feed_of(model, (1, 4), (1, 2)))


def test_an_input_that_is_only_broadcast_passes():
    first = "e = Unsqueeze<axes=[2]>(ids)  a = Add(x, e)  h = MatMul(a, w)"
    model = split_by_another_input(first=first, opset=12)
    model.graph.node[-2].input[0] = "a"
    feeds = [feed_of(model, (1, 4), (3, 4))]
    assert_equivalent(rewrite_model(model).model, model, feeds)


@pytest.mark.fake_cuda
def test_a_check_stays_on_the_host():
    model = split_by_another_input()
    session = InferenceSession(model)
    with recorded_launches() as launches:
        session.run(None, feed_of(model, (2, 4), (2, 4)))
    assert [launch.is_ours for launch in launches] == [True, True]
    with pytest.raises(Exception, match=MESSAGE):
        session.run(None, feed_of(model, (2, 4), (2, 2)))
    # ONNX Runtime refuses this option for a graph with a copy between the host and the GPU.
    result = rewrite_model(model)
    graphed = InferenceSession(
        model, providers=[("CUDAExecutionProvider", {"enable_cuda_graph": 1})]
    )
    assert "CUDAExecutionProvider" in graphed.get_providers()
    assert not any("CUDA graph" in note for note in result.report.notes)


@pytest.mark.gpu
def test_a_check_holds_after_many_runs():
    model = split_by_another_input()
    session = InferenceSession(model, providers=providers())
    feed = feed_of(model, (2, 4), (2, 4))
    for _ in range(4):
        assert_outputs_agree(session.run(None, feed), run_reference(model, feed))
    with pytest.raises(Exception, match=MESSAGE):
        session.run(None, feed_of(model, (2, 4), (2, 2)))
