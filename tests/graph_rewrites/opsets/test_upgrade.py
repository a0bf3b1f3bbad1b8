import numpy as np
import onnx
import pytest

from ort_triton import rewrite_model

from support.graphs import (
    assert_equivalent,
    assert_outputs_agree,
    op_counts,
    parse_model,
    random_feed,
    run_reference,
)


def old_model(nodes, opset, inputs="", **options):
    text = f"(float[N,3,4,4] x {inputs}) => (float[] y) {{ c = Conv(x, w)  {nodes} }}"
    weights = {"w": (3, 3, 1, 1), "v": [1, 2, 3], "slope": (3, 1, 1), "m": (48, 5), "b": (5,)}
    spread = np.full((3, 4, 4), 2, np.float32)
    return parse_model(text, opset=opset, ir_version=4, spread=spread, **weights, **options)


def rewritten(model, feed=None):
    result, feed = rewrite_model(model), feed or random_feed(model)
    assert_outputs_agree(run_reference(result.model, feed), run_reference(model, feed))
    return result


def opset_of(model):
    return next(entry.version for entry in model.opset_import if not entry.domain)


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (7, "r = Relu(c)  y = BatchNormalization<spatial=1>(r, v, v, v, v)"),
        (7, "y = Upsample<scales=[1.0,1.0,2.0,3.0]>(c)"),
        (7, "y = Upsample<scales=[1.0,1.0,1.5,2.5]>(c)"),
        (8, 'y = Upsample<mode="linear", scales=[1.0,1.0,2.0,1.5]>(c)'),
        (7, "f = Flatten(c)  y = Gemm<beta=0.5>(f, m, b)"),
        (7, "y = PRelu(c, slope)"),
        (7, "g = Greater(c, x)  y = Cast<to=1>(g)"),
        (7, "g = Less(c, slope)  y = Cast<to=1>(g)"),
        (7, "d, mask = Dropout(c)  y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(d)"),
        (6, "s = Sum(c, x, x)  t = Max(s, c)  u = Min(t, x)  y = Mean(u, c)"),
        (6, "p = Pad<pads=[0,0,1,0,0,0,0,2], value=1.5>(c)  y = Clip<min=0.0>(p)"),
        (1, "y = MaxPool<kernel_shape=[2,2]>(c)"),
        (1, "s = Slice<starts=[1], ends=[-1], axes=[2]>(c)  y = Softmax(s)"),
        (1, "y = MatMul(c, x)"),
    ],
)
def test_an_old_model_is_upgraded_and_fused(opset, nodes):
    result = rewritten(old_model(nodes, opset))
    assert result.report.simplified[f"opset {opset} upgraded to 9"] == 1
    assert {node.domain for node in result.model.graph.node} == {"ort_triton"}
    assert opset_of(result.model) == 9


@pytest.mark.parametrize(
    ("node", "reason"),
    [
        ("BatchNormalization<spatial=0>(u, spread, spread, spread, spread)", "for each element"),
        ("MeanVarianceNormalization<across_channels=1>(u)", "another definition"),
    ],
)
def test_one_node_that_would_change_keeps_the_whole_model_as_it_is(node, reason):
    result = rewritten(old_model(f"u = Upsample<scales=[1.0,1.0,1.0,1.1]>(c)  y = {node}", 8))
    [note] = result.report.notes
    assert "The opset stays 8" in note and "'y'" in note and reason in note
    assert opset_of(result.model) == 8 and not result.report.fused


def test_a_legacy_broadcast_is_not_read_as_numpys():
    result = rewrite_model(old_model("y = Add<broadcast=1, axis=1>(c, v)", 6))
    assert opset_of(result.model) == 6 and op_counts(result.model) == {"Conv": 1, "Add": 1}


def test_subgraphs_are_upgraded_too():
    nodes = """y = If(flag) <
        then_branch = a () => (float[] p) { p = Upsample<scales=[1.0,1.0,2.0,2.0]>(c) },
        else_branch = b () => (float[] q) { q = Upsample<scales=[1.0,1.0,2.1,2.1]>(x) }>"""
    model = old_model(nodes, 8, ", bool flag")
    for flag in (True, False):
        result = rewritten(model, random_feed(model) | {"flag": np.array(flag)})
        assert opset_of(result.model) == 9


def test_a_contrib_op_is_no_obstacle():
    model = old_model("y = com.microsoft.Inverse(c)", 7, domains=["com.microsoft"])
    assert op_counts(rewritten(model).model) == {"FusedConv": 1, "Inverse": 1}


def test_an_ir_3_file_with_external_data(tmp_path):
    text = "(float[1,3,4,4] x, float[3,3,1,1] w) => (y) { c = Conv(x, w)  y = Relu(c) }"
    model = parse_model(text, opset=7, ir_version=3, w=(3, 3, 1, 1))
    onnx.save(model, tmp_path / "old.onnx", save_as_external_data=True, size_threshold=0)
    result = rewrite_model(tmp_path / "old.onnx")
    assert op_counts(result.model) == {"FusedConv": 1}
    assert_equivalent(result.model, onnx.load(tmp_path / "old.onnx"))


@pytest.mark.parametrize("opset", [7, 9])
@pytest.mark.parametrize(
    "node",
    [
        "ImageScaler<scale=0.5, bias=[1.0,-2.0,3.0]>",
        "Affine<alpha=2.0, beta=-1.0>",
        "Scale<scale=3.0>",
        "ScaledTanh<alpha=2.0, beta=0.5>",
        "ParametricSoftplus<alpha=2.0, beta=0.5>",
        "Crop<border=[1,0,0,2]>",
        "Crop<border=[0,1,0,0], scale=[2,3]>",
    ],
)
def test_a_retired_op_fuses_and_so_does_what_follows(node, opset):
    result = rewritten(old_model(f"y = {node}(c)", opset))
    assert not result.report.left_alone
    result = rewritten(old_model(f"r = {node}(x)  y = Conv(r, w)", opset))
    assert not result.report.left_alone and op_counts(result.model)["FusedConv"] == 1
