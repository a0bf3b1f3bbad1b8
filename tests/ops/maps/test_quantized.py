"""The step DequantizeBlocks."""

import numpy as np
import pytest
import torch

from ort_triton.ops.maps.evaluation import Evaluation
from ort_triton.ops.maps.quantized import Quantized
from ort_triton.ops.planning.tensor import Buffer, Role, Tensor
from ort_triton.ops.spec.program import Program

from support.kernels import Trial, random, step


def dequantize(count, **attributes):
    return step("DequantizeBlocks", *(f"input{index}" for index in range(count)), **attributes)


@pytest.mark.parametrize(
    "bits, block_size, size, rows, zero, dtype",
    [
        (4, 16, 64, (5,), None, torch.float16),
        (4, 16, 41, (2, 3), torch.uint8, torch.float32),
        (2, 6, 19, (3,), torch.float32, torch.float32),
        (2, 32, 32, (), None, torch.float32),
        (8, 23, 23, (4,), torch.uint8, torch.float16),
        (8, 1, 5, (4,), None, torch.float32),
    ],
)
def test_each_integer_gets_the_scale_of_its_block(bits, block_size, size, rows, zero, dtype):
    blocks = -(-size // block_size)
    packed = random(*rows, size * bits // 8 + 1, dtype=torch.uint8)
    inputs = [packed, random(*rows, blocks, dtype=dtype)]
    inputs += [random(*rows, blocks, dtype=zero, seed=1)] if zero else []
    column = torch.arange(size)
    integers = packed[..., column * bits // 8].long() >> column * bits % 8 & 2**bits - 1
    scales, *zeros = (x[..., column // block_size].double() for x in inputs[1:])
    expected = (integers - (zeros[0] if zeros else 2 ** (bits - 1))) * scales
    program = [dequantize(len(inputs), bits=bits, block_size=block_size, size=size)]
    Trial("FusedElementwise", inputs, {"epilogue": program}, expected, dtype).check_launches(1)


def result_of(*steps, packed=("uint8", 6, 16), scales=("float16", 6, 2)):
    inputs = [
        Tensor.contiguous(Buffer(Role.INPUT, index), np.dtype(dtype), tuple(shape))
        for index, (dtype, *shape) in enumerate((packed, scales))
    ]
    evaluation = Evaluation(Program.from_json(steps), inputs)
    return evaluation[evaluation.results[0]]


def test_a_transposed_matrix_still_shows_how_it_is_stored():
    first = dequantize(2, bits=4, block_size=16, size=30)
    weight = result_of(first, step("Transpose", "step0", perm=[1, 0]))
    assert isinstance(weight, Quantized)
    assert (weight.shape, weight.axis, weight.blocks[2:]) == ((30, 6), 0, ((), 4, 16))
    part = result_of(first, step("Slice", "step0", starts=[1], ends=[3], axes=[0]))
    assert not isinstance(part, Quantized)


@pytest.mark.parametrize(
    "attributes, tensors, message",
    [
        ({"bits": 3}, {}, "bits"),
        ({"size": 33}, {}, "does not hold rows of 33"),
        ({"block_size": 0}, {}, "does not hold"),
        ({"block_size": 8}, {}, "one number for each block"),
        ({}, {"scales": ("float16", 5, 2)}, "one number for each block"),
        ({}, {"scales": ("uint8", 6, 2)}, "its scale"),
        ({}, {"packed": ("int8", 6, 16)}, "a quantised weight"),
        ({}, {"packed": ("uint8",)}, "does not hold"),
    ],
)
def test_what_does_not_fit_is_refused(attributes, tensors, message):
    with pytest.raises(ValueError, match=message):
        result_of(
            dequantize(2, **{"bits": 4, "block_size": 16, "size": 32} | attributes), **tensors
        )
