import pytest

from ort_triton.graph_rewrites import rewrite_model

from support.fused import op_types, rewritten
from support.graphs import assert_equivalent, ints, parse_model, random_feed
from support.sessions import assert_kernels_agree

EXPANDED = "n = Shape<end=1>(x)  wide = Concat<axis=0>(n, ones)  first = Expand(token, wide)"


def embedding(batch, rest, outputs="y", rows=7):
    text = f"""(float[{batch},3,4,6] x) => ({outputs}) {{
        grid = Conv<strides=[2,2]>(x, w, b)  flat = Reshape(grid, shape)
        patches = Transpose<perm=[0,2,1]>(flat)  {rest}
    }}"""
    weights = {"w": (8, 3, 2, 2), "b": (8,), "token": (1, 1, 8), "places": (1, rows, 8)}
    return parse_model(text, shape=ints(0, 8, 6), ones=ints(1, 1), **weights)


@pytest.mark.parametrize(
    ("batch", "rest", "rows", "left"),
    [
        ("N", "y = Add(places, patches)", 6, "FusedConv Reshape"),
        (1, "all = Concat<axis=1>(token, patches)  y = Add(all, places)", 7, "FusedConcat"),
        (
            "N",
            EXPANDED + " all = Concat<axis=1>(first, patches)  y = Add(all, places)",
            7,
            "FusedConcat",
        ),
    ],
)
def test_tokens_get_their_positions_with_no_pass_of_their_own(batch, rest, rows, left):
    model = embedding(batch, rest, rows=rows)
    result = rewrite_model(model).model
    assert " ".join(op_types(result)).endswith(left)
    assert not {"Transpose", "LayoutChange", "FusedElementwise"} & set(op_types(result))
    assert_equivalent(result, model)
    assert_kernels_agree(result, model, [random_feed(model)])


@pytest.mark.parametrize(
    ("rest", "outputs"),
    [
        ("y = Add(patches, places)", "y, patches"),
        ("y = Add(patches, token)", "y"),
        ("y = Add(patches, patches)", "y"),
    ],
)
def test_positions_stay_where_they_are_unless_only_the_sum_is_read(rest, outputs):
    model = embedding("N", rest, outputs, rows=6)
    result = rewrite_model(model).model
    assert "FusedElementwise" in op_types(result)
    assert_equivalent(result, model)


@pytest.mark.parametrize(
    ("split", "perm", "transposes"),
    [
        ((0, 3, 2, 4, 6), [0, 3, 4, 1, 2], 0),
        ((0, 3, 2, 24), [0, 3, 1, 2], 0),
        ((0, 3, 2, 4, 6), [0, 3, 4, 2, 1], 1),
        ((0, 3, 2, 4, 6), [0, 4, 3, 1, 2], 1),
        ((0, 3, 2, 4, 6), [0, 1, 3, 4, 2], 1),
        ((0, 24, 6), [0, 2, 1], 1),
        ((0, 4, 36), [0, 2, 1], 1),
    ],
)
def test_a_detectors_head_needs_no_transpose_if_its_boxes_are_channels_last(
    split, perm, transposes
):
    text = f"""(float[N,3,4,6] x) => (y) {{
        grid = Conv(x, w)  anchors = Reshape(grid, split)
        boxes = Transpose<perm={perm}>(anchors)  y = Reshape(boxes, rows)
    }}"""
    model = rewritten(text, w=(6, 3, 1, 1), split=ints(*split), rows=ints(0, -1, 2)).model
    assert op_types(model).count("Transpose") == transposes
    assert "LayoutChange" not in op_types(model)
