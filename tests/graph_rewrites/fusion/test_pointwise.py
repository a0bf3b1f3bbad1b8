"""A 1x1 convolution takes the steps before it as its prologue, or another one as its shortcut."""

import pytest

from support.fused import configs, op_types, rewritten
from support.graphs import parse_model, random_feed
from support.sessions import assert_kernels_agree

WEIGHTS = {"w": (16, 8, 1, 1), "p": (16, 8, 1, 1), "b": (16,), "c": (16,), "k": (16, 8, 3, 3)}
INPUTS = "float[2,8,3,3] x, float[2,8,6,6] z, float[2,8,1,1] g"


def rewritten_and_run(body, outputs="y"):
    text = f"({INPUTS}) => ({outputs}) {{ {body} }}"
    result, original = rewritten(text, **WEIGHTS), parse_model(text, **WEIGHTS)
    assert_kernels_agree(result.model, original, [random_feed(original)])
    return result


@pytest.mark.parametrize("biases", [("", ""), (", b", ""), ("", ", c"), (", b", ", c")], ids=str)
@pytest.mark.parametrize("total", ["Add(m, s)", "Sum(s, m)"])
def test_a_projection_shortcut_joins_the_last_convolution(total, biases):
    convs = "m = Conv(x, w{}) s = Conv<strides=[2,2]>(z, p{})".format(*biases)
    result = rewritten_and_run(f"{convs} t = {total} y = Relu(t)")
    assert op_types(result.model) == ["FusedConv"]
    [name] = result.report.fused
    assert name.startswith("Conv + shortcut") and name.endswith("ReLU")


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        ("m = Conv(x, w) s = Conv(x, p) y = Add(m, s)", "y, s"),
        ("m = Conv(x, w) s = Conv(g, p) y = Add(m, s)", "y"),
        ("m = Conv(x, w) s = Conv<pads=[1,1,1,1]>(x, k) y = Add(m, s)", "y"),
        ("m = Conv(x, w) s = Conv(x, p) y = Sub(m, s)", "y"),
        ("m = Conv(x, w) s = Conv(x, p) y = Sum(m, s, m)", "y"),
        ("m = Conv(x, w) y = Add(m, m)", "y"),
    ],
    ids=["also an output", "broadcast", "3x3", "difference", "three terms", "doubled"],
)
def test_look_alikes_are_not_shortcuts(body, outputs):
    result = rewritten_and_run(body, outputs)
    assert not any("shortcut" in config.attributes for config in configs(result.model))


@pytest.mark.parametrize("prologue", ["h = Mul(g, x)", "s = Add(x, g) h = Relu(s)"])
def test_the_steps_before_become_the_prologue(prologue):
    result = rewritten_and_run(f"{prologue} y = Conv(h, w, b)")
    assert op_types(result.model) == ["FusedConv"]


def test_a_wider_window_would_repeat_the_prologue_for_each_tap():
    result = rewritten_and_run("h = Mul(g, x) y = Conv(h, k)")
    assert op_types(result.model) == ["FusedElementwise", "FusedConv"]
