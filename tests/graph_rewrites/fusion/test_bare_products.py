import numpy as np
import pytest

from ort_triton import rewrite_model

from support.fused import op_types
from support.graphs import parse_model


def rewritten(shape, body="y = MatMul(x, w)", columns=768):
    text = f"(float16[{shape}] x) => (y) {{ {body} }}"
    return rewrite_model(parse_model(text, dtype=np.float16, w=(768, columns)))


def test_a_large_bare_product_is_left_to_cublas():
    result = rewritten("32,128,768")
    assert op_types(result.model) == ["MatMul"]
    assert "cuBLAS" in result.report.left_alone[0].reason


@pytest.mark.parametrize(
    "arguments",
    [
        {"shape": "N,128,768"},
        {"shape": "4096,768", "columns": 769},
        {"shape": "4096,768", "body": "p = MatMul(x, w) y = Relu(p)"},
        {"shape": "768,4096", "body": "t = Transpose(x) y = MatMul(t, w)"},
    ],
    ids=["may be small", "odd", "has an epilogue", "transposed"],
)
def test_other_products_are_ours(arguments):
    assert op_types(rewritten(**arguments).model) == ["FusedMatMul"]
