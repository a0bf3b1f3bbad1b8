"""A dry run on the CPU foresees the calls that a real session makes."""

import onnx
import pytest
from hard_cases import CASES

from ort_triton import ep, rewrite_model
from ort_triton.bundles.compiling import dry_run
from ort_triton.ep.bundle.plans_file import types_of
from ort_triton.ep.cuda.devices import device_at

from support.graphs import parse_model
from support.kernels import ORDINAL
from support.sessions import open_session

AWKWARD = [
    "dynamic_residual_may_broadcast",
    "if_captures_intermediate",
    "loop_captures_weight",
    "weights_fed_at_run_time",
    "layout_resize_between_convs",
]


def foreseen(model, feeds, folder):
    onnx.save(model, folder / "model.onnx")
    calls, _ = dry_run(folder / "model.onnx", device_at(ORDINAL, False), [], feeds)
    return [call for of_kind in calls.values() for _, call in of_kind.values()]


def facts_of(call):
    constants = tuple(tensor.buffer.constant for tensor in call.inputs)
    outputs = tuple(output.dtype for output in call.outputs)
    return call.op.name, call.config.to_json(), types_of(call), constants, outputs


# The CPU provider, which the interpreter runs on, computes some fp16 nodes in fp32.
@pytest.mark.parametrize("precision", [None, pytest.param("fp16", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", AWKWARD)
def test_the_calls_are_those_of_a_session(name, precision, tmp_path):
    case = CASES[name]()
    model = rewrite_model(case.model, precision=precision).model
    session = open_session(model)
    with ep.record_nodes() as planned:
        for feed in case.feeds:
            session.run(None, feed)
    assert planned
    expected = {facts_of(call) for _, call in planned}
    assert set(map(facts_of, foreseen(model, case.feeds, tmp_path))) == expected


@pytest.mark.parametrize(("dtype", "number"), [("float16", 10), ("bfloat16", 16)])
def test_narrow_types_survive_ops_that_the_cpu_lacks_for_them(dtype, number, tmp_path):
    text = f"""(float[N,8] x) => ({dtype}[N,8] y) <int64 last = {{1}}> {{
        narrow = Cast<to={number}>(x)  a = CumSum(narrow, last)
        p = MatMul(a, w)  y = CumSum(p, last)
    }}"""
    model = rewrite_model(parse_model(text, opset=22, ir_version=10, dtype=dtype, w=(8, 8))).model
    calls = foreseen(model, [{"x": [[0.0] * 8] * 3}], tmp_path)
    [product] = (call for call in calls if call.op.name == "FusedMatMul")
    assert types_of(product) == ((number, (3, 8)), (number, (8, 8)))
    assert product.inputs[1].buffer.constant and product.outputs[0].dtype == dtype
