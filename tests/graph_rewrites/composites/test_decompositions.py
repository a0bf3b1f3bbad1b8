import numpy as np
import onnxruntime as ort
import pytest

from ort_triton.graph_rewrites import rewrite_model

from support.fused import configs, op_types, rewritten
from support.graphs import (
    assert_equivalent,
    assert_outputs_agree,
    ints,
    op_counts,
    parse_model,
    random_feed,
    run_reference,
)
from support.sessions import assert_kernels_agree

NHWC = (0, 3, 1, 2)
EXPORTED = """rows = Reshape(a, grouped)  unit = InstanceNormalization(rows, g2, b2)
    whole = Shape(a)  n = Reshape(unit, whole)"""
NORMS = {
    "instance": (9, "n = InstanceNormalization<epsilon=0.25>(a, g6, b6)"),
    "group, as exported": (17, EXPORTED),
    "one group": (18, EXPORTED.replace("grouped", "single").replace("2", "1")),
    "group, with parameters by group": (18, "n = GroupNormalization<num_groups=2>(a, g2, b2)"),
    "group, by channel": (21, "n = GroupNormalization<num_groups=2>(a, g6, b6)"),
}
PARAMETERS = {f"{role}{count}": (count,) for role in "gb" for count in (1, 2, 6)}


def block(opset, norm, spatial="H,W", **options):
    rank = len(spatial.split(","))
    text = f"""(float[N,3,{spatial}] x) => (float[N,2{",?" * rank}] y) {{
        a = Conv(x, w)  {norm}  r = Relu(n)  y = Conv(r, u)
    }}"""
    weights = {"w": (6, 3, *[1] * rank), "u": (2, 6, *[2] * rank), **PARAMETERS}
    targets = {"grouped": ints(0, 2, -1), "single": ints(0, 1, -1)}
    return parse_model(text, opset=opset, **weights, **targets, **options)


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize(("opset", "norm"), NORMS.values(), ids=NORMS)
def test_a_norm_between_convolutions_stays_channels_last(opset, norm, precision):
    model = block(opset, norm)
    result = rewrite_model(model, precision=precision).model
    assert op_types(result) == ["FusedConv", "FusedLayerNorm", "FusedConv"]
    first, *_, last = configs(result)
    assert first.output_views[0] == last.input_views[0] == NHWC

    feeds = [random_feed(model, N=2, H=3, W=5), random_feed(model, N=1, H=4, W=2)]
    assert_equivalent(result, model, feeds, computed_in=precision and np.float16)
    assert_kernels_agree(result, model, feeds[:1], computed_in=precision and np.float16)


@pytest.mark.parametrize("spatial", ["7", "L", "2,3,4"])
@pytest.mark.parametrize(("opset", "norm"), NORMS.values(), ids=NORMS)
def test_any_number_of_spatial_axes(opset, norm, spatial):
    model = block(opset, norm, spatial)
    result = rewrite_model(model).model
    assert op_counts(result)["FusedLayerNorm"] == 1
    assert_equivalent(result, model, [random_feed(model, L=9)])


@pytest.mark.parametrize("spatial", ["7", "3,4"])
@pytest.mark.parametrize(("opset", "norm"), NORMS.values(), ids=NORMS)
def test_onnx_runtime_may_optimise_the_body(opset, norm, spatial):
    model = block(opset, norm, spatial)
    result, feed = rewrite_model(model).model, random_feed(model)
    session = ort.InferenceSession(result.SerializeToString(), None, ["CPUExecutionProvider"])
    assert_outputs_agree(session.run(None, feed), run_reference(model, feed))


@pytest.mark.parametrize(
    ("opset", "channels", "count", "norm"),
    [
        (17, "C", "C", "n = InstanceNormalization(a, g2, b2)"),
        (17, 6, 2, EXPORTED),
        (21, 6, 6, "n = GroupNormalization<num_groups=2>(a, g2, b2)"),
    ],
    ids=["instance, of open channels", "by group", "by channel"],
)
def test_a_scale_and_a_bias_that_are_fed(opset, channels, count, norm):
    inputs = f"float[N,{channels},T] x, float[{count}] g2, float[{count}] b2"
    text = f"({inputs}) => (float[?,?,?] y) {{ a = Neg(x)  {norm}  y = Relu(n) }}"
    model = parse_model(text, opset=opset, grouped=ints(0, 2, -1))
    result, feeds = rewrite_model(model).model, [random_feed(model, C=3, T=7)]
    assert op_counts(result)["FusedLayerNorm"] == 1
    assert_equivalent(result, model, feeds)
    assert_kernels_agree(result, model, feeds)


