"""A norm of few rows is part of the product that reads it."""

import numpy as np
import pytest

from ort_triton import ep, rewrite_model

from support.fused import op_types, rewritten
from support.graphs import (
    assert_equivalent,
    assert_outputs_agree,
    ints,
    parse_model,
    random_feed,
    run_reference,
)
from support.sessions import open_session

CONSTANTS = {
    **{"w": (16, 24), "v": (16, 8), "square": (16, 16), "stack": (2, 16, 24), "narrow": (8, 24)},
    **{"g": (16,), "b": (16,), "c": (24,), "plane": (3, 16), "two": 2.0, "tiny": 1e-3},
    **{"flat": ints(-1, 16), "halved": ints(-1, 8), "last": ints(-1), "index": ints(-1)[0]},
    **{"one": ints(1), "end": ints(2**62), "start": ints(-(2**62))},
}
ROWS = "float[B,3,16] x"
LAYER_NORM = "n = LayerNormalization<axis=2, epsilon=0.01>(x, g, b)"
RMS_NORM = """p = Pow(x, two) m = ReduceMean(p, last) e = Add(m, tiny) r = Sqrt(e) q = Div(x, r)"""
APART = ["FusedLayerNorm", "FusedMatMul"]

JOINED = {
    "layer norm": f"{LAYER_NORM} y = MatMul(n, w)",
    "rms norm": f"{RMS_NORM} n = Mul(g, q) y = MatMul(n, w)",
    "no affine": f"{RMS_NORM} y = MatMul(q, w)",
    "a sum before": "s = Add(x, plane) n = LayerNormalization(s, g) y = MatMul(n, w)",
    "a residual": f"{LAYER_NORM} p = MatMul(n, square) y = Add(p, x)",
    "a scale for each row": f"{LAYER_NORM} s = Mul(n, plane) a = Add(s, x) y = MatMul(a, w)",
    "a gate": f"{LAYER_NORM} h = MatMul(n, w) l, r = Split<axis=2, num_outputs=2>(h) y = Mul(l, r)",
    "flattened": f"{LAYER_NORM} f = Reshape(n, flat) s = Mul(f, g) y = Gemm(s, w, c)",
    "last token": f"{LAYER_NORM} t = Gather<axis=1>(n, index) y = MatMul(t, w)",
    "a new axis": f"{RMS_NORM} u = Unsqueeze(q, one) y = MatMul(u, w)",
    "last tokens": f"{RMS_NORM} n = Mul(q, g) t = Slice(n, one, end, one) y = MatMul(t, w)",
}


def text_of(body, inputs=ROWS, outputs="y"):
    return f"({inputs}) => ({outputs}) {{ {body} }}"


def nodes_of(*parts, dtype=np.float32):
    return op_types(rewritten(text_of(*parts), dtype=dtype, **CONSTANTS).model)


def launches(original, **sizes):
    """In fp16, for which there is a kernel that takes few rows."""
    session = open_session(rewrite_model(original, precision="fp16").model)
    before, feed = ep.launch_count(), random_feed(original, **sizes)
    assert_outputs_agree(session.run(None, feed), run_reference(original, feed), computed_in="f2")
    return ep.launch_count() - before


@pytest.mark.parametrize("name", JOINED)
def test_few_rows_take_one_launch(name):
    original = parse_model(text_of(JOINED[name]), **CONSTANTS)
    model = rewrite_model(original).model
    assert op_types(model) == ["FusedMatMul"]
    assert_equivalent(model, original, [random_feed(original, B=size) for size in (1, 7)])
    assert launches(original) == 1


def test_many_rows_take_two_as_they_would_apart():
    original = parse_model(text_of(JOINED["a residual"]), **CONSTANTS)
    assert launches(original, B=7) == 2


def test_a_model_in_half_precision():
    assert nodes_of(JOINED["last token"], "float16[B,3,16] x", dtype=np.float16) == APART[1:]


