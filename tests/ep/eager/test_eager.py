"""`ort_triton.call`: ops on torch tensors."""

import pytest
import torch
import torch.nn.functional as F

from ort_triton import call, ep

from support.kernels import DEVICE, assert_close, channels_last, random, step

RELU = [step("Relu", "input0")]
SUBTRACT = [step("Sub", "input0", "input1")]


def on_device(*shape, **options):
    return random(*shape, **options).to(DEVICE)


def exact(tensor):
    return tensor.cpu().double()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_the_output_has_the_inputs_layout(layout):
    x, w = on_device(2, 4, 5, 6).contiguous(memory_format=layout), on_device(8, 4, 3, 3)
    before = ep.launch_count()
    y = call("FusedConv", x, w, pads=[1, 1, 1, 1])
    assert ep.launch_count() > before
    assert y.is_contiguous(memory_format=layout)
    assert_close(y, F.conv2d(exact(x), exact(w), padding=1))


def test_a_weight_gradient_from_channels_last_tensors():
    x, dy = channels_last(on_device(2, 4, 5, 5)), channels_last(on_device(2, 3, 4, 4))
    expected = torch.nn.grad.conv2d_weight(exact(x), (3, 4, 2, 2), exact(dy))
    assert_close(call("ConvGradWeight", dy, x, kernel_shape=[2, 2]), expected)


@pytest.mark.parametrize(
    "part",
    [
        lambda t: t[:6],
        lambda t: t[::2],
        lambda t: t[:8, :6].T,
        lambda t: t.view(-1)[1:49].view(6, 8),
    ],
    ids=["contiguous", "strided", "transposed", "unaligned"],
)
def test_out_is_written_and_nothing_around_it(part):
    a, b = on_device(6, 5), on_device(5, 8)
    memory, expected = torch.full((12, 8), 113.0, device=DEVICE), torch.full((12, 8), 113.0)
    out = part(memory)
    assert call("FusedMatMul", a, b, out=out) is out
    part(expected).copy_(exact(a) @ exact(b))
    assert_close(out, part(expected))
    assert torch.equal(memory.cpu() == 113, expected == 113)


def test_in_place():
    x = on_device(3, 700)
    expected, before = exact(x).relu(), ep.launch_count()
    assert call("FusedElementwise", x, epilogue=RELU, out=x) is x
    assert ep.launch_count() == before + 1
    assert_close(x, expected)


def test_out_may_overlap_inputs_in_any_way():
    x = on_device(96, 96)
    expected = exact(x) - exact(x).T
    assert_close(call("FusedElementwise", x, x.T, epilogue=SUBTRACT, out=x), expected)
    expected = exact(x) @ exact(x)
    assert_close(call("FusedMatMul", x, x, out=x), expected)
    flat = x.view(-1)
    expected = exact(flat[:-8]).relu()
    assert_close(call("FusedElementwise", flat[:-8], epilogue=RELU, out=flat[8:]), expected)


def test_a_loss_in_place():
    x, target = on_device(50), on_device(50, seed=1)
    expected = F.smooth_l1_loss(exact(x), exact(target), reduction="none")
    assert_close(call("SmoothL1Loss", x, target, reduction="none", out=x), expected)


def test_plans_are_not_shared_between_attributes_that_only_compare_equal():
    x, epilogue = torch.ones(4, device=DEVICE), [step("Mul", "input0", 0.0)]
    for factor in (0.0, -0.0, 3.0):
        epilogue[0]["args"][1] = factor  # The same list each time.
        assert call("FusedElementwise", x, epilogue=epilogue)[0].item().hex() == factor.hex()


def test_tf32_follows_torch():
    a, b = on_device(32, 64), on_device(64, 32)
    expected = exact(a) @ exact(b)
    assert_close(call("FusedMatMul", a, b), expected)
    torch.set_float32_matmul_precision("high")
    try:
        error = (exact(call("FusedMatMul", a, b)) - expected).norm() / expected.norm()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert 1e-4 < error < 5e-4


def test_mistakes():
    x = on_device(2, 3)
    with pytest.raises(ValueError, match=r"out has shape \[3, 2\], not \[2, 3\]"):
        call("FusedElementwise", x, epilogue=RELU, out=on_device(3, 2))
    with pytest.raises(ValueError, match="share memory"):
        call("FusedElementwise", x, epilogue=RELU, out=on_device(3).expand(2, 3))
    with pytest.raises(ValueError, match="planned as float32, but is float16"):
        call("SmoothL1Loss", x, x, out=on_device(dtype=torch.float16))
    with pytest.raises(ValueError, match="attribute 'epilogue' is missing"):
        call("FusedElementwise", x)
    with pytest.raises(ValueError, match=r"'Unheard' .* is not registered"):
        call("Unheard", x)
    with pytest.raises(TypeError, match="attributes by keyword"):
        call("SmoothL1Loss", x, x, 0.5)
    with pytest.raises(ValueError, match="the tensors are on meta"):
        call("FusedElementwise", x.to("meta"), epilogue=RELU)


def test_a_call_logs_its_choice(caplog):
    caplog.set_level("DEBUG", "ort_triton.ep.planning")
    call("FusedMatMul", on_device(3, 19), on_device(19, 7))
    assert any("FusedMatMul for [(3, 19), (19, 7)]: choice" in line for line in caplog.messages)
