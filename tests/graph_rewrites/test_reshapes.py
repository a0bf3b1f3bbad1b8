import numpy as np
import pytest
from onnx import numpy_helper

from support.graphs import ints, parse_model, random_feed
from support.normalising import check_normalised


@pytest.mark.parametrize(
    ("parts", "target", "batches"),
    [
        ("b, s, two, three", [0, 0, 2, 3], (0, 2)),
        ("b, s, rest, three", [0, 0, 2, 3], (2,)),
        ("rows, six", [-1, 6], (0, 2)),
        ("b, rest", [0, -1], (2,)),
    ],
)
def test_computed_target_becomes_constant(parts, target, batches):
    text = f"""(float[B,S,6] x) => (float[{",".join("?" * len(target))}] y) {{
        b = Shape<end=1>(x)  s = Shape<start=1, end=2>(x)  rows = Mul(b, s)
        target = Concat<axis=0>({parts})
        y = Reshape<allowzero=1>(x, target)
    }}"""
    model = parse_model(text, two=ints(2), three=ints(3), six=ints(6), rest=ints(-1))
    result = check_normalised(model, "Reshape", [random_feed(model, B=b, S=5) for b in batches])
    assert numpy_helper.to_array(result.model.graph.initializer[0]).tolist() == target


def test_target_that_swaps_dynamic_dims_stays_computed():
    text = """(float[B,S] x) => (float[?,?] y) {
        shape = Shape(x)  target = Gather(shape, swap)  y = Reshape(x, target)
    }"""
    model = parse_model(text, swap=ints(1, 0))
    check_normalised(model, "Shape Gather Reshape", [random_feed(model, B=2, S=3)])


def test_size_of_an_empty_result_is_not_guessed():
    text = """(float[B,6] x, int64[1] width) => (float[?,?] y) {
        b = Shape<end=1>(x)  target = Concat<axis=0>(b, width)  y = Reshape(x, target)
    }"""
    feed = {"x": np.ones((0, 6), np.float32), "width": ints(7)}
    check_normalised(parse_model(text), "Shape Concat Reshape", [feed])


def test_merged_reshape_does_not_copy_the_wrong_dim():
    text = """(float[N,2,6] x) => (y) {
        a = Reshape(x, first)  b = Unsqueeze(a, last)  y = Reshape(b, second)
    }"""
    model = parse_model(text, first=ints(0, 4, 3), last=ints(-1), second=ints(0, 0, -1))
    check_normalised(model, "Reshape")


@pytest.mark.parametrize(
    ("second", "outputs", "left"),
    [
        ("<perm=[2,0,1]>", "y", "Neg"),
        ("<perm=[2,0,1]>", "y, a", "Transpose Neg"),
        ("<perm=[0,2,1]>", "y", "Transpose Neg"),
        ("", "y", "Transpose Neg"),
        ("<perm=[0,2,1]>", "y, a", "Transpose Transpose Neg"),
    ],
)
def test_transposes_merge(second, outputs, left):
    text = f"""(float[3,3,3] x) => ({outputs}) {{
        a = Transpose<perm=[1,2,0]>(x)  b = Transpose{second}(a)  y = Neg(b)
    }}"""
    check_normalised(parse_model(text), left)


def flattened_gemm(source, attributes="", w=(4, 6), b=(6,)):
    text = f"""(float[{source}] x) => (float[?,?,6] y) {{
        rows = Reshape(x, flat)  p = Gemm{attributes}(rows, w, b)
        leading = Shape<end=2>(x)  target = Concat<axis=0>(leading, six)  r = Reshape(p, target)
        y = Relu(r)
    }}"""
    return parse_model(text, flat=ints(-1, 4), six=ints(6), w=w, b=b)


@pytest.mark.parametrize(
    ("model", "left"),
    [
        (flattened_gemm("B,S,4"), "MatMul Add Relu"),
        (flattened_gemm("B,S,4", "<transB=1>", w=(6, 4)), "MatMul Add Relu"),
        (flattened_gemm("B,S,2,2"), "Reshape MatMul Add Relu"),
        (flattened_gemm("2,3,4", "<alpha=2.0>"), "Reshape Gemm Reshape Relu"),
        (flattened_gemm("2,3,4", b=(6, 6)), "Reshape Gemm Reshape Relu"),
    ],
)
def test_gemm_between_reshapes(model, left):
    check_normalised(model, left, [random_feed(model, B=2, S=3)])