@pytest.mark.parametrize(
    ("grouped", "restored", "outputs"),
    [
        ((2, 4, -1), (2, 6, 2, 3), "y"),
        ((4, 3, -1), (2, 6, 2, 3), "y"),
        ((2, 3, -1), (2, 3, 4, 3), "y"),
        ((2, 3, -1), (2, 6, 2, 3), "y, unit"),
    ],
    ids=["groups that cut channels", "another batch", "another shape", "another reader"],
)
def test_reshapes_that_do_not_just_group_channels_are_not_taken_for_groups(
    grouped, restored, outputs
):
    result = rewritten(
        f"""(float[2,6,2,3] x) => ({outputs}) {{
            rows = Reshape(x, grouped)  unit = InstanceNormalization(rows, g, b)
            y = Reshape(unit, restored)
        }}""",
        grouped=ints(*grouped),
        restored=ints(*restored),
        g=(grouped[1],),
        b=(grouped[1],),
    )
    assert [config.attributes["axes"] for config in configs(result.model)] == [[2]]


def test_a_mean_far_from_zero_and_squares_beyond_fp16_lose_nothing():
    text = "(float16[1,1,4] x) => (y) { y = InstanceNormalization(x, g, b) }"
    model = parse_model(text, dtype=np.float16, g=[2], b=[1])
    feed = {"x": np.float16([[[29696, 30720, 29696, 30720]]])}
    result = rewrite_model(model).model
    assert run_reference(result, feed)[0].tolist() == [[[-1, 3, -1, 3]]]
    assert_kernels_agree(result, model, [feed])


@pytest.mark.parametrize("op_type", ["ReduceL1", "ReduceL2", "ReduceSumSquare"])
@pytest.mark.parametrize(
    ("opset", "call"),
    [(11, "<axes=[2,3]>(a)"), (13, "<axes=[-3], keepdims=0>(a)"), (18, "(a, axes)"), (18, "(a)")],
)
def test_a_vector_norm_is_one_reduction(op_type, opset, call):
    text = f"(float[N,3,4,5] x) => (y, z) {{ a = Conv(x, w)  y = {op_type}{call}  z = Conv(a, w) }}"
    model = parse_model(text, opset=opset, w=(3, 3, 1, 1), axes=ints(-1, 2))
    result = rewrite_model(model).model
    assert op_types(result) == ["FusedConv", "FusedReduce", "FusedConv"]
    assert_equivalent(result, model)
    assert_kernels_agree(result, model, [random_feed(model)])


def test_a_vector_norm_in_fp16_sums_its_squares_in_fp32():
    result = rewrite_model(parse_model("(float16[2] x) => (y) { y = ReduceL2(x) }")).model
    assert op_types(result) == ["FusedReduce"]
    assert run_reference(result, {"x": np.float16([3000, 4000])})[0].tolist() == [5000]


@pytest.mark.parametrize(
    ("inputs", "node", "reason"),
    [
        ("float[2,2,3] x, float[] s", "InstanceNormalization(x, s, b2)", "to be a vector"),
        ("float[2,6,3] x", "GroupNormalization<num_groups=3>(x, g2, b2)", "fits neither"),
        ("float[2,C,3] x", "GroupNormalization<num_groups=1>(x, g2, b2)", "not known to fill"),
        ("float[2,2,3] x, int64[1] axes", "ReduceL2(x, axes)", "axes are not constant"),
        ("double[2,2,3] x", "ReduceL2(x)", "is not a float32"),
    ],
)
def test_left_alone(inputs, node, reason):
    dtype = inputs.partition("[")[0]
    text = f"({inputs}) => ({dtype}[?,?,?] y) {{ y = {node} }}"
    (entry,) = rewrite_model(parse_model(text, opset=21, **PARAMETERS)).report.left_alone
    assert node.startswith(entry.op_type) and reason in entry.reason
