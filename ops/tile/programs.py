"""Binds an op's prologue and epilogue to the tensors that they read and write."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from ..planning.plan import Plan
from ..planning.tensor import FLOATS, Shape, Tensor, broadcast_shapes, require_dtype
from ..spec.program import NO_STEPS, Program
from .elementwise import bind, launch_elementwise
from .epilogue import NO_CODE, Code, Result


def operands_of(program: Program, inputs: Sequence[Tensor]) -> list[Tensor]:
    if any(index >= len(inputs) for index in program.inputs):
        raise ValueError(f"the program reads input {program.inputs[-1]}, of {len(inputs)} inputs")
    return [inputs[index] for index in program.inputs]


def prologue_of(prologue: Program, inputs: Sequence[Tensor]) -> tuple[Code, list[Tensor]]:
    """What an anchor reads: its first input, or else `prologue` of tensors broadcast alike."""
    if not prologue:
        if not inputs:
            raise ValueError("the op needs an input")
        require_dtype("the input", inputs[0], FLOATS)
        return NO_CODE, [inputs[0]]
    sources = operands_of(prologue, inputs)
    if not sources:
        raise ValueError("attribute 'prologue' reads no input")
    shape = broadcast_shapes(*(tensor.shape for tensor in sources))
    return Code(prologue.lower(anchored=False)), [tensor.broadcast_to(shape) for tensor in sources]


@contextmanager
def fused_epilogue(
    plan: Plan, shape: Shape, epilogue: Program = NO_STEPS, dtype: np.dtype | None = None
) -> Iterator[Result]:
    """Declare an anchor's output and yield where its result, of `shape`, is to go.

    If an operand of the epilogue broadcasts the result to a larger shape, it cannot run in the
    anchor's kernel. The result then goes to scratch memory, and the epilogue follows as a launch.
    """
    operands = operands_of(epilogue, plan.inputs)
    output = plan.output(broadcast_shapes(shape, *(t.shape for t in operands)), dtype)
    code = Code(epilogue.lower(anchored=True))
    if output.shape == shape:
        yield bind(output, code, operands)
    else:
        unfinished = plan.scratch(shape, np.float32)
        yield Result(unfinished)
        launch_elementwise(plan, bind(output, code, [unfinished, *operands]))
