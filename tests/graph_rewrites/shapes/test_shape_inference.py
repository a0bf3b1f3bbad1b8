import itertools

import numpy as np
import onnx_ir as ir
import pytest

from ort_triton.graph_rewrites.graph.dims import broadcast, product, quotient

from support.graphs import assert_outputs_agree, ints, parse_model, random_feed, run_reference
from support.normalising import check_normalised, normalise


def derived(model, name):
    graph = ir.from_proto(normalise(model).model).graph
    shape = ir.convenience.create_value_mapping(graph)[name].shape
    return tuple(dim if isinstance(dim, int) else dim.value for dim in shape)


def test_dims_have_one_spelling():
    assert product(["b", 4, "a", 3]) == product([product([12, "a"]), "b"]) == "12*a*b"
    assert quotient("12*a*b", "4*b") == "3*a"
    assert quotient("3*a", 2) not in ("a", "2*a", quotient("3*b", 2))
    assert product(["a", 0]) == 0
    assert broadcast(("a", 1, "c"), ("b", 5)) == ("a", "b", 5)
    assert broadcast(broadcast(("a",), ("b",)), ("a",)) == broadcast(("b",), ("a",)) != ("a",)


def test_dynamic_dims_survive_flattening_and_convolution():
    text = """(float[N,4,H,W] x) => (float[?,?,?] y) {
        c = Conv<pads=[1,1,1,1]>(x, w)  f = Flatten<axis=2>(c)  e = Exp(f)
        shape = Shape<end=2>(c)  target = Concat<axis=0>(shape, rest)  r = Reshape(e, target)
        y = Neg(r)
    }"""
    model = parse_model(text, w=(6, 4, 3, 3), rest=ints(-1))
    assert derived(model, "f") == ("6*N", "H*W")
    assert derived(model, "r") == ("N", 6, "H*W")


def test_branches_with_equal_strides_have_equal_dims():
    text = """(float[N,1,H,W] x) => (y) {
        a = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w3)  b = Conv<strides=[2,2]>(x, w1)
        c = Conv<strides=[2,2]>(x, w3)  y = Sum(a, b, c)
    }"""
    model = parse_model(text, w3=(1, 1, 3, 3), w1=(1, 1, 1, 1))
    assert derived(model, "a") == derived(model, "b") != derived(model, "c")


def test_stale_value_info_is_ignored():
    text = """(float[N,3] x) => (float[N,3] y, int64[2] shape) <float[1,3] r> {
        r = Relu(x)  shape = Shape(r)  y = Neg(r)
    }"""
    rewritten, x = normalise(parse_model(text)).model, np.ones((5, 3), np.float32)
    assert_outputs_agree(run_reference(rewritten, {"x": x}), [-x, ints(5, 3)])


@pytest.mark.parametrize("dim", ["N", "?"])
def test_equally_named_input_dims_may_differ(dim):
    text = f"(float[{dim}] x, float[{dim}] t) => (float[?] y) {{ s = Shape(t)  y = Expand(x, s) }}"
    model = parse_model(text)
    feed = {"x": np.ones(1, np.float32), "t": np.ones(4, np.float32)}
    result = check_normalised(model, "Shape Expand", [feed])
    assert result.model.graph.input == model.graph.input
    assert result.model.graph.output == model.graph.output


def test_a_loop_may_change_the_shape_it_carries():
    text = """(float[2] x, int64 trips) => (int64[1] y) {
        grown = Loop(trips, go, x) <
            body = step (int64 i, bool more, float[2] h) => (bool again, float[?] next) {
                again = Identity(more)  next = Concat<axis=0>(h, x)
            }
        >
        y = Shape(grown)
    }"""
    left = normalise(parse_model(text, go=np.True_)).model.graph.node
    assert [node.op_type for node in left] == ["Loop", "Shape"]


def assert_derived_shape_is_the_real_one(call, size, opset, **initializers):
    signature = f"(float[1,1,{size}] x) =>"
    real = parse_model(
        f"{signature} (float[?,?,?] t) {{ t = {call} }}", opset=opset, **initializers
    )
    [result] = run_reference(real, random_feed(real))
    model = parse_model(
        f"{signature} (float[?,?,?] y) {{ t = {call}  y = Neg(t) }}", opset=opset, **initializers
    )
    assert all(
        isinstance(d, str) or d == n for d, n in zip(derived(model, "t"), result.shape, strict=True)
    )


