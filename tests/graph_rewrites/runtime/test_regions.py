"""Which nodes become regions. Those of the domain `user` stand for the ones that have kernels."""

import onnx_ir as ir
import pytest

from ort_triton.graph_rewrites import load_model
from ort_triton.graph_rewrites.runtime.regions import REGION, form_regions

from support.graphs import parse_model


def formed(body, outputs="float[N] y"):
    text = f"(float[N] x, bool flag) => ({outputs}) {{ {body} }}"
    model = load_model(parse_model(text, domains=["user"]))
    for value in (value for node in model.graph.all_nodes() for value in node.outputs):
        if value.name != "untyped":
            value.dtype = ir.DataType.FLOAT
    form_regions(model, lambda node: node.domain == "user")
    return model


def outline(graph):
    """Each region as its members' ops, then its inputs and outputs."""

    def describe(node):
        if node.op_type != REGION:
            return node.op_type
        ops = "".join(each.value for key, each in node.attributes.items() if key.endswith(".op"))
        inputs, outputs = ("".join(v.name for v in side) for side in (node.inputs, node.outputs))
        return f"{ops}:{inputs}>{outputs}"

    return " ".join(map(describe, graph))


CASES = {
    "a chain": ("a = user.A(x)  b = user.B(a, a)  y = user.C(b, x)", "ABC:x>y"),
    "one node": ("a = Neg(x)  y = user.A(a)", "Neg A"),
    "others move out of the way": (
        "a = user.A(x)  n = Neg(x)  s = Sin(a)  b = user.B(a, n)  y = Add(b, s)",
        "Neg AB:xn>ab Sin Add",
    ),
    "a path through another node cuts": (
        "a = user.A(x)  b = user.B(a)  s = Sin(b)  c = user.C(s, a)  y = user.D(c)",
        "AB:x>ab Sin CD:sa>y",
    ),
    "branches are cut together": (
        "a = user.A(x)  s = Sin(a)  b = user.B(s)  c = user.C(x)  t = Cos(c)  y = user.D(t, b)",
        "AC:x>ac Sin Cos BD:st>y",
    ),
    "an unread output stays inside": ("a, b = user.A(x)  y = user.B(a)", "AB:x>y"),
    "nothing reads them": ("a = user.A(x)  b = user.B(a)  y = Neg(x)", "A B Neg"),
    "a value of no type": (
        "untyped = user.A(x)  b = user.B(untyped)  y = user.C(b)",
        "A BC:untyped>y",
    ),
    "an omitted input": ('a = user.A(x)  y = user.B(a, "", x)', "A B"),
}


@pytest.mark.parametrize(("body", "expected"), CASES.values(), ids=CASES)
def test_regions_are_as_few_as_the_other_nodes_allow(body, expected):
    assert outline(formed(body).graph) == expected


def test_a_branch_has_regions_of_its_own_and_reads_the_outer_ones():
    model = formed("""a = user.A(x)  b = user.B(a)
        r = If(flag) <then_branch = t () => (float[N] d) { c = user.C(a)  d = user.D(c) },
                      else_branch = e () => (float[N] n) { n = Neg(x) }>
        y = user.E(r, b)""")
    assert outline(model.graph) == "AB:x>ab If E"
    assert [outline(graph) for graph in model.graph.subgraphs()] == ["CD:a>d", "Neg"]
    assert model.opset_imports["ort_triton"] == 1
