import numpy as np
import pytest
from hard_cases import CASES

from ort_triton.graph_rewrites import rewrite_model
from ort_triton.ops.spec.program import MAX_STEPS

from support.fused import configs, op_types, rewritten
from support.graphs import (
    assert_equivalent,
    assert_outputs_agree,
    ints,
    op_counts,
    parse_model,
    random_feed,
    run_reference,
)
from support.random_graphs import random_graph
from support.sessions import launches_of


@pytest.mark.parametrize("name", CASES)
def test_hard_case(name):
    case = CASES[name]()
    result = rewrite_model(case.model)
    assert_equivalent(result.model, case.model, case.feeds)
    assert not set(case.must_absorb) & set(op_counts(result.model))
    again = rewrite_model(result.model).model
    assert again.graph.node == result.model.graph.node
    assert again.graph.initializer == result.model.graph.initializer
    assert again.functions == result.model.functions


@pytest.mark.parametrize(
    "op", ["AveragePool", "Conv", "ConvTranspose", "Gemm", "MatMul", "MaxPool"]
)
def test_products_and_pools_fuse_whatever_their_attributes(op):
    for seed in range(20):
        case = random_graph(op, seed, among=["Add", "Relu", "Transpose", op], reach=1)
        result = rewrite_model(case.model).model
        assert_equivalent(result, case.model, case.feeds)
        assert op not in op_types(result)


CONV_EPILOGUES = {
    "": "y = Identity(c)",
    " + ReLU": "y = Relu(c)",
    " + Sigmoid + residual": "a = Sigmoid(c) y = Add(r, a)",
    " + SiLU + Mul + ReLU": "s = Sigmoid(c) a = Mul(c, s) m = Mul(a, r) y = Relu(m)",
    " + HardSwish + residual + ReLU": "a = HardSwish(c) s = Add(a, r) y = Relu(s)",
    " + residual + ReLU": "s = Sum(r, c) y = Relu(s)",
    " + LeakyRelu": "y = LeakyRelu<alpha=0.1>(c)",
    " + PRelu": "y = PRelu(c, slope)",
    " + Tanh + Elu": "t = Tanh(c) y = Elu(t)",
}


@pytest.mark.parametrize("epilogue", CONV_EPILOGUES)
@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("spatial", [1, 2])
def test_convolution_and_epilogue_become_one_node(spatial, op, epilogue):
    shape, pads = [2, 4, 5, 3][: 2 + spatial], [2, 1][:spatial] + [0, 1][:spatial]
    result = rewritten(
        f"""(float{shape} x, float{shape} r) => (y) {{
            c = {op}<group=2, pads={pads}>(x, w, b) {CONV_EPILOGUES[epilogue]}
        }}""",
        w=(4, 2, *[3] * spatial),
        b=(4,),
        slope=(4, *[1] * spatial),
    )
    assert op_types(result.model) == [f"Fused{op}"]
    assert result.report.fused == {f"{op} + bias{epilogue}": 1}


@pytest.mark.parametrize("opset", [9, 10, 11, 13, 17, 18, 21, 24])
def test_bodies_are_valid_at_every_opset(opset):
    clip = "Clip<min=0.0>(c)" if opset < 11 else "Clip(c, zero)"
    mean = "<axes=[2,3], keepdims=0>(p)" if opset < 18 else "<keepdims=0>(p, axes)"
    result = rewritten(
        f"""(float[N,3,6,5] x) => (y) {{
            c = Conv(x, w, b)  k = {clip}  p = MaxPool<kernel_shape=[2,2]>(k)  m = ReduceMean{mean}
            g = Gemm<beta=0.0>(m, u, b)  y = Mul(g, half)
        }}""",
        opset=opset,
        w=(4, 3, 2, 2),
        b=(4,),
        u=(4, 4),
        zero=0.0,
        half=0.5,
        axes=ints(2, 3),
    )
    assert op_types(result.model) == ["FusedConv", "FusedPool", "FusedReduce", "FusedMatMul"]
    conv, _, reduce, _ = configs(result.model)
    assert conv.attributes["epilogue"][1]["args"] == ["step0", 0.0, float(np.finfo(np.float32).max)]
    assert reduce.attributes["epilogue"] == [{"op": "Squeeze", "args": ["anchor"], "axes": [2, 3]}]


