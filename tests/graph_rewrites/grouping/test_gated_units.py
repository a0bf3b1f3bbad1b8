"""However a gated unit is spelled, it is one product with an epilogue."""

import pytest

from ort_triton import ep

from support.fused import op_types, rewritten
from support.graphs import ints, parse_model, random_feed
from support.sessions import assert_kernels_agree

CONSTANTS = {
    **{"w": (16, 48), "b": (48,), "wg": (16, 24), "wu": (16, 24), "bg": (24,), "thin": (16, 1)},
    **{"zero": ints(0), "one": ints(1), "two": ints(2), "half": ints(24), "end": ints(48)},
    **{"first": ints(0)[0], "second": ints(1)[0], "last": ints(-1)},
    **{"pairs": ints(0, 0, 24, 2), "halves": ints(0, 0, 2, 24), "heads": ints(0, 0, 4, 12)},
}
PACKED = "p = MatMul(x, w) h = Add(p, b)"
SPLIT = f"{PACKED} g, u = Split<axis=-1, num_outputs=2>(h)"
SIBLINGS = "p = MatMul(x, wg) g = Add(p, bg) u = MatMul(x, wu)"
SWIGLU = "s = Sigmoid(g) a = Mul(g, s) y = Mul(a, u)"


def run(body, outputs="y", inputs="float[B,S,16] x", **constants):
    """The nodes, and how many launches they take."""
    text, constants = f"({inputs}) => ({outputs}) {{ {body} }}", constants or CONSTANTS
    model, original = rewritten(text, **constants).model, parse_model(text, **constants)
    before = ep.launch_count()
    assert_kernels_agree(model, original, [random_feed(original)])
    return op_types(model), ep.launch_count() - before


SPELLINGS = {
    "split": SPLIT,
    "slices": f"{PACKED} u = Slice(h, zero, half, last) g = Slice(h, half, end, last)",
    "steps": f"{PACKED} g = Slice(h, zero, end, last, two) u = Slice(h, one, end, last, two)",
    "pairs": f"{PACKED} r = Reshape(h, pairs) g = Gather<axis=3>(r, first)"
    " u = Gather<axis=3>(r, second)",
    "halves": f"{PACKED} r = Reshape(h, halves) g, u = Split<axis=2, num_outputs=2>(r)",
    "siblings": SIBLINGS,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling(spelling):
    assert run(f"{SPELLINGS[spelling]} {SWIGLU}") == (["FusedMatMul"], 1)


@pytest.mark.parametrize(
    "gate",
    ["a = Tanh(g) c = Relu(u) m = Mul(c, a) y = Add(m, bg)", "m = Mul(g, u) y = Sub(m, g)"],
    ids=["steps on every side", "a part is read again"],
)
def test_any_steps(gate):
    assert run(f"{SPLIT} {gate}") == (["FusedMatMul"], 1)


def test_a_convolution_and_a_glu():
    body = "h = Conv(x, w, b) u, g = Split<axis=1, num_outputs=2>(h) s = Sigmoid(g) y = Mul(u, s)"
    assert run(body, inputs="float[B,8,T] x", w=(32, 8, 1), b=(32,)) == (["FusedConv"], 1)


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        (f"{SPLIT} {SWIGLU}", "y, u"),
        (f"{PACKED} r = Reshape(h, heads) g, u = Split<axis=3, num_outputs=2>(r) {SWIGLU}", "y"),
        (f"{PACKED} g = Slice(h, zero, end, last, two) y = Relu(g)", "y"),
        (f"{SPLIT} {SWIGLU} t = Transpose(y)", "t"),
    ],
    ids=["a part is an output", "halves of each head", "no gate follows", "a move follows"],
)
def test_what_the_kernel_cannot_gate_is_a_node_of_its_own(body, outputs):
    assert run(body, outputs) == (["FusedMatMul", "FusedElementwise"], 2)


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        (f"{SIBLINGS} {SWIGLU}", "y, s"),
        (f"g = MatMul(x, thin) u = MatMul(x, wu) {SWIGLU}", "y"),
        (f"{SIBLINGS} {SWIGLU} n = Neg(x) z = MatMul(n, wu)", "y, z"),
    ],
    ids=["the gate is an output", "different widths", "a shared weight"],
)
def test_siblings_that_stay_apart(body, outputs):
    text = f"(float[B,S,16] x) => ({outputs}) {{ {body} }}"
    assert "product merged with its siblings" not in rewritten(text, **CONSTANTS).report.simplified
