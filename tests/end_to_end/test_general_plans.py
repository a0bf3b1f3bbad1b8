"""Ordinary graphs need no later plan, even if their first request has the least sizes."""

import re
from unittest import mock

import pytest

from ort_triton import rewrite_model, warm_up
from ort_triton.ep.bridge import answers
from ort_triton.ep.compile import compiler

from support.graphs import ints, parse_model, random_feed
from support.sessions import assert_runs_like, open_session

CONSTANTS = {
    "w": (4, 4, 3),
    "w1": (4, 4, 1),
    "w4": (4, 4, 4),
    "m": (4, 4),
    "gates": (1, 12, 4),
    **{name: ints(n) for n, name in enumerate(["zero", "one", "two", "three", "four"])},
    "back": ints(-1),
    "few_back": ints(-6),
    "least": ints(-(2**63)),
    "end": ints(2**63 - 1),
    "zeros": ints(0, 0, 0, 0, 0),
    "margins": ints(0, 0, 2, 0, 0, 1),
    "half": [1, 1, 0.5],
    "more": [1, 1, 1.5],
    "twice": [1, 1, 2],
    "fixed": ints(4, 6),
}
LENGTH = "n = Shape<start=2>(x)"
TO_A_MULTIPLE = f"""{LENGTH}  over = Mod(n, four)  lacks = Sub(four, over)  extra = Mod(lacks, four)
    pads = Concat<axis=0>(zeros, extra)"""
LIKE_Z = "s = Shape<end=2>(x)  n = Shape<start=2>(z)  sizes = Concat<axis=0>(s, n)"
FIXED = "s = Shape<end=1>(x)  sizes = Concat<axis=0>(s, fixed)"

# What computes `h` from x of [N, 4, L] and z of [N, 4, M], and the least L that is ordinary.
GRAPHS = {
    "strided": ("h = Conv<strides=[2]>(x, w)", 3),
    "same": ('h = Conv<strides=[3], auto_pad="SAME_LOWER">(x, w4)', 1),
    "same pointwise": ('h = Conv<strides=[2], auto_pad="SAME_UPPER">(x, w1)', 1),
    "patches": ("h = Conv<strides=[4]>(x, w4)", 4),
    "transposed": ("h = ConvTranspose<strides=[2], pads=[1,1]>(x, w4)", 1),
    "same transposed": ('h = ConvTranspose<strides=[2], auto_pad="SAME_UPPER">(x, w)', 1),
    "ceil mode": ("h = MaxPool<kernel_shape=[3], strides=[2], pads=[1,1], ceil_mode=1>(x)", 1),
    "ceil halves": ("h = AveragePool<kernel_shape=[2], strides=[2], ceil_mode=1>(x)", 1),
    "same pool": ('h = AveragePool<kernel_shape=[3], strides=[2], auto_pad="SAME_UPPER">(x)', 1),
    "to a multiple": (f"{TO_A_MULTIPLE}  p = Pad(x, pads)  h = Conv<strides=[4]>(p, w4)", 1),
    "reflected to a multiple": (f'{TO_A_MULTIPLE}  h = Pad<mode="reflect">(x, pads)', 3),
    "padded and cropped": (
        f"{TO_A_MULTIPLE}  p = Pad(x, pads)  c = Conv(p, w1)  h = Slice(c, zero, n, two)",
        1,
    ),
    "reflected": ('p = Pad<mode="reflect">(x, margins)  h = Conv(p, w)', 3),
    "edge": ('h = Pad<mode="edge">(x, margins)', 1),
    "halved": ('h = Resize<mode="linear">(x, "", half)', 2),
    "by a fraction": ('h = Resize(x, "", more)', 2),
    "aligned corners": (
        'h = Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, "", twice)',
        1,
    ),
    "nearest like another": (f'{LIKE_Z}  r = Resize(x, "", "", sizes)  h = Add(r, z)', 1),
    "linear like another": (
        f"""{LIKE_Z}  r = Resize<mode="linear", coordinate_transformation_mode="pytorch_half_pixel">
            (x, "", "", sizes)  h = Add(r, z)""",
        1,
    ),
    "to a fixed size": (f'{FIXED}  h = Resize<mode="linear">(x, "", "", sizes)', 1),
    "cache": (
        """all = Concat<axis=2>(z, x)  q = Transpose<perm=[0,2,1]>(x)  s = MatMul(q, all)
        p = Softmax(s)  v = Transpose<perm=[0,2,1]>(all)  h = MatMul(p, v)""",
        1,
    ),
    "last": ("c = Conv(x, w1)  h = Slice(c, back, end, two)", 1),
    "shifted": ("a = Slice(x, one, end, two)  b = Slice(x, zero, back, two)  h = Sub(a, b)", 2),
    "every other": ("h = Slice(x, zero, end, two, two)", 1),
    "first few": ("h = Slice(x, zero, four, two)", 1),
    "last few": ("h = Slice(x, few_back, end, two)", 1),
    "reversed": ("h = Slice(x, back, least, two, back)", 1),
    "spread": ("a = ReduceMean(x, two)  h = Mul(a, z)", 1),
    "recurrent": (
        "t = Transpose<perm=[2,0,1]>(x)  h = GRU<hidden_size=4>(t, gates, gates)",
        1,
    ),
    "flat": ("t = Transpose<perm=[0,2,1]>(x)  f = Flatten<axis=2>(t)  h = MatMul(f, m)", 1),
}
SIZES = [(1, 1, 2), (2, 8, 16), (3, 5, 12), (1, 14, 7)]


def model_of(body):
    words = set(re.findall(r"\w+", body))
    inputs = "float[N,4,L] x" + ", float[N,4,M] z" * ("z" in words)
    used = {name: value for name, value in CONSTANTS.items() if name in words}
    return parse_model(f"({inputs}) => (y) {{ {body}  y = Tanh(h) }}", **used)


@pytest.mark.parametrize("name", GRAPHS)
def test_the_first_plans_serve_every_size(name):
    body, shortest = GRAPHS[name]
    model = model_of(body)
    rewritten = rewrite_model(model).model
    feeds = [random_feed(model, N=n, L=max(x, shortest), M=z) for n, x, z in SIZES]
    session = open_session(rewritten)
    with mock.patch.object(compiler, "compile_ahead"):
        warm_up(session, feeds=feeds[:1])
    with mock.patch.object(answers, "plans_for", side_effect=AssertionError("it plans again")):
        for feed in feeds[1:]:
            assert_runs_like(session, model, feed)