@pytest.mark.parametrize("c_shape", [(), (1,), (4,), (3, 1), (3, 4)])
@pytest.mark.parametrize(("trans_a", "trans_b"), [(0, 1), (1, 0), (1, 1)])
def test_gemm_attributes_become_views_and_steps(trans_a, trans_b, c_shape):
    a, b = [5, 3] if trans_a else [3, 5], [4, 5] if trans_b else [5, 4]
    result = rewritten(
        f"""(float{a} a, float{b} b, float[3,4] r) => (y) {{
            p = Gemm<alpha=0.5, beta=2.0, transA={trans_a}, transB={trans_b}>(a, b, c)
            y = Add(r, p)
        }}""",
        c=c_shape,
    )
    (config,) = configs(result.model)
    assert config.input_views == {i: (1, 0) for i, on in enumerate((trans_a, trans_b)) if on}
    assert config.attributes["epilogue"] == [
        {"op": "Mul", "args": ["anchor", 0.5]},
        {"op": "Mul", "args": ["input2", 2.0]},
        {"op": "Add", "args": ["step0", "step1"]},
        {"op": "Add", "args": ["input3", "step2"]},
    ]


def test_batched_matmul_reads_and_writes_through_transposes():
    result = rewritten(
        """(float[2,1,5,3] a, float[4,6,5] b, float[3,1,6] r) => (y) {
            at = Transpose<perm=[0,1,3,2]>(a)  bt = Transpose<perm=[0,2,1]>(b)  p = MatMul(at, bt)
            t = Transpose<perm=[0,2,1,3]>(p)  y = Add(t, r)
        }"""
    )
    assert op_types(result.model) == ["FusedMatMul"]
    assert launches_of(result.model, random_feed(result.model)) == 1


@pytest.mark.parametrize(
    ("text", "weight", "point_shape"),
    [
        ("(uint8[3,5] x) => (y) { p = MatMulInteger(x, w, zx, zw)", (5, 4), (4,)),
        ("(uint8[1,2,4,4] x) => (y) { p = ConvInteger(x, w, zx, zw)", (4, 2, 2, 2), ()),
    ],
)
@pytest.mark.parametrize(
    ("rest", "steps"),
    [
        ("y = Identity(p) }", []),
        ("s = Exp(k) f = Cast<to=1>(p) y = Mul(f, s) }", ["Cast", "Exp", "Mul"]),
    ],
)
def test_integer_anchors(text, weight, point_shape, rest, steps):
    rng = np.random.default_rng(0)
    result = rewritten(
        f"{text} {rest}".replace("x)", "x, float k)", 1),
        w=rng.integers(0, 255, weight, np.uint8),
        zx=np.uint8(3),
        zw=rng.integers(0, 255, point_shape, np.uint8),
    )
    (config,) = configs(result.model)
    assert len(result.model.graph.node) == 1
    assert config.attributes["zero_points"] == [2, 3]
    assert [step["op"] for step in config.attributes.get("epilogue", [])] == steps


@pytest.mark.parametrize(
    ("node", "x", "w", "views"),
    [
        ("MatMulInteger(x, w, z)", [4, 5], (5, 3), {2: (0, None)}),
        ("ConvInteger(x, w, , z)", [1, 2, 3, 3], (4, 2, 1, 1), {2: (0, None, None)}),
    ],
)
def test_zero_point_vectors_broadcast_against_the_output(node, x, w, views):
    model = parse_model(
        f"(uint8{x} x) => (y) {{ y = {node} }}",
        w=np.ones(w, np.uint8),
        z=np.arange(4, dtype=np.uint8),
    )
    (config,) = configs(rewrite_model(model).model)
    assert views.items() <= config.input_views.items()


