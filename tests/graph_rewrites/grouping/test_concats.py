"""A Concat is no node where products read its pieces in place."""

import numpy as np
import pytest

from ort_triton import ep

from support.fused import configs, op_types, rewritten
from support.graphs import parse_model, random_feed
from support.sessions import assert_kernels_agree

CONSTANTS = {
    **{"w": (32, 32, 1, 1), "u": (32, 32, 3, 3), "v": (8, 64, 1, 1), "v2": (8, 64, 1, 1)},
    **{"k": (8, 64, 3, 3), "odd": (30, 32, 1, 1), "v62": (8, 62, 1, 1), "v32": (8, 32, 1, 1)},
    **{"scales": np.float32([1, 1, 2, 2]), "m": (4, 8), "n": (16, 5)},
}
PAIR = "a = Conv(x, w) b = Conv<pads=[1,1,1,1]>(a, u)"
JOINED = f"{PAIR} j = Concat<axis=1>(a, b)"
UP = "c = Conv<strides=[2,2]>(a, w) up = Resize(c, , scales)"


def text_of(body, outputs):
    return f"(float[N,32,4,4] x) => ({outputs}) {{ {body} }}"


def readers_of_pieces(model):
    programs = (config.attributes.get("prologues", [[]])[0] for config in configs(model))
    return sum(bool(steps) and steps[-1]["op"] == "Concat" for steps in programs)


@pytest.mark.parametrize(
    ("body", "outputs", "nodes"),
    [
        (f"{JOINED} y = Conv(j, v)", "y", 3),
        (f"{JOINED} y = Conv(j, v) z = Conv(j, v2)", "y, z", 4),
        (
            f"{PAIR} p, q = Split<axis=1, num_outputs=2>(a) j = Concat<axis=1>(q, b, p)"
            " y = Conv(j, v)",
            "y",
            3,
        ),
        (f"a = Conv(x, w) {UP} j = Concat<axis=1>(up, a) y = Conv(j, v)", "y", 4),
        ("a = MatMul(x, m) b = Relu(a) j = Concat<axis=-1>(a, b) y = MatMul(j, n)", "y", 2),
    ],
    ids=["1x1", "two readers", "views", "a skip", "a MatMul"],
)
def test_no_launch_copies_them(body, outputs, nodes):
    text = text_of(body, outputs)
    model, original = rewritten(text, **CONSTANTS).model, parse_model(text, **CONSTANTS)
    before = ep.launch_count()
    assert_kernels_agree(model, original, [random_feed(original)])
    assert len(op_types(model)) == ep.launch_count() - before == nodes
    assert readers_of_pieces(model) == len(outputs.split(","))


def test_a_wider_window_takes_pieces_that_are_stored():
    model = rewritten(text_of(f"{JOINED} y = Conv(j, k)", "y"), **CONSTANTS).model
    assert op_types(model) == ["FusedConv"] * 3


COPIED = {
    "steps follow it": (f"{JOINED} r = Relu(j) y = Conv(r, v)", "y"),
    "another reader": (f"{JOINED} y = Conv(j, v) z = GlobalMaxPool(j)", "y, z"),
    "misaligned": (
        "a = Conv(x, w) b = Conv(a, odd) j = Concat<axis=1>(a, b) y = Conv(j, v62)",
        "y",
    ),
    "along the rows": (f"{PAIR} j = Concat<axis=2>(a, b) y = Conv(j, v32)", "y"),
    "the model's input": ("a = Conv(x, w) j = Concat<axis=1>(a, x) y = Conv(j, v)", "y"),
    "two to compute": (
        f'a = Conv(x, w) {UP} s = Resize<mode="linear">(c, , scales) j = Concat<axis=1>(up, s)'
        " y = Conv(j, v)",
        "y",
    ),
    "3x3 and one to compute": (
        f"a = Conv(x, w) {UP} j = Concat<axis=1>(up, a) y = Conv(j, k)",
        "y",
    ),
}


@pytest.mark.parametrize("case", COPIED)
def test_where_a_copy_is_better_it_stays_a_node(case):
    model = rewritten(text_of(*COPIED[case]), **CONSTANTS).model
    assert op_types(model).count("FusedElementwise") == 1 and not readers_of_pieces(model)
