"""Which neighbour a step that moves data joins."""

import pytest

from ort_triton.graph_rewrites import rewrite_model

from support.fused import configs, op_types
from support.graphs import assert_equivalent, ints, parse_model, random_feed
from support.sessions import assert_kernels_agree, launches_of

EXPANDED = "n = Shape<end=1>(x)  wide = Concat<axis=0>(n, ones)  first = Expand(token, wide)"


def fused(text, **constants):
    """The ops of the rewritten model, once each is shown to be right and to take one launch."""
    model = parse_model(text, **constants)
    result = rewrite_model(model).model
    assert_equivalent(result, model)
    assert_kernels_agree(result, model, [random_feed(model)])
    assert launches_of(result, random_feed(model)) == len(configs(result))
    return [name.removeprefix("Fused") for name in op_types(result)]


@pytest.mark.parametrize(
    ("rest", "rows", "expected"),
    [
        ("y = Add(places, patches)", 6, ["Conv"]),
        (
            f"{EXPANDED}  all = Concat<axis=1>(first, patches)  y = Add(all, places)",
            7,
            ["Conv", "Elementwise"],
        ),
    ],
)
def test_patches_become_tokens_as_they_are_stored(rest, rows, expected):
    text = f"""(float[N,3,3,4] x) => (y) {{
        grid = Conv(x, w, b)  flat = Reshape(grid, shape)
        patches = Transpose<perm=[0,2,1]>(flat)  {rest}
    }}"""
    weights = {"w": (8, 3, 2, 2), "b": (8,), "token": (1, 1, 8), "places": (1, rows, 8)}
    assert fused(text, shape=ints(0, 8, 6), ones=ints(1, 1), **weights) == expected


@pytest.mark.parametrize(
    ("split", "perm"),
    [
        ((0, 3, 2, 4, 6), [0, 3, 4, 1, 2]),
        ((0, 3, 2, 4, 6), [0, 4, 3, 1, 2]),
        ((0, 3, 2, 4, 6), [0, 1, 3, 4, 2]),
        ((0, 4, 36), [0, 2, 1]),
    ],
)
def test_a_detectors_head_writes_its_boxes_in_any_order(split, perm):
    text = f"""(float[N,3,4,6] x) => (y) {{
        grid = Conv(x, w)  anchors = Reshape(grid, split)
        boxes = Transpose<perm={perm}>(anchors)  y = Reshape(boxes, rows)
    }}"""
    assert fused(text, w=(6, 3, 1, 1), split=ints(*split), rows=ints(0, -1, 2)) == ["Conv"]


def test_each_reader_of_a_split_takes_its_range_in_place():
    text = """(float[N,4,3,5] x) => (y, z) {
        c = Conv(x, w)  a, b = Split<axis=1, num_outputs=2>(c)
        p = MaxPool<kernel_shape=[2,2]>(a)  y = Conv(b, u)  z = ReduceSum(p)
    }"""
    assert fused(text, w=(16, 4, 1, 1), u=(4, 8, 1, 1)) == ["Conv", "Pool", "Conv", "Reduce"]


def test_a_pyramid_adds_the_coarse_level_in_the_lateral_convolution():
    text = """(float[N,4,4,6] x, float[N,8,2,3] coarse) => (y) {
        up = Resize(coarse, , twice)  lateral = Conv(x, w)  y = Add(lateral, up)
    }"""
    assert fused(text, w=(8, 4, 1, 1), twice=[1, 1, 2, 2]) == ["Conv"]


def test_a_copy_takes_the_steps_on_both_sides_of_it():
    text = """(float[N,4,3,5] x, float[N,4,3,5] skip) => (y) {
        r = Relu(x)  both = Concat<axis=1>(r, skip)  s = Mul(both, scale)  y = Conv(s, w)
    }"""
    assert fused(text, w=(8, 8, 1, 1), scale=(8, 1, 1)) == ["Elementwise", "Conv"]


def test_arithmetic_is_not_repeated_for_each_tap_of_an_interpolation():
    text = '(float[N,4,3,5] x) => (y) { e = Erf(x)  y = Resize<mode="linear">(e, , twice) }'
    assert fused(text, twice=[1, 1, 2, 2]) == ["Elementwise", "Elementwise"]


@pytest.mark.parametrize("second", ["Sigmoid(a)", "Transpose<perm=[0,2,3,1]>(a)"])
def test_what_follows_from_a_shared_result_is_a_second_output(second):
    text = f"(float[N,3,4,5] x) => (y, z) {{ a = Conv(x, w)  y = Conv(a, w)  z = {second} }}"
    assert fused(text, w=(3, 3, 1, 1)) == ["Conv", "Conv"]


def test_a_second_output_never_waits_for_a_reader_of_the_first():
    text = """(float[4,4] x) => (y, z) {
        a = Relu(x)  y = MatMul(a, x)  n = Neg(y)  z = Concat<axis=0>(n, a, x)
    }"""
    assert fused(text) == ["Elementwise", "MatMul", "Elementwise"]


def test_the_parts_of_a_split_that_must_be_stored_share_a_launch():
    assert fused(
        "(float[N,9] x) => (a, b, c) { a, b, c = Split<axis=1>(x, sizes) }", sizes=ints(2, 3, 4)
    ) == ["Elementwise"]


