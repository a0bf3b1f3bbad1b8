"""Positions and masks are made in the kernel that reads them, from the sizes of its tensors."""

import numpy as np
import pytest

from ort_triton.graph_rewrites import rewrite_model

from support.fused import op_types
from support.graphs import assert_equivalent, ints, parse_model, random_feed
from support.sessions import assert_kernels_agree

# ONNX Runtime 1.30 counts a Range's elements in float64.
NUMBERS = {"zero": 0, "one": 1, "minus": -1, "back": -3, "huge": 2**52 + 1}
CONSTANTS = {name: np.int64(n) for name, n in NUMBERS.items()} | {"last": ints(1), "w": (20, 4)}
SIZES = "s = Shape(x)  h = Gather(s, zero)  n = Gather(s, one)"


def model_of(nodes):
    text = f"(float[H,W] x) => (y) {{ {SIZES}  {nodes} }}"
    return parse_model(text, **{name: c for name, c in CONSTANTS.items() if name in text})


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Range(zero, n, one)",
        "y = Range(n, h, back)",
        "e = Add(huge, n)  y = Range(huge, e, one)",
        "a = Cast<to=6>(h)  b = Cast<to=6>(n)  d = Cast<to=6>(one)  y = Range(a, b, d)",
        "r = Range(zero, n, one)  f = Cast<to=1>(r)  y = Mul(x, f)",
        "r = Range(zero, n, one)  y = Gather(w, r)",
        """r = Range(zero, h, one)  rows = Unsqueeze(r, last)  cols = Range(zero, n, one)
        d = Sub(rows, cols)  near = Less(d, one)  z = Neg(x)  y = Where(near, x, z)""",
        "c = Cast<to=7>(x)  y = Mul(c, n)",
        "c = ConstantOfShape(s)  y = Concat<axis=1>(x, c)",
        "c = ConstantOfShape<value=float[1] {-inf}>(s)  t = Trilu(c, one)  y = Add(x, t)",
        "c = ConstantOfShape<value=bool[1] {1}>(s)  y = Trilu<upper=0>(c)",
        "y = ConstantOfShape<value=int64[1] {9007199254740993}>(s)",
        "k = Sub(n, h)  y = Trilu<upper=0>(x, k)",
        "y = Trilu(x, minus)",
    ],
)
def test_is_one_kernel(nodes):
    model = model_of(nodes)
    result = rewrite_model(model).model
    feeds = [random_feed(model, H=h, W=w) for h, w in ((5, 18), (16, 1), (1, 1), (7, 3))]
    assert op_types(result) == ["FusedElementwise"]
    assert_equivalent(result, model, [*feeds, random_feed(model, H=0, W=0)])
    assert_kernels_agree(result, model, feeds)


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ("a = Cast<to=1>(h)  b = Cast<to=1>(n)  y = Range(a, b, a)", "in floats"),
        ("y = Range(zero, n, h)", "its delta"),
        ("m = ArgMax<keepdims=0>(x)  e = Gather(m, zero)  y = Range(zero, e, one)", "its limit"),
    ],
)
def test_a_range_stays_with_a_reason(nodes, reason):
    left = rewrite_model(model_of(nodes)).report.left_alone
    assert [reason in entry.reason for entry in left if entry.op_type == "Range"] == [True]
