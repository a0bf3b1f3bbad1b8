"""Arithmetic that is done for what it loses still loses it, in bodies and in kernels."""

import numpy as np
import pytest

from ort_triton.graph_rewrites import rewrite_model

from support.fused import op_types
from support.graphs import assert_equivalent, parse_model
from support.sessions import assert_kernels_agree, open_session

MAGIC = 1.5 * 2**23
NORM = "BatchNormalization<epsilon=0.0>"
CHANNELS = 32
# Sixteenths make every sum exact, in any order, and the offset keeps it off the ties.
X = (np.random.default_rng(0).integers(-40, 40, (1, CHANNELS, 4, 4)) / 16).astype(np.float32)
X[:, 0] += 1 / 64
W = np.random.default_rng(1).choice([-1, 1], (CHANNELS, CHANNELS, 1, 1)).astype(np.float32)


@pytest.mark.parametrize(
    "body",
    [
        "c = Conv(x, w)  a = Add(c, up)  y = Add(a, down)",
        "c = Conv(x, w, quarters)  a = Add(c, up)  y = Sub(a, up)",
        "c = Conv(x, w, ups)  y = Add(c, down)",
        "c = Conv(x, w)  a = Add(c, up)  m = Mul(a, four)  y = Sub(m, fourfold)",
        "c = Conv(x, w)  s = Mul(c, step)  a = Add(s, twelve)  y = Sub(a, twelve)",
        f"c = Conv(x, w)  n = {NORM}(c, ones, ups, zeros, ones)  y = Add(n, down)",
        f"n = {NORM}(x, ones, quarters, zeros, ones)  a = Add(n, up)  y = Add(a, down)",
        "c = Conv(x, w)  a = Mul(c, huge)  y = Mul(a, tiny)",
        "c = Conv(x, w)  a = Mul(c, tiny)  b = Mul(a, step)  d = Mul(b, huge)  y = Div(d, step)",
        "c = MatMul(x, square)  a = Add(c, up)  y = Add(a, down)",
    ],
)
def test_fp32(body):
    numbers = {"up": MAGIC, "down": -MAGIC, "four": 4, "fourfold": 4 * MAGIC, "twelve": 12}
    powers = {"step": 2.0**-20, "huge": 2.0**126, "tiny": 2.0**-126}
    fills = {"ups": MAGIC, "quarters": 0.25, "ones": 1, "zeros": 0}
    vectors = {name: [fill] * CHANNELS for name, fill in fills.items()}
    text = f"(float[1,{CHANNELS},4,4] x) => (y) {{ {body} }}"
    model = parse_model(text, w=W, square=W[:4, :4, 0, 0], **numbers, **powers, **vectors)
    rewritten = rewrite_model(model).model
    assert_equivalent(rewritten, model, [{"x": X}])
    assert_kernels_agree(rewritten, model, [{"x": X}])


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("a = Add(c, k)  y = Sub(a, k)", np.rint),
        ("a = Add(k, c)  m = Max(a, k)  y = Add(m, minus)", lambda c: np.rint(c).clip(0)),
        ("a = Mul(c, big)  y = Div(a, big)", lambda c: np.where(abs(c) < 8, c, c * np.inf)),
    ],
)
def test_fp16(steps, expected):
    text = f"(float16[1,{CHANNELS},4,4] x) => (y) {{ c = Conv(x, w)  {steps} }}"
    model = parse_model(text, dtype=np.float16, w=W.tolist(), k=1536, minus=-1536, big=8192)
    rewritten = rewrite_model(model).model
    assert op_types(rewritten) == ["FusedConv", steps[4:7], "FusedElementwise"]
    (y,) = open_session(rewritten).run(None, {"x": X.astype(np.float16)})
    np.testing.assert_array_equal(y, expected(np.einsum("oi,nihw->nohw", W[..., 0, 0], X)))


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("a = Sum(x, k)  y = Sub(a, k)", lambda x, k: (x + k) - k),
        ("a = Sub(k, x)  y = Sub(k, a)", lambda x, k: k - (k - x)),
        ("a = Add(x, k)  r = Relu(a)  y = Sub(r, k)", lambda x, k: (x + k).clip(0) - k),
        ("a = Sub(x, k)  b = Abs(a)  y = Sub(b, k)", lambda x, k: abs(x - k) - k),
        ("a = Add(x, k)  n = Neg(a)  y = Sum(k, n)", lambda x, k: k - (x + k)),
        ("a = Add(x, k)  m = Mul(a, half)  y = Sub(m, less)", lambda x, k: (x + k) / 2 - k / 2),
        ("a = Add(x, k)  b = Sub(a, less)  y = Sub(b, less)", lambda x, k: (x + k) - k / 2 - k / 2),
        ("a = Add(x, fed)  y = Sub(a, fed)", lambda x, k: (x + k) - k),
    ],
)
@pytest.mark.parametrize("k", [[1536] * 4, [0, 0, 1536, 0]], ids=["all", "one"])
def test_fp16_however_the_constant_is_added_and_undone(steps, expected, k):
    x, k = X[0, 0].astype(np.float16), np.float16(k)
    text = f"(float16[4,4] x, float16[4] fed) => (y) {{ {steps} }}"
    model = parse_model(text, dtype=np.float16, k=k, less=k / 2, half=0.5)
    (y,) = open_session(rewrite_model(model).model).run(None, {"x": x, "fed": k})
    np.testing.assert_array_equal(y, expected(x, k))


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("c = Conv(x, w)  a = Add(c, up)  y = Sub(a, up)", "FusedConv Add FusedElementwise"),
        ("c = Conv(x, w)  a = Sum(c, up)  y = Sub(a, up)", "FusedConv Sum FusedElementwise"),
        ("c = Conv(x, w)  a = Add(c, last)  y = Sub(a, last)", "FusedConv Add FusedElementwise"),
        ("c = Conv(x, w)  a = Add(c, fed)  y = Sub(a, fed)", "FusedConv Add FusedElementwise"),
        ("c = Conv(x, w)  a = Add(c, fed)  y = Add(a, fed)", "FusedConv"),
        ("c = Conv(x, w, ups)  y = Sub(c, up)", "Conv FusedElementwise"),
        ("c = Conv(x, w)  r = Relu(c)  a = Add(r, up)  y = Sub(a, up)", "FusedConv"),
    ],
)
def test_no_product_starts_its_sum_from_the_constant(body, left):
    text = f"(float[1,{CHANNELS},4,4] x, float[1] fed) => (y) {{ {body} }}"
    model = parse_model(text, w=W, up=MAGIC, ups=[MAGIC] * CHANNELS, last=[0, 0, 0, MAGIC])
    assert op_types(rewrite_model(model).model) == left.split()


