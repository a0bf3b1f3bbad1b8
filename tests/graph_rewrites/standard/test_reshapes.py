import contextlib
import itertools

import numpy as np
import pytest
from onnx import numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, RuntimeException

from ort_triton.graph_rewrites import rewrite_model

from support.graphs import (
    assert_equivalent,
    assert_outputs_agree,
    ints,
    op_counts,
    parse_model,
    random_feed,
    run_reference,
)
from support.normalising import check_normalised


@pytest.mark.parametrize(
    ("parts", "target", "batches"),
    [
        ("b, s, two, three", [0, 0, 2, 3], (0, 2)),
        ("b, s, rest, three", [0, 0, 2, 3], (2,)),
        ("rows, six", [-1, 6], (0, 2)),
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
        leading = Shape<end=2>(x)  target = Concat<axis=0>(leading, six)
        r = Reshape<allowzero=1>(p, target)  y = Relu(r)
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


def feeds_that_run(model, **sizes):
    """Every combination of the sizes that the model accepts."""
    feeds = []
    for values in itertools.product(*sizes.values()):
        feed = random_feed(model, **dict(zip(sizes, values, strict=True)))
        with contextlib.suppress(Fail, RuntimeException):
            run_reference(model, feed)
            feeds.append(feed)
    return feeds


@pytest.mark.parametrize("allowzero", [0, 1])
@pytest.mark.parametrize(
    ("source", "parts"),
    [
        ("3,4", "n, rest"),
        ("3,4", "rest, n"),
        ("3,4", "n, four"),
        ("M,4", "n, four"),
        ("M,4", "rest, m"),
        ("M,4", "m, n"),
        ("4,M", "m, rest"),
        ("4,M", "n, m"),
        ("4,M", "three, m"),
    ],
)
def test_a_computed_size_may_be_zero(source, parts, allowzero):
    text = f"""(float[{source}] x, float[N] other) => (float[?,?] y, int64[2] size) {{
        n = Shape(other)  all = Shape(x)  m = Gather(all, at)  to = Concat<axis=0>({parts})
        r = Reshape<allowzero={allowzero}>(x, to)  y = Neg(r)  size = Shape(r)
    }}"""
    sizes = {"rest": ints(-1), "three": ints(3), "four": ints(4), "at": ints(source[0] == "4")}
    model = parse_model(text, **sizes)
    feeds = feeds_that_run(model, M=[3], N=[0, 1, 2, 3, 4]) + feeds_that_run(model, M=[0], N=[2])
    assert feeds
    assert_equivalent(rewrite_model(model).model, model, feeds)


def test_a_later_reshape_may_prove_that_a_size_is_not_zero():
    text = """(float[B,2,S,3] x) => (float[?,?,?,?] y) {
        b = Shape<end=1>(x)  s = Shape<start=2, end=3>(x)
        flat = Concat<axis=0>(rest, s, three)  r = Reshape(x, flat)  t = Transpose<perm=[0,2,1]>(r)
        last = Shape<start=2>(t)  back = Concat<axis=0>(b, two, three, s)  u = Reshape(t, back)
        wanted = Concat<axis=0>(b, two, three, last)  y = Expand(u, wanted)
    }"""
    model = parse_model(text, rest=ints(-1), two=ints(2), three=ints(3))
    rewritten = rewrite_model(model).model
    assert "Expand" not in op_counts(rewritten)
    assert_equivalent(rewritten, model, feeds_that_run(model, B=[0, 2], S=[0, 1, 4]))


def test_an_unflattened_gemm_does_not_copy_a_dim_of_its_new_source():
    text = """(float[2,S,B,2] x) => (float[?,?,4] y) {
        rows = Reshape(x, flat)  p = Gemm(rows, w)
        b = Shape<start=2, end=3>(x)  s = Shape<start=1, end=2>(x)
        target = Concat<axis=0>(b, s, four)  y = Reshape<allowzero=1>(p, target)
    }"""
    model = parse_model(text, flat=ints(-1, 4), four=ints(4), w=(4, 4))
    feeds = [random_feed(model, B=batch, S=3) for batch in (0, 2)]
    assert_equivalent(rewrite_model(model).model, model, feeds)


@pytest.mark.parametrize("allowzero", [0, 1])
@pytest.mark.parametrize(
    ("last", "parts"),
    [
        (4, "four, a, a"),
        (4, "b, a, four"),
        (4, "rest, b"),
        (1, "rest, b"),
        (4, "a, rest"),
        (4, "rows, rest"),
        (4, "a, b, rest"),
        (4, "rest, zero"),
    ],
)
@pytest.mark.parametrize("before", ["Identity(x)", "Reshape(x, flat)"])
def test_an_empty_tensor_gets_the_shape_that_the_kernel_gives_it(before, last, parts, allowzero):
    text = f"""(float[A,B,{last}] x) => (int64[?] size, float[] y) {{
        a = Shape<end=1>(x)  b = Shape<start=1, end=2>(x)  rows = Mul(a, b)  t = {before}
        to = Concat<axis=0>({parts})  r = Reshape<allowzero={allowzero}>(t, to)
        y = Neg(r)  size = Shape(r)
    }}"""
    model = parse_model(text, rest=ints(-1), four=ints(4), zero=ints(0), flat=ints(-1, last))
    rewritten = rewrite_model(model).model
    for feed in feeds_that_run(model, A=[0, 2], B=[0, 2]):
        assert_outputs_agree(run_reference(rewritten, feed), run_reference(model, feed))


@pytest.mark.parametrize(("last", "unflattens"), [("Add(r, x)", True), ("Neg(r)", False)])
def test_a_residual_proves_that_the_length_is_not_zero(last, unflattens):
    text = f"""(float[B,S,4] x) => (float[?,?,?] y) {{
        rows = Reshape(x, flat)  p = Gemm(rows, w)  to = Shape(x)  r = Reshape(p, to)  y = {last}
    }}"""
    model = parse_model(text, flat=ints(-1, 4), w=(4, 4))
    result = rewrite_model(model)
    assert (dict(result.report.fused) == {"MatMul + residual": 1}) == unflattens
    assert_equivalent(result.model, model, feeds_that_run(model, B=[0, 2], S=[0, 3]))


@pytest.mark.parametrize(
    "flattened, axis, left",
    [(2, -1, "Softmax"), (1, -1, "Flatten Softmax Reshape"), (2, 0, "Flatten Softmax Reshape")],
)
def test_a_softmax_from_the_version_converter_loses_its_reshapes(flattened, axis, left):
    text = f"""(float[B,3,4] x) => (float[B,3,4] y) {{
        shape = Shape(x)  rows = Flatten<axis={flattened}>(x)
        p = Softmax<axis={axis}>(rows)  y = Reshape(p, shape)
    }}"""
    check_normalised(parse_model(text), left)
