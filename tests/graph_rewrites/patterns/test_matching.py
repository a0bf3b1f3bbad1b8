import copy

import numpy as np
import onnx
import pytest

import ort_triton
from ort_triton import register_pattern, replace_pattern, rewrite_model

from support.graphs import assert_equivalent, ints, op_counts, parse_model, random_feed
from support.user_ops import launch_scale
from support.user_patterns import NORM, RMS_NORM, between_products, own_registries  # noqa: F401


def replaced(model, pattern=RMS_NORM, count=1):
    changed = copy.deepcopy(model)
    assert replace_pattern(changed, pattern) == count
    assert_equivalent(changed, model)
    return changed


def miss(model, pattern=RMS_NORM):
    before = model.SerializeToString()
    with pytest.raises(ValueError, match="matches nothing") as raised:
        replace_pattern(model, pattern)
    assert model.SerializeToString() == before
    return str(raised.value)


def attributes(model):
    [node] = (node for node in model.graph.node if node.domain)
    return {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}


def elementwise_op(text, opset=18):
    """A pattern for an op whose outputs are like its first input."""
    pattern = onnx.parser.parse_function(f'<opset_import: ["": {opset}]> Mine {text}')

    @ort_triton.register_op("Mine")
    def mine(plan, x, *rest, alpha: float = 1.0, axis: int = 0):
        for _ in pattern.output:
            launch_scale(plan, x, plan.output(x.shape), alpha)

    return pattern


def test_only_the_matched_nodes_change():
    model = between_products()
    changed = replaced(model)
    assert [node.op_type for node in changed.graph.node] == ["MatMul", "RMSNorm", "MatMul"]
    assert (changed.graph.node[1].name, changed.graph.node[1].input) == ("norm", ["h", "g"])
    assert attributes(changed) == {"eps": 0.25}
    assert [tensor.name for tensor in changed.graph.initializer] == ["w", "v", "g"]
    assert (changed.graph.input, changed.graph.output) == (model.graph.input, model.graph.output)


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [
        ("Mul(u, g)", "Mul(g, u)", {}),
        ("Add(m, eps)", "Add(eps, m)", {"eps": [0.25]}),
        ("p = Pow(h, two)", "k = Constant<value_int=2>()  p = Pow(h, k)", {}),
        ("s = Add(m, eps)", "e = CastLike(eps, m)  s = Add(m, e)", {"eps": np.float64(0.25)}),
        ("ReduceMean(p, last)", "ReduceMean<keepdims=1>(p, last)", {"last": ints(2)}),
        ("ReduceMean(p, last)", "ReduceMean<axes=[-1]>(p)", {"opset": 13}),
        ("ReduceMean(p, last)", "ReduceMean<axes=[2]>(p)", {"opset": 7}),
        ("u = Div(h, r)", "i = Identity(h)  c = Cast<to=1>(r)  u = Div(i, c)", {}),
    ],
)
def test_other_spellings_match(old, new, changes):
    changed = replaced(between_products(NORM.replace(old, new), **changes))
    assert op_counts(changed) == {"MatMul": 2, "RMSNorm": 1}
    assert attributes(changed) == {"eps": 0.25}


def test_casts_to_fp32_and_back_are_part_of_the_match():
    nodes = """f = Cast<to=1>(h)  p = Pow(f, two)  m = ReduceMean(p, last)  s = Add(m, eps)
        r = Sqrt(s)  u = Div(f, r)  b = Cast<to=10>(u)  n = Mul(g, b)"""
    wide = {"two": np.float32(2), "eps": np.float32(1e-6)}
    changed = replaced(between_products(nodes, element="float16", dtype=np.float16, **wide))
    assert op_counts(changed) == {"MatMul": 2, "RMSNorm": 1}


