"""`ort_triton.functional` against PyTorch in float64."""

import inspect

import pytest
import torch
from torch.nn import functional as reference

from ort_triton import ep
from ort_triton import functional as ours

DEVICE = "cuda" if ep.execution_mode() is ep.Mode.CUDA else "cpu"
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2, torch.int32: 0}
INT8, UINT8 = torch.int8, torch.uint8


def tensor(spec, dtype=torch.float32):
    """`spec` is a shape, which may end in an integer type."""
    if spec and isinstance(spec[-1], torch.dtype):
        limits = torch.iinfo(spec[-1])
        return torch.randint(limits.min, limits.max + 1, spec[:-1], dtype=spec[-1]).to(DEVICE)
    return torch.randn(spec).to(DEVICE, dtype)


def gradient(forward, dy, x, *others):
    x = x.requires_grad_()
    return torch.autograd.grad(forward(x, *others), x, dy)[0]


def as_in_torch(name, shapes, *args, **kwargs):
    def use(module):
        return lambda *tensors, **out: getattr(module, name)(*tensors, *args, **kwargs, **out)

    return name, shapes, use(ours), use(reference)


def case(name, shapes, expected, *args, **kwargs):
    def run(*tensors, **out):
        return getattr(ours, name)(*tensors, *args, **kwargs, **out)

    return name, shapes, run, expected


def with_epilogue(name, shapes, activation, expected):
    """The last tensor is the residual."""

    def run(*tensors, **out):
        return getattr(ours, name)(
            *tensors[:-1], activation=activation, residual=tensors[-1], **out
        )

    plain = getattr(reference, name)
    return name, shapes, run, lambda *tensors: expected(plain(*tensors[:-1])) + tensors[-1]


def activation(name, shapes, expected, *args, **attributes):
    def run(*tensors, **out):
        return ours.activation(name, *tensors, *args, **attributes, **out)

    return "activation", shapes, run, expected


VOLUME, IMAGE, SIGNAL = (2, 4, 4, 5, 3), (2, 4, 7, 6), (2, 4, 9)
CASES = [
    as_in_torch("leaky_relu", [(3, 5)], -0.3),
    activation(
        "Gelu", [(3, 5)], lambda x: reference.gelu(x, approximate="tanh"), approximate="tanh"
    ),
    activation("Clip", [(9,)], lambda x: x.clamp(0, 0.5), 0, 0.5),
    activation("Clip", [(9,)], lambda x: x.clamp(max=0.25), max=0.25),
    activation("PRelu", [(3, 5), (5,)], reference.prelu),
    as_in_torch("smooth_l1_loss", [(3, 5), (3, 5)]),
    as_in_torch("smooth_l1_loss", [(3, 5), (3, 5)], reduction="none", beta=0.25),
    case(
        "smooth_l1_loss_grad",
        [(), (3, 5), (3, 5)],
        lambda *args: gradient(lambda x, t: reference.smooth_l1_loss(x, t, beta=2.0), *args),
        beta=2.0,
    ),
    as_in_torch("avg_pool1d", [SIGNAL], 3, 2, 1),
    as_in_torch("avg_pool2d", [IMAGE], 2),
    as_in_torch("avg_pool2d", [IMAGE], (3, 2), 2, (1, 0), True, False),
    as_in_torch("avg_pool2d", [IMAGE], 3, divisor_override=2),
    as_in_torch("avg_pool3d", [VOLUME], (3, 2, 2), 2, (1, 0, 1), True, False),
    case(
        "avg_pool_grad",
        [(2, 4, 4, 3), IMAGE],
        lambda dy, x: gradient(reference.avg_pool2d, dy, x, 3, 2, 1),
        *(3, 2, 1),
    ),
    as_in_torch("max_pool1d", [SIGNAL], 2),
    as_in_torch("max_pool2d", [IMAGE], 3, 2, 1, (2, 1), True),
    as_in_torch("max_pool3d", [VOLUME], (2, 3, 2), (2, 1, 1), 1),
    case("global_avg_pool", [IMAGE], lambda x: x.mean((2, 3), keepdim=True)),
    case("global_max_pool", [SIGNAL], lambda x: x.amax(2, keepdim=True)),
    case("matmul", [(2, 1, 3, 5), (3, 5, 4)], torch.matmul),
    as_in_torch("linear", [(2, 3, 5), (4, 5), (4,)]),
    with_epilogue("linear", [(3, 5), (4, 5), (4,), (3, 4)], "Gelu", reference.gelu),
    as_in_torch("conv1d", [SIGNAL, (6, 2, 3), (6,)], 2, 1, 2, 2),
    as_in_torch("conv2d", [IMAGE, (3, 4, 2, 3)], padding="same"),
    case(
        "conv2d",
        [IMAGE, (3, 4, 2, 3)],
        lambda x, w: reference.conv2d(reference.pad(x, (0, 2, 1, 0)), w),
        padding=(1, 0, 0, 2),
    ),
    with_epilogue(
        "conv2d",
        [IMAGE, (3, 4, 3, 3), (3,), (2, 3, 5, 4)],
        ("LeakyRelu", {"alpha": 0.2}),
        lambda y: reference.leaky_relu(y, 0.2),
    ),
    as_in_torch("conv3d", [VOLUME, (6, 2, 3, 2, 1), (6,)], (1, 2, 1), (1, 0, 1), 1, 2),
    as_in_torch("conv_transpose3d", [VOLUME, (4, 3, 2, 3, 2), (3,)], (2, 2, 1), (0, 1, 0)),
    as_in_torch("conv_transpose1d", [SIGNAL, (4, 3, 3), (6,)], 2, 1, 1, 2, 3),
    with_epilogue("conv_transpose2d", [(1, 4, 3, 3), (4, 3, 2, 2), (3,), (4,)], "Relu", torch.relu),
    case(
        "conv_grad_weight",
        [(2, 6, 4, 3), IMAGE],
        lambda dy, x: torch.nn.grad.conv2d_weight(x, (6, 2, 3, 3), dy, 2, 1, 1, 2),
        *(3, 2, 1, 1, 2),
    ),
]
INTEGER_CASES = [
    case("matmul_integer", [(3, 5, INT8), (5, 4, UINT8)], torch.matmul),
    case(
        "matmul_integer",
        [(4, 5, UINT8), (5, 4, INT8), (4, UINT8), (4, INT8)],
        lambda a, b, a_zero, b_zero: (a - a_zero[:, None]) @ (b - b_zero),
    ),
    case(
        "conv_integer",
        [(*IMAGE, UINT8), (3, 4, 3, 3, INT8), (UINT8,), (3, INT8)],
        lambda x, w, x0, w0: reference.conv2d(x - x0, w - w0[:, None, None, None], padding=1),
        padding=1,
    ),
]
TRIALS = [(*each, dtype) for each in CASES for dtype in (torch.float32, torch.float16)]
TRIALS += [(*each, torch.int32) for each in INTEGER_CASES]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("name", "shapes", "run", "expected", "dtype"), TRIALS, ids=[f"{t[0]}-{t[-1]}" for t in TRIALS]
)
def test_matches_torch_with_and_without_out(name, shapes, run, expected, dtype):
    tensors, before = [tensor(shape, dtype) for shape in shapes], ep.launch_count()
    wanted, result = expected(*(t.cpu().double() for t in tensors)), run(*tensors)
    assert ep.launch_count() > before
    assert result.dtype == dtype
    out = torch.full((*result.shape, 2), 113, dtype=dtype, device=DEVICE)
    target = out[..., 0]
    assert run(*tensors, out=target) is target
    assert (out[..., 1] == 113).all()
    for each in (result, target):
        tolerance = TOLERANCES[dtype]
        torch.testing.assert_close(each.cpu().double(), wanted, rtol=tolerance, atol=tolerance)


