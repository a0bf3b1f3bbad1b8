"""Dynamic quantisation gives ONNX Runtime's very bytes, whichever kernel has noted the range."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from ort_triton.ep.eager.direct import LoadedPlan, torch_dtype
from ort_triton.ops.planning.plan import Output

from support.candidates import plan_with
from support.graphs import parse_model, reference_session
from support.kernels import DEVICE, Trial, channels_last, path_of, random, step

REFERENCE = reference_session(
    parse_model("(float[N] x) => (q, scale, zero) { q, scale, zero = DynamicQuantizeLinear(x) }")
)
HALF = torch.float16


def call_of(trial, dtype=np.int8):
    call = trial.call()
    own = call.outputs if trial.op != "FusedDynamicQuantize" else []
    views = dict.fromkeys((0, 1), (0, 3, 1, 2)) if trial.channels_last else {}
    outputs = [*own, *(Output(np.dtype(each)) for each in (dtype, np.float32, dtype))]
    return replace(call, outputs=outputs, config=replace(call.config, output_views=views))


def run(plan, inputs):
    shapes = [([int(n) for n in y.shape], torch_dtype(y.dtype)) for y in plan.outputs]
    outputs = [torch.full(shape, 113, dtype=dtype, device=DEVICE) for shape, dtype in shapes]
    LoadedPlan(plan).run([x.to(DEVICE) for x in inputs], outputs)
    return [y.cpu() for y in outputs]


def assert_quantized(x, q, scale, zero):
    expected = REFERENCE.run(None, {"x": x.float().flatten().numpy()})
    offset = 128 * (q.dtype == torch.int8)
    assert (scale.item(), zero.item() + offset) == (expected[1], expected[2])
    np.testing.assert_array_equal(q.flatten().int() + offset, expected[0])


def kernels_of(plan):
    return [launch.kernel.__name__ for launch in plan.launches]


def ties(low, high):
    """Each tie between two steps of this range, with its neighbours."""
    ends = torch.tensor([low, high])
    x = (torch.arange(-255, 255) + 0.5) * ((ends[1] - ends[0]) / 255)
    return torch.cat([ends, x, *(x.nextafter(end) for end in ends)]).clamp(*ends)


CASES = {
    "ties": ties(-1.7, 3.1),
    "exact ties": ties(-2.5, 252.5),
    "tiny": ties(-1e-37, 3e-38),
    "huge": ties(-1e38, 2e38),
    "positive": random(50).abs() + 1,
    "negative": -random(50).abs() - 1,
    "zeros": torch.tensor([0.0, -0.0]),
    "empty": torch.zeros(0, 3),
    "scalar": torch.tensor(-3.0),
    "fp16": random(5, 7, dtype=HALF),
    "bf16": random(5, 7, dtype=torch.bfloat16),
}


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("x", CASES.values(), ids=CASES)
def test_a_small_tensor_takes_one_launch(x, dtype):
    plan = call_of(Trial("FusedDynamicQuantize", [x], {}), dtype).plan()
    assert kernels_of(plan) == ["_quantize"]
    assert_quantized(x, *run(plan, [x]))


def test_programs_take_several_blocks_each():
    x = random(9 * 4096 + 5)
    x[-1] = 9
    call = call_of(Trial("FusedDynamicQuantize", [x], {}))
    plan = replace(call, device=replace(call.device, multiprocessors=1)).plan()
    assert kernels_of(plan) == ["_measure", "_quantize"]
    assert_quantized(x, *run(plan, [x]))


def test_a_copy_notes_the_range_of_what_it_copies():
    x = random(70, 130)
    x[:, 65:] *= 10
    half = step("Slice", "input0", starts=[0], ends=[65], axes=[1], steps=[1])
    plan = call_of(Trial("FusedDynamicQuantize", [x], {"prologues": [[half]]})).plan()
    assert kernels_of(plan) == ["_elementwise", "_quantize"]
    assert_quantized(x[:, :65], *run(plan, [x]))


@pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan, -torch.nan])
def test_what_is_not_finite_shows_in_the_scale(bad):
    x = random(5000)
    x[77] = bad
    epilogue = [step("Return", "input0", quantized=0)]
    plan = call_of(Trial("FusedElementwise", [x], {"epilogue": epilogue})).plan()
    assert not run(plan, [x])[2].isfinite()


def halves(*shapes):
    tensors = (random(*shape, dtype=HALF, scale=0.3) for shape in shapes)
    return [channels_last(x) if x.ndim == 4 else x for x in tensors]


ANCHORS = {
    "product": (
        "FusedMatMul",
        [random(70, 64, dtype=HALF), random(72, 64, dtype=HALF).T],
        {},
        (70, 72),
    ),
    "norm": ("FusedLayerNorm", halves((5, 900)), {}, (5, 900)),
    "attention": ("FusedAttention", halves(*[(2, 35, 64)] * 3), {}, (2, 35, 64)),
    "convolution": ("FusedConv", halves((1, 16, 13, 13), (40, 16, 3, 3)), {}, (1, 40, 11, 11)),
    "depthwise": (
        "FusedConv",
        halves((1, 40, 13, 13), (40, 1, 3, 3)),
        {"group": 40},
        (1, 40, 11, 11),
    ),
}


def quantizing(op, inputs, attributes, shape):
    """Lanes past the tensor's edges compute about 50, far above its own elements."""
    steps = [step("Add", "anchor", f"input{len(inputs)}"), step("Add", "step0", 50)]
    epilogue = [*steps, step("Return", "step1", quantized=0)]
    inputs = [*inputs, halves(shape)[0] - 50]
    return Trial(op, inputs, attributes | {"epilogue": epilogue}, channels_last=len(shape) == 4)


@pytest.mark.parametrize("name", ANCHORS)
def test_an_epilogue_notes_the_range(name):
    trial = quantizing(*ANCHORS[name])
    call = call_of(trial)
    candidates = call.plan().candidates
    paths = {path_of(each): each for each in reversed(candidates)} if name == "product" else {}
    for candidate in {candidates[0], candidates[-1], *paths.values()}:
        plan = plan_with(call, repr(candidate))
        assert "_measure" not in kernels_of(plan)
        assert_quantized(*run(plan, trial.inputs))


def test_attention_keeps_the_digits_that_tf32_would_lose():
    q, k, v = (random(2, 70, 64, seed=seed) / 2 for seed in range(3))
    epilogue = [step("Return", "anchor", quantized=0)]
    trial = Trial("FusedAttention", [q, k, v], {"epilogue": epilogue}, tf32=True)
    floats, *_ = run(call_of(trial).plan(), trial.inputs)
    expected = (q.double() @ k.double().mT).softmax(-1) @ v.double()
    np.testing.assert_allclose(floats, expected, atol=1e-5)


@pytest.mark.parametrize("index", [-1, 1, 0.5, "anchor"])
def test_it_must_name_a_result(index):
    epilogue = [step("Return", "input0", quantized=index)]
    with pytest.raises(ValueError, match="names no result"):
        call_of(Trial("FusedElementwise", [random(3)], {"epilogue": epilogue})).plan()
