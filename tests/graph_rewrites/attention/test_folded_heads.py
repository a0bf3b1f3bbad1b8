"""A product broadcasts a table for each head, and neither it nor the heads are copied."""

import pytest

from ort_triton.graph_rewrites import rewrite_model

from support.fused import op_types
from support.graphs import assert_equivalent, ints, parse_model, random_feed

RULE = "Tile before a product turned into a broadcast"


def checked(table=(3, 4, 4), counts="batch, one, one", perm="0,2,1", opset=18):
    text = f"""(float[B,5,3,4] x) => (y) {{
        sizes = Shape(x)  batch = Gather(sizes, zero)  length = Gather(sizes, one)
        matrices = Mul(batch, three)  flat = Concat<axis=0>(matrices, length, four)
        heads = Transpose<perm=[0,2,1,3]>(x)  folded = Reshape(heads, flat)
        repeats = Concat<axis=0>({counts})  tiled = Tile(table, repeats)
        turned = Transpose<perm=[{perm}]>(tiled)  y = MatMul(folded, turned) }}"""
    numbers = {"zero": ints(0), "one": ints(1), "three": ints(3), "four": ints(4)}
    model = parse_model(text, opset=opset, table=table, **numbers)
    result = rewrite_model(model)
    assert_equivalent(result.model, model, [random_feed(model, B=b) for b in (1, 2, 3)])
    return result


@pytest.mark.parametrize("perm", ["0,2,1", "0,1,2"])
def test_it_is_one_node(perm):
    assert op_types(checked(perm=perm).model) == ["FusedMatMul"]


@pytest.mark.parametrize(
    "options",
    [
        {"table": (1, 4, 4), "counts": "matrices, one, one"},
        {"table": (3, 4, 4), "counts": "batch, three, one"},
        {"opset": 13},
    ],
    ids=["one table for all heads", "tiled along another axis too", "an old opset"],
)
def test_left_alone(options):
    assert not checked(**options).report.simplified[RULE]