def test_a_large_fp16_constant_that_is_not_undone_is_fused():
    text = "(float16[4] x) => (y) { a = Sub(x, k)  y = Div(a, k) }"
    model = parse_model(text, dtype=np.float16, k=127.5)
    assert op_types(rewrite_model(model).model) == ["FusedElementwise"]


@pytest.mark.parametrize(
    "body",
    [
        "d = Div(r, root)  e = Erf(d)  p = Add(e, one)  m = Mul(r, p)  y = Mul(m, half)",
        """m = ReduceMean(r, last)  d = Sub(r, m)  s = Mul(d, d)  v = ReduceMean(s, last)
           e = Add(v, half)  q = Sqrt(e)  y = Div(d, q)""",
        """s = Mul(x, x)  v = ReduceMean(s, last)  h = Cast<to=16>(v)  u = Cast<to=1>(h)
           e = Add(u, half)  q = Sqrt(e)  y = Div(x, q)""",
    ],
    ids=["before GELU", "before LayerNorm", "inside RMSNorm"],
)
def test_a_trip_through_a_narrower_type_is_kept(body):
    text = f"(float[3,8] x) => (y) {{ n = Cast<to=16>(x)  r = Cast<to=1>(n)  {body} }}"
    model = parse_model(text, root=2**0.5, one=1, half=0.5, last=np.int64([-1]))
    assert_equivalent(rewrite_model(model).model, model)
