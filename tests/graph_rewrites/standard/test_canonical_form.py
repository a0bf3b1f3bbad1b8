import numpy as np
import onnx
import pytest

from support.graphs import assert_outputs_agree, op_counts, parse_model, random_feed, run_reference
from support.normalising import check_normalised, normalise

LISTED_WEIGHT = "(float[2] x, float[2] w) => (y) { n = Neg(w)  y = Add(x, n) }"


def test_unsorted_nodes_are_sorted():
    text = "(float[2] x) => (float[2] y) { y = Neg(b)  b = Abs(a)  a = Relu(x) }"
    check_normalised(parse_model(text), "Relu Abs Neg")


def test_constant_nodes_become_initializers_and_dead_code_goes():
    text = """(float[2] x) => (y) {
        a = Constant<value = float[2] {1, 2}>()  b = Constant<value_float = 3.0>()
        at = Constant<value_ints = [1, 0]>()
        dead = Mul(x, unused)  also_dead = Relu(dead)
        s = Add(x, a)  p = Mul(s, b)  y = Gather(p, at)
    }"""
    result = check_normalised(parse_model(text, unused=(2,)), "Add Mul Gather")
    assert {tensor.name for tensor in result.model.graph.initializer} == {"a", "b", "at"}


def test_listed_initializer_can_still_be_fed():
    model = parse_model(LISTED_WEIGHT, w=(2,))
    feeds = [random_feed(model), random_feed(model) | {"w": np.float32([5, 6])}]
    result = check_normalised(model, "Neg Add", feeds)
    assert "initializers_as_constants" in result.report.notes[0]


@pytest.mark.parametrize(("ir_version", "as_constants"), [(3, False), (8, True)])
def test_listed_initializer_as_a_constant(ir_version, as_constants):
    model = parse_model(LISTED_WEIGHT, opset=9, ir_version=ir_version, w=(2,))
    result = check_normalised(model, "Add", initializers_as_constants=as_constants)
    assert [value.name for value in result.model.graph.input] == ["x"]
    assert not result.report.notes


def with_function(domain, opset=18, body="r = Mul(a, k)"):
    text = f"""(float[2] x) => (float[2] y) {{
        k = {domain}.Scale<by=2.0>(x)  y = {domain}.Scale<by=-3.0>(k)
    }}
    <domain: "{domain}", opset_import: ["": {opset}, "{domain}": 1]>
    Scale <by> (a) => (r) {{ k = Constant<value_float: float = @by>()  {body} }}"""
    return parse_model(text, domains=[domain])


def test_functions_are_inlined():
    result = check_normalised(with_function("local"), "Mul Mul")
    assert result.report.simplified["function inlined"] == 2
    assert not result.model.functions


@pytest.mark.parametrize(("domain", "opset"), [("ort_triton", 18), ("local", 17)])
def test_function_stays_a_call(domain, opset):
    model = with_function(domain, opset)
    result = check_normalised(model, "Scale Scale")
    assert [node.op_type for node in result.model.functions[0].node] == ["Constant", "Mul"]


def test_recursive_function_is_reported():
    result = normalise(with_function("local", body="r = local.Scale<by=1.0>(a)"))
    assert op_counts(result.model) == {"Scale": 2}
    assert "recursive" in result.report.notes[0]


@pytest.mark.parametrize("domain", ["ort_triton", "acme"])
def test_unknown_op_keeps_its_value_info(domain):
    text = f"""(float[N,3] x) => (float[N,3] y) <float[N,3] t, int64[7] unused> {{
        t, unused = {domain}.Relu<slope=2>(w)  y = Add(t, x)
    }}"""
    model = parse_model(text, domains=[domain], w=(3,))
    graph = normalise(model).model.graph
    assert [(node.domain, node.op_type) for node in graph.node] == [(domain, "Relu"), ("", "Add")]
    assert all(info in graph.value_info for info in model.graph.value_info)


def test_if_on_a_static_dim_becomes_its_branch():
    text = """(float[N,1] x) => (float[N] y) {
        shape = Shape(x)  width = Gather(shape, one)  is_unit = Equal(width, one)
        s = If(is_unit) <
            then_branch = yes () => (float[N] t) <int64[1] axes = {1}> {
                k = Constant<value_float = 2.0>()  m = Mul(x, k)  t = Squeeze(m, axes)
            },
            else_branch = no () => (float[N] t) { m = Neg(x)  t = Squeeze(m, one) }
        >
        y = Relu(s)
    }"""
    check_normalised(parse_model(text, one=np.int64([1])), "Mul Squeeze Relu")


def test_generated_node_names_do_not_collide():
    model = parse_model('(float[2] x) => (y) { a = Relu(x)  ["node_Relu_0"] y = Relu(a) }')
    rewritten, feed = normalise(model).model, random_feed(model)
    onnx.checker.check_model(rewritten)
    assert_outputs_agree(run_reference(rewritten, feed), run_reference(model, feed))
