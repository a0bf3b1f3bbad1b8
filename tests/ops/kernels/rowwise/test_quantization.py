"""QuantizeLinear and DequantizeLinear as steps round and saturate as ONNX specifies."""

import pytest
import torch

from support.kernels import Trial, random, step

TYPES = {torch.uint8: 2, torch.int8: 3, torch.uint16: 4, torch.int16: 5}
FLOAT8S = {torch.float8_e4m3fn: 17, torch.float8_e5m2: 19}


def run(steps, *inputs, dtype):
    return Trial("FusedElementwise", [*inputs], {"epilogue": steps}, dtype=dtype).run()


def quantized(x, scale, zero, dtype):
    limits = torch.iinfo(dtype)
    whole = (x / scale).round().nan_to_num(-1e9) + zero
    return whole.clamp(limits.min, limits.max).to(dtype)


def hard_cases(scale):
    """Every tie with its neighbours, and what lies out of range."""
    ties = (torch.arange(-300, 300) + 0.5) * torch.tensor(scale)
    beside = [ties.nextafter(torch.tensor(end)) for end in (-torch.inf, torch.inf)]
    far = torch.tensor([torch.inf, -torch.inf, torch.nan, 3e38, -3e38, 0.0, -0.0, 1e-42])
    return torch.cat([ties, *beside, far, random(999, scale=40_000 * abs(scale))])


@pytest.mark.parametrize(
    "scale", [1.0, 0.25, 0.1, 0.0235294122248888, 7.0, -0.3, 1e-30, 1.33444e36]
)
@pytest.mark.parametrize(("dtype", "zero"), [*zip(TYPES, (3, -128, 0, -7), strict=True)], ids=str)
def test_a_literal_scale(dtype, zero, scale):
    x, scale = hard_cases(scale), float(torch.tensor(scale))
    y = run([step("QuantizeLinear", "input0", scale, zero, to=TYPES[dtype])], x, dtype=dtype)
    assert torch.equal(y.int(), quantized(x, torch.tensor(scale), zero, dtype).int())


def test_a_scale_and_a_zero_point_for_each_channel():
    x, scale = hard_cases(0.1)[:1800].view(3, 600), torch.tensor([[0.1], [0.2], [3.0]])
    zero = torch.tensor([[-128], [1], [127]], dtype=torch.int8)
    steps = [step("QuantizeLinear", "input0", "input1", "input2", to=3)]
    q = run(steps, x, scale, zero, dtype=torch.int8)
    assert torch.equal(q, quantized(x, scale, zero, torch.int8))
    y = run([step("DequantizeLinear", "input0", "input1", "input2")], q, scale, zero, dtype=x.dtype)
    assert torch.equal(y, (q.float() - zero) * scale)


@pytest.mark.parametrize("zeros", [(), (5,)])
def test_a_pair_in_one_program_keeps_its_rounding(zeros):
    x = hard_cases(0.1)
    steps = [
        step("QuantizeLinear", "input0", 0.1, 77, to=2),
        step("DequantizeLinear", "step0", 0.5, *zeros),
    ]
    expected = (quantized(x, torch.tensor(0.1), 77, torch.uint8).float() - sum(zeros)) * 0.5
    assert torch.equal(run(steps, x, dtype=x.dtype), expected)


@pytest.mark.parametrize("dtype", FLOAT8S, ids=str)
def test_every_8_bit_float_and_all_that_lies_between(dtype):
    bits = torch.arange(256).to(torch.uint8)
    decode = step("DequantizeLinear", "input0", 2.0, float8=FLOAT8S[dtype])
    numbers = run([decode], bits, dtype=torch.float32)
    torch.testing.assert_close(
        numbers, 2 * bits.view(dtype).float(), rtol=0, atol=0, equal_nan=True
    )

    ties = (numbers[1:] + numbers[:-1]) / 2
    x = torch.cat(
        [numbers, ties, ties * (1 + 2**-23), ties * (1 - 2**-23), torch.tensor([1e9, -1e-9])]
    )
    encode = step("QuantizeLinear", "input0", 2.0, to=FLOAT8S[dtype])
    limit = torch.finfo(dtype).max
    expected = (x / 2).clamp(-limit, limit).to(dtype).float()
    actual = run([encode], x, dtype=torch.uint8).view(dtype).float()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8], ids=str)
def test_a_table_of_stored_bytes_and_of_fresh_ones(dtype):
    entries, x = random(256, dtype=dtype), torch.arange(-300.0, 300.0)
    q = quantized(x, 1.0, 7, dtype)
    table = {"entries": entries.tolist(), "to": TYPES[dtype]}
    fresh = [step("QuantizeLinear", "input0", 1.0, 7, to=TYPES[dtype])]
    for steps, source in (([], q), (fresh, x)):
        steps = [*steps, step("Table", "step0" if steps else "input0", **table)]
        assert torch.equal(run(steps, source, dtype=dtype), entries[q.long()])


@pytest.mark.parametrize("entries", [[0] * 255, [128] * 256, [0.5] * 256, 3])
def test_a_table_is_checked(entries):
    with pytest.raises(ValueError, match=r"256 entries|wrong inputs"):
        run([step("Table", "input0", entries=entries, to=3)], random(4), dtype=torch.int8)
