"""Each op that moves data is one node of ours, whose body and kernel give ONNX Runtime's result."""

import itertools

import numpy as np
import pytest

from ort_triton.graph_rewrites import rewrite_model

from support.fused import configs, op_types, rewritten
from support.graphs import assert_equivalent, ints, parse_model, random_feed
from support.sessions import assert_kernels_agree

NUMBERS = {"zero": 0, "one": 1, "two": 2, "three": 3, "minus": -1, "end": 2**63 - 1}
CONSTANTS = {name: ints(number) for name, number in NUMBERS.items()} | {
    "scalar": np.int64(-2),
    "table": ints(3, -4, 0, 1).reshape(2, 2),
    "margins": ints(0, 1, 2, 3, 0, 0, 3, 1),
    "crops": ints(0, -1, 2, -1, 0, 2, -1, 0),
    "pair": ints(1, 3),
    "four": ints(1, 2, 1, 3),
    "scales": [1, 1, 2, 3],
    "fractions": [1, 1, 0.6, 2.3],
    "sizes": ints(2, 4, 7, 3),
    "nothing": [],
    "fill": -2.5,
}
HEIGHT = "s = Shape(x)  h = Gather(s, two)"
ROLL = "a = Slice(x, {0}, end, three)  b = Slice(x, zero, {0}, three)  y = Concat<axis=3>(a, b)"


def assert_is_one_kernel(nodes, opset=19, inputs="", sizes=((4, 6), (6, 8)), **feed):
    text = f"(float[N,4,H,W] x{inputs}) => (y) {{ {nodes} }}"
    model = parse_model(text, opset=opset, **{n: c for n, c in CONSTANTS.items() if n in nodes})
    feeds = [random_feed(model, H=height, W=width) | feed for height, width in sizes]
    result = rewrite_model(model).model
    assert op_types(result) == ["FusedElementwise"]
    assert_equivalent(result, model, feeds)
    assert_kernels_agree(result, model, feeds)
    return [step["op"] for step in configs(result)[0].attributes["epilogue"]]


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (18, "y = Transpose(x)"),
        (9, "y = Slice<starts=[1,-3], ends=[9,-1], axes=[1,3]>(x)"),
        (18, "y = Slice(x, minus, zero, three, minus)"),
        (18, "y = Slice(x, minus, end, two, minus)"),
        (18, f"{HEIGHT}  half = Div(h, two)  y = Slice(x, half, h, two)"),
        (18, f"{HEIGHT}  back = Neg(h)  start = Add(back, one)  y = Slice(x, start, end, three)"),
        (11, "a, y = Split<axis=2>(x)"),
        (18, "a, y = Split<axis=1>(x, pair)"),
        (18, "a, y = Split<axis=-1, num_outputs=2>(x)"),
        (18, "y = Concat<axis=2>(x, x, x)"),
        (18, "y = Tile(x, four)"),
        (18, f"{HEIGHT}  t = Concat<axis=0>(h, one, one, one, one)  y = Expand(x, t)"),
        (11, f"{HEIGHT}  t = Concat<axis=0>(zero, h, minus)  r = Reshape(x, t)  y = Transpose(r)"),
        (9, "y = Pad<pads=[0,1,2,0,0,0,0,1], value=1.5>(x)"),
        (18, "y = Pad(x, crops, fill)"),
        (18, "y = Pad(x, pair, fill, minus)"),
        *((19, f'y = Pad<mode="{mode}">(x, margins)') for mode in ("edge", "reflect", "wrap")),
        (
            18,
            f"{HEIGHT}  m = Mod(h, three)  p = Concat<axis=0>(zero, m)  y = Pad(x, p, , two)",
        ),
        (18, "y = DepthToSpace<blocksize=2>(x)"),
        (18, 'y = DepthToSpace<blocksize=2, mode="CRD">(x)'),
        (18, "y = SpaceToDepth<blocksize=2>(x)"),
        (18, "y = Gather<axis=2>(x, scalar)"),
        (18, "y = Gather<axis=1>(x, table)"),
        (9, "y = Upsample(x, scales)"),
        (9, 'y = Upsample<mode="linear">(x, scales)'),
        (10, "y = Resize(x, fractions)"),
        (10, 'y = Resize<mode="linear">(x, fractions)'),
        (11, "y = Resize(x, nothing, scales)"),
        (11, "y = Resize(x, nothing, nothing, sizes)"),
        (
            11,
            'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn">(x, nothing, scales)',
        ),
        (18, 'y = Resize<mode="linear", axes=[3,2]>(x, , , pair)'),
        (18, "s = Shape(x)  t = Mul(s, four)  y = Resize(x, , , t)"),
        (18, 'y = Resize<mode="cubic", exclude_outside=1, cubic_coeff_a=-0.5>(x, , fractions)'),
    ],
)
def test_each_spelling(opset, nodes):
    assert_is_one_kernel(nodes, opset)


