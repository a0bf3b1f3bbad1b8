"""Functions from bytes to bytes become tables, with exactly ONNX Runtime's results."""

import numpy as np
import pytest

from ort_triton.graph_rewrites import rewrite_model

from support.fused import configs
from support.graphs import assert_equivalent, parse_model
from support.sessions import assert_kernels_agree

GELU = """
    a = Div(d, root)  e = Erf(a)  eq = QuantizeLinear(e, fine)  ed = DequantizeLinear(eq, fine)
    f = Add(ed, root)  r = Mul(d, f)"""


def between_quantizers(core, dtype="int8", outputs="", opset=18):
    constants = {"coarse": 0.031, "fine": 0.0077, "root": 1.4142, "row": (256,)}
    text = f"""({dtype}[256] x) => (y {outputs}) {{
        d = DequantizeLinear(x, coarse, zero)  {core}  y = QuantizeLinear(r, coarse, zero) }}"""
    used = {name: value for name, value in constants.items() if name in text}
    model = parse_model(text, opset=opset, zero=np.dtype(dtype).type(99), **used)
    rewritten, feeds = rewrite_model(model).model, [{"x": np.arange(256).astype(dtype)}]
    assert_equivalent(rewritten, model, feeds)
    assert_kernels_agree(rewritten, model, feeds)
    return [step["op"] for each in configs(rewritten) for step in each.attributes["epilogue"]]


@pytest.mark.parametrize(("dtype", "opset"), [("int8", 10), ("uint8", 18)])
def test_branches_and_inner_pairs_are_one_table(dtype, opset):
    assert between_quantizers(GELU, dtype, opset=opset) == ["Table"]


def test_others_may_read_the_dequantised_input():
    assert sorted(between_quantizers(GELU, outputs=", d"))[:3:2] == ["DequantizeLinear", "Table"]


@pytest.mark.parametrize(
    ("core", "outputs"),
    [("r = Abs(d)", ""), ("t = Tanh(d)  r = Add(t, row)", ""), ("t = Tanh(d)  r = Abs(t)", ", t")],
    ids=["cheap", "another tensor", "another reader"],
)
def test_what_is_left_alone(core, outputs):
    assert "Table" not in between_quantizers(core, outputs=outputs)