def test_a_node_follows_the_part_of_a_split_whose_size_it_takes():
    text = """(float[N,M] x) => (b, y) {
        a, b = Split<axis=1, num_outputs=2>(x)  ends = Shape(a)
        corner = Slice(x, starts, ends)  y = Relu(corner)
    }"""
    assert set(fused(text, starts=ints(0, 0))) == {"Elementwise"}


def test_an_interpolation_does_not_search_a_long_concat_for_each_tap():
    parts = [f"x{n}" for n in range(48)]
    text = f"""({", ".join(f"float[N,1,H,W] {x}" for x in parts)}) => (y) {{
        row = Concat<axis=3>({", ".join(parts)})  y = Resize<mode="cubic">(row, , twice)
    }}"""
    assert fused(text, twice=[1, 1, 2, 2]) == ["Elementwise", "Elementwise"]


def test_a_reshape_alone_stays_with_onnx_runtime_which_copies_nothing():
    text = "(float[N,4,3] x) => (y) { f = Flatten(x)  y = Hardmax(f) }"
    assert op_types(rewrite_model(parse_model(text)).model) == ["Flatten", "Hardmax"]


def test_a_ladder_of_shifts_is_cut_before_its_loads_multiply():
    rungs = " ".join(f"p{n} = Pad(x{n}, shift)  x{n + 1} = Add(x{n}, p{n})" for n in range(12))
    assert set(fused(f"(float[20] x0) => (x12) {{ {rungs} }}", shift=ints(1, -1))) == {
        "Elementwise"
    }


def stored_shape(model, node):
    """Of the first result of the rewritten model's node at this index."""
    graph = rewrite_model(model).model.graph
    (value,) = (v for v in graph.value_info if v.name == graph.node[node].output[0])
    return [dim.dim_value for dim in value.type.tensor_type.shape.dim]


def test_channels_stay_innermost_through_a_chain_that_merges_them_with_the_batch():
    text = """(float[2,3,4,4] x) => (y) {
        grid = Conv(x, w)  cut = Reshape(grid, halves)  swapped = Transpose<perm=[0,2,1,3]>(cut)
        patches = Reshape(swapped, by_patch)  turned = Transpose<perm=[0,3,2,1]>(patches)
        tokens = Reshape(turned, rows)  y = MatMul(tokens, v)
    }"""
    shapes = {"halves": ints(20, 2, 2, 2), "by_patch": ints(2, 5, 4, 4), "rows": ints(8, 4, 5)}
    constants = {"w": (5, 3, 1, 1), "v": (5, 3), **shapes}
    assert fused(text, **constants) == ["Conv", "MatMul"]
    assert stored_shape(parse_model(text, **constants), 0) == [8, 4, 5]


def test_an_image_takes_the_models_layout_before_it_is_enlarged():
    text = """(float[1,3,4,6] x) => (y) {
        scores = Conv(x, w)  y = Resize<mode="linear">(scores, , , sizes)
    }"""
    constants = {"w": (5, 3, 1, 1), "sizes": ints(1, 5, 9, 13)}
    assert fused(text, **constants) == ["Conv", "Elementwise"]
    assert stored_shape(parse_model(text, **constants), 0) == [1, 5, 4, 6]


def test_an_anchor_does_not_interpolate():
    text = """(float[1,3,4,6] x) => (y) {
        large = Resize<mode="linear">(x, , , sizes)  y = Softmax<axis=1>(large)
    }"""
    assert fused(text, sizes=ints(1, 3, 9, 13)) == ["Elementwise", "Softmax"]


@pytest.mark.parametrize("axis", [0, 1])
def test_resized_pieces_are_joined_in_one_launch(axis):
    text = f"""(float[1,2,3,4] a, float[1,2,1,1] b, float[1,2,6,9] c) => (y) {{
        big_a = Resize<mode="linear">(a, , , sizes)  big_b = Resize<mode="linear">(b, , , sizes)
        all = Concat<axis={axis}>(big_a, c, big_b)  y = Relu(all)
    }}"""
    assert fused(text, sizes=ints(1, 2, 6, 9)) == ["Elementwise"]


def test_a_second_result_may_read_another_tensor():
    text = """(float[N,8] x, float[N,8] places) => (y, z) {
        y = LayerNormalization(x, scale)  z = Add(y, places)
    }"""
    assert fused(text, scale=(8,)) == ["LayerNorm"]


def test_each_reader_of_a_wider_cast_loads_the_narrow_tensor():
    text = """(float16[N,16] x) => (y) {
        wide = Cast<to=1>(x)  peak = ReduceMax(wide, last)  y = Div(wide, peak)
    }"""
    assert fused(text, last=ints(-1)) == ["Reduce", "Elementwise"]


@pytest.mark.parametrize("count", [7, 13])
def test_many_pieces_are_joined_in_one_launch(count):
    inputs = ", ".join(f"float[N,{1 + i % 3},2] x{i}" for i in range(count))
    parts = ", ".join(f"x{i}" for i in range(count))
    text = f"({inputs}) => (y) {{ all = Concat<axis=1>({parts})  y = Mul(all, scale) }}"
    assert fused(text, scale=(sum(1 + i % 3 for i in range(count)), 1)) == ["Elementwise"]


def test_a_prelu_of_one_constant_keeps_its_shape():
    text = "(float[1,1] slope) => (y) { y = PRelu(x, slope) }"
    assert fused(text, x=[[-1.5]]) == ["Elementwise"]
