"""Concat and nearest Resize, which only copy."""

import itertools

import pytest

from ort_triton.graph_rewrites import rewrite_model

from support.fused import configs, op_types, rewritten
from support.graphs import assert_equivalent, ints, parse_model, random_feed
from support.sessions import assert_kernels_agree

NHWC = (0, 3, 1, 2)
COORDINATES = [
    *("asymmetric", "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners")
]
ROUNDINGS = ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]


def test_a_neck_stays_channels_last_and_its_concat_takes_the_activation():
    text = """(float[N,3,4,6] x) => (y) {
        fine = Conv(x, w)  coarse = Conv<strides=[2,2]>(x, w)  wide = Resize(coarse, , scales)
        both = Concat<axis=1>(wide, fine)  r = Relu(both)  y = Conv<pads=[1,1,1,1]>(r, u)
    }"""
    model = parse_model(text, w=(8, 3, 1, 1), u=(2, 16, 3, 3), scales=[1, 1, 2, 2])
    result = rewrite_model(model).model
    assert op_types(result)[2:] == ["FusedUpsample", "FusedConcat", "FusedConv"]
    upsample, concat = configs(result)[2:4]
    assert upsample.output_views == concat.output_views == {0: NHWC}
    assert concat.input_views == {0: NHWC, 1: NHWC}
    assert_equivalent(result, model)
    assert_kernels_agree(result, model, [random_feed(model)])


@pytest.mark.parametrize(("coordinates", "rounding"), [*itertools.product(COORDINATES, ROUNDINGS)])
def test_only_rules_that_repeat_elements_are_taken(coordinates, rounding):
    options = f'coordinate_transformation_mode="{coordinates}", nearest_mode="{rounding}"'
    text = f"(float[1,2,5,1,7] x) => (y) {{ y = Resize<{options}>(x, , scales) }}"
    model = parse_model(text, opset=19, scales=[1, 1, 3, 2, 7])
    result = rewrite_model(model).model
    centred = "half_pixel" in coordinates and "round" in rounding
    if centred or (coordinates, rounding) == ("asymmetric", "floor"):
        assert op_types(result) == ["FusedUpsample"]
        assert_kernels_agree(result, model, [random_feed(model)])
    else:
        assert op_types(result) == ["Resize"]


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (9, "Upsample(x, scales)"),
        (10, "Resize(x, scales)"),
        (11, "Resize(x, nothing, scales)"),
        (11, "Resize(x, nothing, nothing, sizes)"),
        (18, "Resize(x, , , sizes)"),
    ],
)
def test_each_spelling_of_upsampling(opset, node):
    constants = {"scales": [1, 1, 2, 3], "sizes": ints(1, 2, 6, 12), "nothing": []}
    model = parse_model(f"(float[1,2,3,4] x) => (y) {{ y = {node} }}", opset=opset, **constants)
    result = rewrite_model(model).model
    assert configs(result)[0].attributes == {"factors": [1, 1, 2, 3]}
    assert_equivalent(result, model)
    assert_kernels_agree(result, model, [random_feed(model)])


@pytest.mark.parametrize(
    ("node", "reason"),
    [
        ('Resize<mode="linear">(x, , twice)', "does not simply repeat"),
        ("Resize(x, , partly)", "whole factors"),
        ("Resize(x, , , sizes)", "size of its input is open"),
        (f"Concat<axis=0>({', '.join('x' * 65)})", "more than 64"),
    ],
)
def test_what_is_left_has_a_reason(node, reason):
    constants = {"twice": [1, 1, 2, 2], "partly": [1, 1, 2, 1.5], "sizes": ints(2, 2, 6, 8)}
    result = rewritten(f"(float[N,2,3,4] x) => (y) {{ y = {node} }}", **constants)
    assert reason in str(result.report)


def test_a_concat_of_sizes_is_not_mentioned():
    text = """(float[N,M] x) => (y) {
        s = Shape(x)  target = Concat<axis=0>(s, s)  y = Expand(x, target)
    }"""
    result = rewritten(text)
    assert "Concat" in op_types(result.model)
    assert "Concat" not in str(result.report)