@pytest.mark.parametrize("opset", [12, 19, 22])
def test_pool_shapes_never_contradict_the_runtime(opset):
    paddings = ["pads=[1,1]", "pads=[0,2]", 'auto_pad="SAME_UPPER"', 'auto_pad="VALID"']
    for size, stride, dilation, padding in itertools.product((5, 6), (2, 3), (1, 2), paddings):
        window = f"kernel_shape=[3], strides=[{stride}], dilations=[{dilation}], {padding}"
        assert_derived_shape_is_the_real_one(f"MaxPool<{window}, ceil_mode=1>(x)", size, opset)


@pytest.mark.parametrize(
    "call",
    [
        "Resize(x, , scales)",
        'ConvTranspose<strides=[2], auto_pad="SAME_UPPER", output_padding=[1]>(x, w)',
        'ConvTranspose<strides=[4], auto_pad="SAME_LOWER">(x, w)',
        "ConvTranspose<strides=[2], output_shape=[20]>(x, w)",
        "Slice(x, last, far, last, last)",
    ],
)
def test_other_disputed_shapes_never_contradict_the_runtime(call):
    constants = {"scales": [1, 1, 0.7], "w": (1, 1, 3), "last": ints(-1), "far": ints(2**63 - 1)}
    assert_derived_shape_is_the_real_one(call, 10, 18, **constants)


def test_shape_of_an_activation_is_read_from_the_input():
    text = """(float[B,S,4] x) => (y, shape) {
        p = MatMul(x, w)  g = Tanh(p)  shape = Shape(g)  y = Neg(g)
    }"""
    model = parse_model(text, w=(4, 6))
    ops = "MatMul Tanh Shape Gather Gather Concat Neg"
    nodes = check_normalised(model, ops, [random_feed(model, B=2, S=3)]).model.graph.node
    assert {node.input[0] for node in nodes if node.op_type == "Shape"} == {"x"}


def test_shape_is_not_moved_onto_a_value_that_could_be_fused():
    text = "(float[1,1,L] x) => (y, shape) { c = Conv(x, w)  y = Relu(c)  shape = Shape(y) }"
    model = parse_model(text, w=(2, 1, 3))
    result = check_normalised(model, "Conv Relu Shape", [random_feed(model, L=5)])
    assert result.model.graph.node[-1].input == ["y"]


@pytest.mark.parametrize(("first", "second"), [(1, 2), ("A", 2), ("A", "B")])
@pytest.mark.parametrize(
    "call",
    [
        'Einsum<equation="bij,bij->jb">(a, b)',
        'Einsum<equation="bij,bjk->bik">(a, b)',
        'Einsum<equation="...ij, ...kj -> i...k">(a, b)',
        'Einsum<equation="...zj,...aj">(a, c)',
        "PRelu(a, b)",
    ],
)
def test_the_second_operand_may_broadcast_the_first(call, first, second):
    text = f"""(float[{first},3,3] a, float[{second},3,3] b, float[{second},5,3] c)
        => (int64[?] y) {{ p = {call}  y = Shape(p) }}"""
    model = parse_model(text)
    feed = random_feed(model, A=1, B=2)
    assert_outputs_agree(run_reference(normalise(model).model, feed), run_reference(model, feed))


@pytest.mark.parametrize(
    ("inputs", "node", "expected"),
    [
        ("float[1,2,W] x", "p = Attention<q_num_heads=1, kv_num_heads=1>(x, x, x)", [1, 2, 4]),
        ("float[1,1,W,2] x", "r, , , p = Attention(x, x, x)", [1, 1, 4, 4]),
        (
            "float[1,1,3,2] x, float[1,1,W,2] past",
            "r, k, v, p = Attention(x, x, x, , past, past)",
            [1, 1, 3, 7],
        ),
    ],
)
def test_attention_counts_no_dynamic_size_as_zero(inputs, node, expected):
    model = parse_model(f"({inputs}) => (int64[?] y) {{ {node}  y = Shape(p) }}", opset=23)
    (shape,) = run_reference(normalise(model).model, random_feed(model, W=4))
    assert shape.tolist() == expected