@pytest.mark.parametrize(
    ("old", "new", "changes", "reason"),
    [
        ("", "", {"two": 2.001}, "input 1 of 'p' is 2.00"),
        ("", "", {"last": ints(1)}, "axes of 'm' is [1], not [-1]"),
        ("", "", {"eps": [0.25] * 8}, "which eps cannot hold"),
        ("", "", {"eps": [[[[0.25]]]]}, "which eps cannot hold"),
        ("", "", {"g": (1,)}, "the weight is not one row"),
        ("", "", {"outputs": "y, r"}, "something else reads 'r'"),
        ("", "", {"tail": "y = Add(n, u)"}, "something else reads 'u'"),
        ("Div(h, r)", "Div(r, h)", {}, "does not come from a"),
        ("Div(h, r)", "Div(x, r)", {}, "is not the value that it took as x"),
        ("Add(m, eps)", "Add(m, m)", {}, "is not a constant"),
        ("r = Sqrt(s)", "a = Cast<to=10>(s)  b = Cast<to=1>(a)  r = Sqrt(b)", {}, "'b' does not"),
    ],
)
def test_a_look_alike_does_not_and_is_explained(old, new, changes, reason):
    assert reason in miss(between_products(NORM.replace(old, new), **changes))


def test_a_constant_that_a_run_can_override_is_none():
    model = between_products()
    model.graph.input.append(onnx.helper.make_tensor_value_info("eps", 1, []))
    assert "is not a constant" in miss(model)


def test_a_subgraph_counts_as_a_reader():
    tail = """y = If(flag) <then_branch = a () => (float[] t) { t = Neg(u) },
        else_branch = b () => (float[] e) { e = Neg(n) }>"""
    assert "reads 'u'" in miss(between_products(tail=tail, flag=np.array(True)))


@pytest.mark.parametrize(("factor", "fits"), [(1.702, True), (1.7, False)])
def test_a_constant_is_rounded_to_the_models_type(factor, fits):
    pattern = elementwise_op("""(x) => (y) { k = Constant<value_float=1.702>()  c = CastLike(k, x)
        a = Mul(x, c)  s = Sigmoid(a)  y = Mul(x, s) }""")
    text = "(float16[N] x) => (y) { a = Mul(x, k)  s = Sigmoid(a)  y = Mul(s, x) }"
    model = parse_model(text, dtype=np.float16, k=factor)
    assert op_counts(replaced(model, pattern)) == {"Mine": 1} if fits else miss(model, pattern)


def test_an_attribute_is_bound_from_a_default_and_must_be_the_same_everywhere():
    pattern = elementwise_op("""<alpha> (x) => (y) {
        a = LeakyRelu<alpha: float = @alpha>(x)  y = Elu<alpha: float = @alpha>(a) }""")
    text = "(float[N] x) => (y) {{ a = LeakyRelu{}(x)  y = Elu<alpha=0.01>(a) }}"
    assert attributes(replaced(parse_model(text.format("")), pattern)) == {
        "alpha": np.float32(0.01)
    }
    assert "but alpha is" in miss(parse_model(text.format("<alpha=0.5>")), pattern)


def test_a_convolutions_defaults_need_not_be_written():
    pattern = elementwise_op("(x, w) => (y) { c = Conv(x, w)  y = Relu(c) }")
    text = "(float[1,2,1,1] x) => (y) {{ c = Conv<{}>(x, w)  y = Relu(c) }}"
    spelled = "kernel_shape=[1,1], strides=[1,1], pads=[0,0,0,0], group=1"
    replaced(parse_model(text.format(spelled), w=(2, 2, 1, 1)), pattern)
    assert "group" in miss(parse_model(text.format("group=2"), w=(2, 1, 1, 1)), pattern)


def test_a_softmax_that_flattens_is_another_op():
    pattern = elementwise_op("<axis> (x) => (y) { y = Softmax<axis: int = @axis>(x) }")
    text = "(float[2,3,4] x) => (y) {{ y = Softmax<axis={}>(x) }}"
    replaced(parse_model(text.format(2), opset=11), pattern)
    assert "another kind of Softmax" in miss(parse_model(text.format(1), opset=11), pattern)


