"""A user's RMSNorm, with its pattern, and models that spell it out."""

import pytest
import triton
import triton.language as tl

import ort_triton
from ort_triton.graph_rewrites.patterns import pattern
from ort_triton.ops.planning import registry

from .graphs import ints, parse_model

RMS_NORM = """<opset_import: ["": 18]>
RMSNorm <eps> (x, weight) => (y) {
    two = Constant<value_float = 2.0>()  last = Constant<value_ints = [-1]>()
    eps = Constant<value_float: float = @eps>()
    squares = Pow(x, two)  mean = ReduceMean(squares, last)  safe = Add(mean, eps)
    root = Sqrt(safe)  unit = Div(x, root)  y = Mul(unit, weight)
}"""

NORM = """p = Pow(h, two)  m = ReduceMean(p, last)  s = Add(m, eps)  r = Sqrt(s)  u = Div(h, r)
    ["norm"] n = Mul(u, g)"""


@triton.jit
def rms_norm_kernel(x, weight, y, width, eps, BLOCK: tl.constexpr):
    start, cols = tl.program_id(0).to(tl.int64) * width, tl.arange(0, BLOCK)
    row = tl.load(x + start + cols, cols < width, other=0).to(tl.float32)
    row *= tl.rsqrt(tl.sum(row * row) / width + eps)
    tl.store(y + start + cols, row * tl.load(weight + cols, cols < width), cols < width)


def rms_norm(plan, x, weight, *, eps: float):
    y, width = plan.output(x.shape), x.shape[-1]
    if weight.shape != (width,):
        raise ValueError("the weight is not one row")
    block = triton.next_power_of_2(width)
    plan.launch(rms_norm_kernel, x.size // width, x, weight, y, width, eps, block)


@pytest.fixture(autouse=True)
def own_registries(monkeypatch):
    """RMSNorm is an op, and whatever else a test registers ends with it."""
    monkeypatch.setattr(registry, "_ops", dict(registry.registered_ops()))
    monkeypatch.setattr(pattern, "_registered", {})
    ort_triton.register_op("RMSNorm")(rms_norm)


def between_products(nodes=NORM, outputs="y", element="float", tail="y = MatMul(n, v)", **changes):
    """`nodes` make n from h."""
    text = f"({element}[B,S,8] x) => ({outputs}) {{ h = MatMul(x, w)  {nodes}  {tail} }}"
    constants = {"w": (8, 8), "v": (8, 8), "g": (8,), "two": 2.0, "eps": 0.25, "last": ints(-1)}
    return parse_model(text, **constants | changes)
