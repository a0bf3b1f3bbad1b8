import ml_dtypes
import numpy as np
import pytest

from support.graphs import op_counts, parse_model, run_reference
from support.normalising import check_normalised, normalise

NORM = "BatchNormalization<epsilon=0.01>(c, g, o, m, v)"
STATISTICS = {"g": (4,), "o": (4,), "m": (4,), "v": [0.02, 0.5, 1.0, 3.0]}


@pytest.mark.parametrize(
    ("source", "call", "w", "b"),
    [
        ("N,3,5", "Conv(x, w)", (4, 3, 2), (4,)),
        ("N,6,5,5", "Conv<group=2>(x, w, b)", (4, 3, 2, 2), (4,)),
        ("1,2,3,3,3", "Conv(x, w, b)", (4, 2, 1, 2, 2), (4,)),
        ("N,4,3,3", "ConvTranspose(x, w)", (4, 4, 2, 2), (4,)),
        ("N,6,3,3", "ConvTranspose<group=2>(x, w, b)", (6, 2, 2, 2), (4,)),
        ("N,4", "Gemm(x, w)", (4, 4), (4,)),
        ("4,4", "Gemm<transB=1, alpha=2.0, beta=0.5>(x, w, b)", (4, 4), (4, 1)),
        ("4,3", "Gemm<transA=1, beta=0.0>(x, w, b)", (4, 4), ()),
    ],
)
def test_batch_norm_folds_into_the_layer(source, call, w, b):
    text = f"(float[{source}] x) => (y) {{ c = {call}  y = {NORM} }}"
    result = check_normalised(
        parse_model(text, w=w, b=b, **STATISTICS), call.split("(")[0].split("<")[0]
    )
    assert result.report.simplified == {"BatchNormalization folded": 1}
    assert len(result.model.graph.initializer) == 2


@pytest.mark.parametrize(
    ("k", "left"),
    [
        ((4, 1, 1), "Conv"),
        ((1, 4, 1, 1), "Conv"),
        ((), "Conv"),
        ((4,), "Conv Mul Add"),
        ((4, 1, 1, 1), "Conv Mul Add"),
        ((1, 1, 1, 1, 1), "Conv Mul Add"),
    ],
)
def test_only_per_channel_constants_fold(k, left):
    text = f"""(float[4,3,4,4] x) => (y) {{
        c = Conv(x, w)  n = {NORM}  s = Mul(k, n)  y = Add(s, k)
    }}"""
    check_normalised(parse_model(text, w=(4, 3, 1, 1), k=k, **STATISTICS), left)


def test_other_readers_keep_the_weight_and_the_value():
    text = f"""(float[1,3,4] x) => (y, d, z) {{
        c = Conv(x, w, b)  y = {NORM}
        d = Conv(x, w, b)  z = BatchNormalization(d, g, o, m, v)
    }}"""
    check_normalised(parse_model(text, w=(4, 3, 2), b=(4,), **STATISTICS), "Conv Conv Mul Add")


@pytest.mark.parametrize("source", ["N,4", "N,4,4", "N,4,4,4"])
def test_lone_batch_norm_absorbs_what_follows(source):
    text = f"(float[{source}] c) => (y) {{ n = {NORM}  s = Mul(n, k)  y = Add(s, k) }}"
    check_normalised(parse_model(text, k=-1.5, **STATISTICS), "Mul Add")


def test_lone_fp16_batch_norm_keeps_its_accuracy():
    text = "(float16[1,1,3] x) => (y) { y = BatchNormalization<epsilon=0.0>(x, g, o, m, v) }"
    model = parse_model(text, dtype=np.float16, g=[1], o=[0], m=[1000], v=[9])
    feed = {"x": np.float16([[[997, 1000, 1006]]])}
    rewritten = normalise(model).model
    assert [node.op_type for node in rewritten.graph.node] == ["Cast", "Mul", "Add", "Cast"]
    np.testing.assert_allclose(run_reference(rewritten, feed)[0], [[[-1, 0, 2]]], atol=1e-4)


def test_bf16_batch_norm_folds():
    text = f"(bfloat16[1,3,4] x) => (y) {{ c = Conv(x, w)  y = {NORM} }}"
    model = parse_model(text, opset=22, dtype=ml_dtypes.bfloat16, w=(4, 3, 2), **STATISTICS)
    assert op_counts(normalise(model).model) == {"Conv": 1}


@pytest.mark.parametrize(("weight", "gamma", "x"), [(300, 300, 0.01), (1e-3, 1e-4, 1e4)])
def test_weight_that_would_leave_the_fp16_range_is_not_folded(weight, gamma, x):
    text = """(float16[1,1,1] x) => (y) {
        c = Conv(x, w)  y = BatchNormalization(c, g, zero, zero, one)
    }"""
    model = parse_model(text, dtype=np.float16, w=[[[weight]]], g=[gamma], zero=[0], one=[1])
    check_normalised(model, "Conv Cast Mul Add Cast", [{"x": np.float16([[[x]]])}])


MAGIC = 1.5 * 2**23


@pytest.mark.parametrize(
    ("weights", "up", "down"),
    [
        ([2**17] * 3, [MAGIC] * 3, [-MAGIC] * 3),
        ([3e5, 1, 1], [1, MAGIC, 1], [1, 128 - MAGIC, 1]),
        ([1, 1, 1], [96] * 3, [-95] * 3),
        ([1, 1, 1], [1, 96, 1], [1, -96, 1]),
    ],
    ids=["large weights", "a large neighbour", "small shifts", "one small shift"],
)
def test_shifts_that_cancel_are_not_merged(weights, up, down):
    text = "(float[1,1,4] x) => (y) { c = Conv(x, w)  a = Add(c, up)  y = Add(a, down) }"
    w, up, down = np.float32([weights, up, down])[..., None]
    check_normalised(parse_model(text, w=w[..., None], up=up, down=down), "Conv Add Add")


def test_a_channel_whose_shifts_nearly_cancel_by_chance_is_folded():
    text = "(float[1,1,4] x) => (y) { c = Conv(x, w, b)  y = Add(c, k) }"
    check_normalised(parse_model(text, w=(3, 1, 1), b=[1, 2, 3], k=[[1], [-1.99], [1]]), "Conv")


def test_training_mode_is_left_alone():
    text = """(float[2,3,4] x) => (y) {
        c = Conv(x, w)  y, mean, variance = BatchNormalization<training_mode=1>(c, g, o, m, v)
    }"""
    check_normalised(parse_model(text, w=(4, 3, 2), **STATISTICS), "Conv BatchNormalization")


def test_overridable_statistics_are_left_alone():
    text = f"(float[2,3,4] x, float[4] m) => (y) {{ c = Conv(x, w)  y = {NORM} }}"
    check_normalised(parse_model(text, w=(4, 3, 2), **STATISTICS), "Conv BatchNormalization")