@pytest.mark.parametrize("start", ["two", "minus"])
def test_two_slices_that_change_places_are_a_roll(start):
    assert assert_is_one_kernel(ROLL.format(start), sizes=[(2, 1), (2, 5)]) == ["Roll"]


COORDINATES = [
    "asymmetric",
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
]
RULES = [
    *(
        f'nearest_mode="{rule}"'
        for rule in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    ),
    *('mode="linear"', 'mode="cubic"'),
]


@pytest.mark.parametrize(("coordinates", "rule"), [*itertools.product(COORDINATES, RULES)])
def test_each_rule_of_resize(coordinates, rule):
    only_whole = "symmetric" in coordinates and "nearest" in rule
    for amounts in ["scales"] if only_whole else ["scales", "fractions", ", sizes"]:
        resize = f'Resize<coordinate_transformation_mode="{coordinates}", {rule}>'
        assert_is_one_kernel(f"y = {resize}(x, , {amounts})", sizes=[(2, 6)])


@pytest.mark.parametrize("aligned", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("opset", "mode"), [(16, "bilinear"), (20, "nearest"), (20, "cubic")])
def test_each_rule_of_grid_sample(opset, mode, padding, aligned):
    sample = f'GridSample<mode="{mode}", padding_mode="{padding}", align_corners={aligned}>'
    grid = np.random.default_rng(0).uniform(-3.5, 3.5, (2, 5, 7, 2)).astype(np.float32)
    assert_is_one_kernel(f"y = {sample}(x, g)", opset, ", float[N,5,7,2] g", [(3, 4)], g=grid)


def test_a_size_that_no_operand_has_comes_from_an_input_of_its_own():
    text = """(float[R,4] x, float[B,S] like) => (y) {
        s = Shape(like)  target = Concat<axis=0>(s, minus)  r = Reshape(x, target)  y = Transpose(r)
    }"""
    model = parse_model(text, minus=ints(-1))
    result, feeds = (
        rewrite_model(model).model,
        [random_feed(model, R=6, B=b, S=6 // b) for b in (2, 3)],
    )
    assert [list(node.input) for node in result.graph.node] == [["x", "like"]]
    assert_equivalent(result, model, feeds)
    assert_kernels_agree(result, model, feeds)


@pytest.mark.parametrize(
    ("node", "reason"),
    [
        ('Resize<mode="linear", antialias=1>(x, , fractions)', "antialiased"),
        ('Resize<keep_aspect_ratio_policy="not_larger">(x, , , sizes)', "aspect ratio"),
        ('Resize<coordinate_transformation_mode="half_pixel_symmetric">(x, , , sizes)', "rounded"),
        ("Slice(x, bound, end, three)", "starts cannot be told from the shapes"),
        ('Pad<mode="edge">(x, crops)', "a crop beside a repeated edge"),
        (f"Concat<axis=0>({', '.join('x' * 65)})", "more than 64"),
    ],
)
def test_what_is_left_has_a_reason(node, reason):
    result = rewritten(f"(float[2,4,4,6] x, int64[1] bound) => (y) {{ y = {node} }}", **CONSTANTS)
    assert reason in str(result.report)


def test_a_concat_of_sizes_is_not_mentioned():
    text = """(float[N,M] x) => (y) {
        s = Shape(x)  target = Concat<axis=0>(s, s)  y = ConstantOfShape(target)  z = Hardmax(y)
    }"""
    result = rewritten(text.replace("=> (y)", "=> (target, z)"))
    assert "Concat" in op_types(result.model)
    assert "Concat" not in str(result.report)