def test_a_planner_that_gives_another_shape_is_not_used():
    pattern = elementwise_op("(x, b) => (y) { d = Sub(x, b)  y = Relu(d) }")
    model = parse_model("(float[N,1] x) => (y) { d = Sub(x, b)  y = Relu(d) }", b=(4,))
    assert "gives the shape" in miss(model, pattern)


def test_several_outputs():
    pattern = elementwise_op("(a, b, c) => (s, y) { s = Add(a, b)  y = Div(s, c) }")
    text = "(float[N] a, float[N] b) => (y, z) {{ {} s = Add(a, b)  z = Neg(s) {} y = Div(s, c) }}"
    early, late = (
        parse_model(text.format("c = Exp(a)", "")),
        parse_model(text.format("", "c = Exp(z)")),
    )
    assert op_counts(replaced(early, pattern)) == {"Exp": 1, "Mine": 1, "Neg": 1}
    assert "read before an input exists" in miss(late, pattern)


def test_arithmetic_on_sizes_is_left():
    pattern = elementwise_op("(a, b) => (y) { y = Mul(a, b) }")
    text = "(float[N] x) => (float[] y) { s = Shape(x)  t = Mul(s, k)  y = ConstantOfShape(t) }"
    assert "size" in miss(parse_model(text, k=ints(2)), pattern)


def test_layers_share_a_body_and_fusion_goes_on_around_them():
    tail = """j = Add(n, h)  p2 = Pow(j, two)  m2 = ReduceMean(p2, last)  s2 = Add(m2, eps)
        r2 = Sqrt(s2)  u2 = Div(j, r2)  o = Mul(u2, g)
        t = Transpose<perm=[0,2,1]>(o)  y = MatMul(o, t)"""
    model = between_products(tail=tail)
    register_pattern(RMS_NORM)
    result = rewrite_model(model)
    assert result.report.fused["RMSNorm"] == 2 and not result.report.unmatched
    assert not result.report.left_alone
    assert [function.name for function in result.model.functions].count("RMSNorm") == 1
    [shape] = (it.type.tensor_type.shape for it in result.model.graph.value_info if it.name == "o")
    assert [dim.dim_param or dim.dim_value for dim in shape.dim] == ["B", "S", 8]
    assert_equivalent(result.model, model, [random_feed(model, B=3, S=5)])


def test_a_body_that_folds_to_a_constant_passes_through_fp16():
    register_pattern(elementwise_op("(x) => (y) { s = Shape(x)  y = ConstantOfShape(s) }"))
    model = parse_model("(float[3] x) => (y) { s = Shape(x)  y = ConstantOfShape(s) }")
    result = rewrite_model(model, precision="fp16")
    assert_equivalent(result.model, model)
    assert op_counts(result.model) == {"Mine": 1}


def test_a_rewrite_reports_what_came_closest():
    register_pattern(RMS_NORM)
    report = rewrite_model(between_products(two=4.0)).report
    assert "'p' is 4.0, not 2.0" in report.unmatched["RMSNorm"]
    assert "Not matched:\n  RMSNorm: it came closest at 'norm'" in str(report)
    assert not rewrite_model(replaced(between_products())).report.unmatched


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("RMSNorm", "Unknown", "needs an op of that name"),
        ("Sqrt(safe)", "Root(safe)", "no standard op"),
        ("Sqrt(safe)", "Sqrt(save)", "'save' before anything defines it"),
        ("Sqrt(safe)", "Sqrt(mean)", "'safe', which its last node does not depend on"),
        ("Mul(unit, weight)", "Neg(unit)", "its input 'weight'"),
        (": float = @eps", " = 0.1", "never reads @eps"),
        ("value_float = 2.0", "value_float: float = @power", "no attribute 'power'"),
        ("=> (y)", "=>", "not an ONNX function"),
    ],
)
def test_a_faulty_pattern_is_refused_at_once(old, new, message):
    with pytest.raises(ValueError, match=message):
        register_pattern(RMS_NORM.replace(old, new))