def test_an_operand_that_enlarges_the_result_stays_outside():
    result = rewritten(
        """(float[N,4,H,W] x) => (y) {
            m = GlobalAveragePool(x)  c = Conv(m, w)  gate = Sigmoid(c)  y = Mul(gate, x)
        }""",
        w=(4, 4, 1, 1),
    )
    assert op_types(result.model) == ["FusedReduce", "FusedConv", "FusedElementwise"]


def test_a_second_anchor_keeps_its_own_activation():
    result = rewritten(
        """(float[3,4] x, float[3,4] z) => (y) {
            p = MatMul(x, w)  q = MatMul(z, u)  r = Relu(q)  y = Add(p, r)
        }""",
        w=(4, 5),
        u=(4, 5),
    )
    assert result.report.fused == {"MatMul + ReLU": 1, "MatMul + residual": 1}


def test_a_one_element_constant_that_raises_the_rank_is_not_a_literal():
    result = rewritten(
        "(float[3] x) => (y, z) { y = Mul(x, flat) z = Mul(x, deep) }", flat=[2.0], deep=[[2.0]]
    )
    assert [list(node.input) for node in result.model.graph.node] == [["x", "deep"]]


def test_a_long_chain_is_split_into_programs():
    count = 2 * MAX_STEPS + 1
    chain = " ".join(f"v{i + 1} = Tanh(v{i})" for i in range(count))
    result = rewritten(f"(float[3,4] x) => (v{count}) {{ v0 = MatMul(x, w) {chain} }}", w=(4, 4))
    lengths = [len(config.attributes["epilogue"]) for config in configs(result.model)]
    assert sorted(lengths) == [1, MAX_STEPS, MAX_STEPS]


def test_a_narrowing_cast_before_a_convolution_is_dropped():
    model = parse_model(
        "(float[1,3,4,4] x) => (y) { h = Cast<to=10>(x) c = Conv(h, w) y = Cast<to=1>(c) }",
        dtype=np.float16,
        w=(4, 3, 1, 1),
    )
    result = rewrite_model(model)
    assert_equivalent(result.model, model, computed_in=np.float16)
    assert [list(node.input) for node in result.model.graph.node] == [["x", "w"]]


def test_bfloat16_is_fused():
    model = parse_model(
        "(bfloat16[3,4] a, bfloat16[4,5] b) => (y) { p = MatMul(a, b) y = Relu(p) }"
    )
    assert rewrite_model(model).report.fused == {"MatMul + ReLU": 1}


def test_an_unknown_rank_blocks_only_what_needs_it():
    model = parse_model(
        """(float[] x) => (float[] y, float[] z) {
            c = Conv(x, w)  y = Relu(c)  s = ReduceSum(x, axes)  p = MatMul(s, u)  z = Add(p, x)
        }""",
        w=(4, 3, 1, 1),
        u=(5, 5),
        axes=ints(-2),
    )
    result = rewrite_model(model)
    assert op_types(result.model) == ["FusedConv", "FusedReduce", "FusedMatMul"]
    feed = {"x": np.linspace(-1, 1, 60, dtype=np.float32).reshape(1, 3, 4, 5)}
    assert_outputs_agree(run_reference(result.model, feed), run_reference(model, feed))


def test_equal_nodes_share_a_body_and_keep_their_names():
    result = rewritten(
        """(float[3,4] x) => (y, z) {
            [first] p = MatMul(x, w)  y = Relu(p)  [second] q = MatMul(x, u)  z = Relu(q)
        }""",
        w=(4, 5),
        u=(4, 6),
    )
    assert [node.name for node in result.model.graph.node] == ["first", "second"]
    assert len(result.model.functions) == 1


def test_bodies_that_differ_only_in_a_constant_type_are_kept_apart():
    result = rewritten(
        "(float[3] a, float16[3] b) => (y, z) { y = Mul(a, two) z = Mul(b, small_two) }",
        two=2.0,
        small_two=np.float16(2),
    )
    assert len(result.model.functions) == 2
