import numpy as np
import pytest

from support.graphs import ints, parse_model, random_feed
from support.normalising import check_normalised, normalise

CONSTANTS = {
    "zero": ints(0),
    "one": ints(1),
    "minus": ints(-1),
    "far": ints(2**63 - 1),
    "before": ints(-(2**63) + 1),
    "same": ints(0, 3),
    "in_order": ints(0, 1, 2),
    "shuffled": ints(0, 2, 1),
    "no_pads": ints(0, 0, 0, 0),
    "shifting": ints(0, 1, 0, -1),
    "ratio": 0.5,
    "off": np.False_,
}


def between_two_nodes(line):
    text = f"(float[N,3] x) => (float[N,3] y) {{ a = Abs(x)  {line}  y = Neg(b) }}"
    return parse_model(text, **CONSTANTS)


@pytest.mark.parametrize(
    "line",
    [
        "b = Identity(a)",
        "b = Dropout(a)",
        "b, mask = Dropout(a, ratio, off)",
        "b = Cast<to=1>(a)",
        "b = CastLike(a, ratio)",
        "b = Reshape(a, same)",
        "b = Flatten(a)",
        "b = Transpose<perm=[0,1]>(a)",
        "b = Expand(a, one)",
        "s = Shape(x)  b = Expand(a, s)",
        "b = Concat<axis=1>(a)",
        "b = Slice(a, zero, far)",
        "b = Slice(a, zero, far, one)",
        "b = Gather<axis=1>(a, in_order)",
        "b = Pad(a, no_pads)",
    ],
)
def test_no_op_is_removed(line):
    result = check_normalised(between_two_nodes(line), "Abs Neg")
    assert result.report.simplified["no-op removed"] == 1
    assert not result.model.graph.initializer


@pytest.mark.parametrize(
    ("op_type", "line"),
    [
        ("Slice", "b = Slice(a, minus, before, one, minus)"),
        ("Slice", "b = Slice(a, zero, one)"),
        ("Gather", "b = Gather<axis=1>(a, shuffled)"),
        ("Pad", "b = Pad(a, shifting)"),
    ],
)
def test_lookalike_stays(op_type, line):
    check_normalised(between_two_nodes(line), f"Abs {op_type} Neg")


def test_dropout_stays_if_it_may_train_or_its_mask_is_read():
    text = """(float[3] x, bool training) => (y, z, mask) {
        y = Dropout(x, ratio, training)
        z, mask = Dropout(x)
    }"""
    model = parse_model(text, ratio=0.5)
    check_normalised(model, "Dropout Dropout", [random_feed(model) | {"training": np.array(False)}])


def test_outputs_keep_their_names():
    text = """(float[3] x) => (copy, first, second, constant) {
        copy = Cast<to=1>(x)
        r = Relu(x)  first = Identity(r)  second = Identity(r)
        constant = Identity(w)
    }"""
    check_normalised(parse_model(text, w=(3,)), "Identity Relu Identity")


def test_subgraphs_follow_a_renamed_value():
    text = """(float[3] x, bool flag) => (y, copy) {
        r = Relu(x)
        i = Identity(r)
        z = If(flag) <
            then_branch = yes () => (float[3] y) { y = Neg(i) },
            else_branch = no () => (float[3] e) { e = Abs(r) }
        >
        y = Identity(z)
        copy = Identity(r)
    }"""
    model = parse_model(text)
    feeds = [random_feed(model) | {"flag": np.array(flag)} for flag in (True, False)]
    check_normalised(model, "Relu If", feeds)


@pytest.mark.parametrize(("stride", "is_copy"), [(3, True), (2, False)])
def test_as_strided_in_order_is_removed(stride, is_copy):
    text = """(float[N,3] x) => (float[N,3] y) {
        flat = Reshape(x, minus)
        shape = Shape(x)  n = Gather(shape, zero)  rows = Range(zero, n, one)
        starts = Mul(rows, stride)  column = Unsqueeze(starts, minus)  at = Add(column, offsets)
        copy = Gather(flat, at)
        y = Neg(copy)
    }"""
    scalars = {"zero": np.int64(0), "one": np.int64(1), "stride": np.int64(stride)}
    model = parse_model(text, minus=ints(-1), offsets=ints(0, 1, 2), **scalars)
    assert normalise(model).report.simplified["strided copy removed"] == is_copy
    check_normalised(
        model, "Neg" if is_copy else "Reshape Shape Gather Range Mul Unsqueeze Add Gather Neg"
    )