def test_every_public_name_has_a_case_and_takes_out():
    assert {trial[0] for trial in TRIALS} == set(ours.__all__)
    for name in ours.__all__:
        assert getattr(ours, name).__name__ == name
        assert "out" in inspect.signature(getattr(ours, name)).parameters


def test_every_argument_may_be_given_by_its_name():
    x = tensor(IMAGE)
    assert torch.equal(ours.max_pool2d(x=x, kernel_size=2), reference.max_pool2d(x, 2))


def test_in_place():
    whole = tensor((4, 6))
    expected = whole.clone()
    reference.leaky_relu(expected[:, ::2], 0.5, inplace=True)
    x = whole[:, ::2]
    assert ours.leaky_relu(x, 0.5, inplace=True) is x
    assert torch.equal(whole, expected)


def test_autograd_notices_that_a_saved_tensor_was_overwritten():
    x, w = tensor((3,)), tensor((3,)).requires_grad_()
    y = (x * w).sum()
    ours.leaky_relu(x, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_in_place_under_inference_mode():
    with torch.inference_mode():
        x = -torch.ones(3, device=DEVICE)
        assert ours.leaky_relu(x, 2.0, True).tolist() == [-2.0] * 3


def test_out_may_be_the_residual_or_a_factor():
    x, w = tensor((4, 4)), tensor((4, 4))
    expected = x.double() @ w.double().T + x
    torch.testing.assert_close(ours.linear(x, w, residual=x, out=x), expected.float())


@pytest.mark.parametrize(
    ("pool", "shape", "layout"),
    [("avg_pool2d", IMAGE, torch.channels_last), ("avg_pool3d", VOLUME, torch.channels_last_3d)],
)
def test_channels_last_in_gives_channels_last_out(pool, shape, layout):
    x = tensor(shape).contiguous(memory_format=layout)
    y = getattr(ours, pool)(x, 2)
    assert y.is_contiguous(memory_format=layout)
    torch.testing.assert_close(y, getattr(reference, pool)(x, 2))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: ours.activation("relu", x), "unknown activation 'relu'.*Relu"),
        (lambda x: ours.activation("Elu", x, slope=1), "Elu has the wrong.*'slope'"),
        (lambda x: ours.leaky_relu(x, inplace=True, out=x), "not both"),
        (lambda x: ours.leaky_relu(x, out=x[0]), "out has shape"),
        (lambda x: ours.avg_pool2d(x[0], 2), "avg_pool2d takes 4 axes"),
        (lambda x: ours.avg_pool2d(x, 2, 0), "'strides'"),
        (lambda x: ours.avg_pool2d(x, 2, divisor_override=0), "'divisor_override'"),
        (lambda x: ours.global_avg_pool(x[0, 0]), "spatial"),
        (lambda x: ours.smooth_l1_loss(x, x, beta=-1), "'beta'"),
        (lambda x: ours.smooth_l1_loss(x, x, reduction="avg"), "'reduction'"),
        (lambda x: ours.conv2d(x, x, padding="full"), "'same' or 'valid'"),
        (lambda x: ours.conv2d(x, x.half()), "one float type"),
        (lambda x: ours.matmul_integer(x, x.mT), "int8 or uint8"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake(tensor(IMAGE))
