from pathlib import Path

import numpy as np
import onnx
import pytest

from ort_triton.graph_rewrites.standard import constant_folding

from support.graphs import ints, op_counts, parse_model, random_feed
from support.normalising import check_normalised, normalise


def test_weight_arithmetic_is_folded():
    text = """(float[2,3] x) => (y) {
        norm = ReduceL2(v, axes)  unit = Div(v, norm)  t = Transpose(unit)
        h = Cast<to=10>(t)  w = Cast<to=1>(h)
        y = MatMul(x, w)
    }"""
    model = parse_model(text, v=(4, 3), axes=ints(1))
    result = check_normalised(model, "MatMul", computed_in=np.float16)
    assert [tensor.name for tensor in result.model.graph.initializer] == ["w"]


def test_integer_division_truncates():
    text = "(int64[4] x) => (y) { q = Div(a, b)  r = Mod(a, b)  s = Mul(q, r)  y = Add(x, s) }"
    check_normalised(parse_model(text, a=ints(7, -7, 7, -7), b=ints(3, 3, -3, -3)), "Add")


def test_range_bound_of_rank_one_still_loads_once_it_is_constant():
    text = "(float[3] x) => (int64[?] y) { s = Shape(x)  n = Abs(s)  y = Range(zero, n, one) }"
    check_normalised(parse_model(text, zero=np.int64(0), one=np.int64(1)), "")


def test_a_node_that_cannot_run_is_left_for_the_runtime():
    model = parse_model("() => (float[1] y) { y = Gather(w, at) }", w=(3,), at=ints(9))
    assert op_counts(normalise(model).model) == {"Gather": 1}


@pytest.mark.parametrize("call", ["RandomUniformLike(w)", "RandomNormal<shape=[3]>()"])
def test_never_folded(call):
    text = f"() => (float[3] y) {{ y = {call} }}"
    model = parse_model(text, w=(3,))
    assert op_counts(normalise(model).model) == {call.split("(")[0].split("<")[0]: 1}


@pytest.mark.parametrize("call", ["Expand(one, shape)", "ConstantOfShape(shape)"])
def test_folding_does_not_blow_the_model_up(call):
    text = f"(float[1] x) => (y) {{ big = {call}  y = Add(x, big) }}"
    result = normalise(parse_model(text, one=1.0, shape=ints(2**20, 2**20)))
    assert not result.report.simplified
    assert result.model.ByteSize() < 1000


def test_many_small_expansions_share_one_budget(monkeypatch):
    monkeypatch.setattr(constant_folding, "MAX_GROWTH", 10_000)
    fills = " ".join(f"c{i} = Range(start{i}, stop{i}, one)" for i in range(5))
    bounds = {f"start{i}": float(i) for i in range(5)} | {f"stop{i}": i + 1e3 for i in range(5)}
    text = f"(float[1000] x) => (y) {{ {fills}  y = Sum(x, c0, c1, c2, c3, c4) }}"
    check_normalised(parse_model(text, one=1.0, **bounds), "Range " * 3 + "Sum")


def test_a_large_shared_weight_is_not_copied():
    text = """(int64[2] ids) => (y) { h = Gather(w, ids)  t = Transpose(w)  y = MatMul(h, t) }"""
    check_normalised(parse_model(text, w=(1024, 300)), "Gather Transpose MatMul")


@pytest.mark.parametrize("depth, products", [(400, 1), (8, 2)])
def test_a_large_product_is_folded_unless_it_outgrows_its_factors(depth, products):
    text = f"""(float[N,{depth}] x, float[N,600,600] z) => (y, a, float[?,?] t) {{
        y = MatMul(x, w)  p = MatMul(table, w)  a = Add(z, p)  t = Identity(table) }}"""
    model = normalise(parse_model(text, table=(600, depth), w=(depth, 600))).model
    assert op_counts(model)["MatMul"] == products


def test_generated_weights_of_an_old_zoo_model_are_folded():
    path = Path(onnx.__file__).parent / "backend/test/data/light/light_squeezenet.onnx"
    left = op_counts(normalise(path).model)
    assert left["Conv"] == 26
    assert not left.keys() & {"ConstantOfShape", "Dropout"}


def test_chunk_bounds_fold_although_the_batch_is_dynamic():
    text = """(float[N,7] x) => (y) {
        shape = Shape(x)  channels = Gather(shape, one)
        rounded_up = Add(channels, one)  half = Div(rounded_up, two)
        y = Slice(x, half, channels, one)
    }"""
    model = parse_model(text, one=ints(1), two=ints(2))
    check_normalised(model, "Slice", [random_feed(model, N=n) for n in (0, 1, 3)])


def test_same_padding_computed_in_floats_reaches_the_conv():
    text = """(float[N,3,7,7] x) => (y) {
        shape = Shape(x)  size = Slice(shape, two, four)  real = Cast<to=1>(size)
        steps = Div(real, stride)  outputs = Ceil(steps)  covered = Mul(outputs, stride)
        missing = Sub(covered, real)  after = Cast<to=7>(missing)
        pads = Concat<axis=0>(zeros, after)
        p = Pad(x, pads)
        y = Conv<strides=[2,2]>(p, w)
    }"""
    constants = {"two": ints(2), "four": ints(4), "zeros": ints(*[0] * 6), "stride": 2.0}
    check_normalised(parse_model(text, w=(2, 3, 2, 2), **constants), "Conv")


def test_a_large_weight_is_looked_up_in_its_palette_once():
    text = """(float[2,1024] x) => (y) {
        index = Cast<to=6>(codes)  w = Gather(palette, index)  y = MatMul(x, w)
    }"""
    codes = np.random.default_rng(0).integers(0, 16, (1024, 512), dtype=np.int8)
    check_normalised(parse_model(text, palette=(16,), codes=codes), "MatMul")


def test_the_shape_of_a_scalar_is_a_constant():
    text = "(float x) => (y, z) { unread = Neg(x)  y = Shape(unread)  z = Abs(x) }"
    assert not op_counts(normalise(parse_model(text)).model).keys() & {"Neg", "Shape"}
