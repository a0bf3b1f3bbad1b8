"""A dry run on the CPU foresees the calls that a real session makes."""

import onnx
import pytest
from hard_cases import CASES

from ort_triton import ep, rewrite_model
from ort_triton.bundles.compiling import dry_run
from ort_triton.ep.cuda.devices import device_at
from ort_triton.ep.host import range_plans
from ort_triton.ep.host.nodes import signature_of
from ort_triton.ep.planning.plans import encoded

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
    """Each call that was planned for its own sake, and its plan."""
    onnx.save(model, path := folder / "model.onnx")
    drafts, _ = dry_run(path, device_at(ORDINAL, False), None, feeds, fit=lambda drafts: False)
    return [draft.plans[0] for each in drafts.values() for draft in each if not draft.is_spare]


def kind_of(call):
    constants = tuple(tensor.buffer.constant for tensor in call.inputs)
    outputs = tuple(output.dtype for output in call.outputs)
    return call.op.name, call.config.to_json(), constants, outputs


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
    made = {(kind_of(call), signature_of(call)) for _, call in planned}
    drafts = foreseen(model, case.feeds, tmp_path)
    assert {(kind_of(call), signature_of(call)) for call, _ in drafts} <= made
    for kind, signature in made:
        plans = [encoded(c, plan, signature_of(c)) for c, plan in drafts if kind_of(c) == kind]
        assert range_plans.fit(plans, signature) is range_plans.Fit.BEST


@pytest.mark.parametrize(("dtype", "number"), [("float16", 10), ("bfloat16", 16)])
def test_narrow_types_survive_ops_that_the_cpu_lacks_for_them(dtype, number, tmp_path):
    text = f"""(float[N,8] x) => ({dtype}[N,8] y) <int64 last = {{1}}> {{
        narrow = Cast<to={number}>(x)  a = CumSum(narrow, last)
        p = MatMul(a, w)  y = CumSum(p, last)
    }}"""
    model = rewrite_model(parse_model(text, opset=22, ir_version=10, dtype=dtype, w=(8, 8))).model
    calls = foreseen(model, [{"x": [[0.0] * 8] * 3}], tmp_path)
    [product] = (call for call, _ in calls if call.op.name == "FusedMatMul")
    assert [(x.dtype, x.shape) for x in product.inputs] == [(dtype, (3, 8)), (dtype, (8, 8))]
    assert product.inputs[1].buffer.constant and product.outputs[0].dtype == dtype