def test_a_served_decoders_residual_sum_stays_with_the_product_before():
    body = """p = MatMul(x, square)
        n, "", "", h = com.microsoft.SkipSimplifiedLayerNormalization(p, x, g)
        q = com.microsoft.MatMulNBits<K=16, N=16, bits=4, block_size=16>(n, packed, b)
        y = Add(q, h)"""
    packed = np.random.default_rng(0).integers(0, 256, (16, 1, 8), np.uint8)
    text = text_of(body, outputs="float[B,3,16] y")
    original = parse_model(text, domains=["com.microsoft"], packed=packed, **CONSTANTS)
    result = rewrite_model(original)
    assert list(result.report.fused) == [
        "MatMul + residual",
        "RMSNormalization + scale + 4-bit MatMul + residual",
    ]
    assert_equivalent(result.model, original)
    assert launches(original) == 3  # With the Cast of x.


@pytest.mark.parametrize(("op", "expected"), [("Softmax", APART[1:]), ("Relu", APART)])
def test_the_shape_of_a_norm_is_taken_from_its_input_if_that_is_stored(op, expected):
    body = f"""s = Add(x, z) h = {op}(s) n = LayerNormalization(h, g)
               y = MatMul(n, w) size = Shape(n) k = Expand(two, size)"""
    ops = nodes_of(body, f"{ROWS}, float[C,1,16] z", "y, k")
    assert [op for op in ops if op in APART] == expected


@pytest.mark.parametrize(
    ("rows", "is_joined"),
    [("", True), ("16,", True), ("17,", False), ("B,S,", True), ("B,4,4,", True), ("B,17,", False)],
)
def test_rows_that_are_surely_many_stay_apart(rows, is_joined):
    assert nodes_of(JOINED["rms norm"], f"float[{rows}16] x") == APART[is_joined:]


@pytest.mark.parametrize(("rows", "expected"), [("2", APART[1:]), ("B", APART)])
def test_siblings_repeat_a_norm_only_of_rows_that_are_surely_few(rows, expected):
    body = f"{LAYER_NORM} y = MatMul(n, w) z = MatMul(n, v)"
    assert nodes_of(body, f"float[{rows},3,16] x", "y, z") == [*expected, "FusedMatMul"]


@pytest.mark.parametrize(
    "body",
    [
        f"{LAYER_NORM} p = MatMul(n, square) y = Add(p, n)",
        "n = LayerNormalization<axis=1>(x, plane) y = MatMul(n, w)",
        f"{LAYER_NORM} y = MatMul(n, stack)",
        f"{LAYER_NORM} f = Reshape(n, halved) y = MatMul(f, narrow)",
        f"{LAYER_NORM} t = Slice(n, last, start, last, last) y = MatMul(t, w)",
        f"{LAYER_NORM} t = Transpose<perm=[0,2,1]>(n) y = MatMul(t, plane)",
        f"{LAYER_NORM} f = Reshape(n, flat) y = Gemm<transA=1>(f, z)",
        f"{LAYER_NORM} s = Mul(n, plane) t = Gather<axis=1>(s, index) y = MatMul(t, w)",
        f"{LAYER_NORM} s = Mul(n, other) y = MatMul(s, w)",
    ],
    ids=[
        *("another reader", "two axes", "a batch of weights", "rows are cut", "rows are reversed"),
        *("columns are multiplied", "transA", "a view of a scale for each row", "it may broadcast"),
    ],
)
def test_what_stays_apart(body):
    assert nodes_of(body, f"{ROWS}, float[6,4] z, float[C,1,16] other") == APART


def test_a_norm_that_is_an_output_or_is_stored_in_another_order_stays_apart():
    assert nodes_of(JOINED["layer norm"], ROWS, "y, n") == APART
    body = "t = Transpose<perm=[0,2,1]>(x) n = LayerNormalization(t, g) y = MatMul(n, w)"
    assert nodes_of(body, "float[B,16,3] x") == APART
