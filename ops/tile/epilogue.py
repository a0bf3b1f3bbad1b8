"""The one epilogue: run an elementwise program on a tile in registers, then store it once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import triton
import triton.language as tl

from ..planning.tensor import Tensor
from ..spec.program import Instruction
from .addressing import Operand, load_tile, offsets, operand


@dataclass(frozen=True)
class Code:
    """A lowered program. It is not a tuple, so Triton treats it as one compile-time constant."""

    instructions: tuple[Instruction, ...] = ()


NO_CODE = Code()


class EpilogueArgs(NamedTuple):
    """What a kernel is passed to run an epilogue: the lowered program and its addresses."""

    code: Code
    operands: tuple[Operand, ...]
    output: Operand


@dataclass(frozen=True)
class Result:
    """Where an anchor's result goes: through `code` into `output`. All tensors share a shape."""

    output: Tensor
    code: Code = NO_CODE
    operands: tuple[Tensor, ...] = ()

    @property
    def instructions(self) -> int:
        return sum(name != "constant" for name, *_ in self.code.instructions)

    @property
    def full_operands(self) -> int:
        """How many operands vary along both rows and columns."""
        return sum(bool(x.strides[-1] and any(x.strides[:-1])) for x in self.operands)

    def map(self, change: Callable[[Tensor], Tensor]) -> Result:
        return replace(self, output=change(self.output), operands=tuple(map(change, self.operands)))

    def view(self, *axes: int | None) -> Result:
        return self.map(lambda tensor: tensor.view(*axes))

    def epilogue_args(self, row_axes: int) -> EpilogueArgs:
        operands = tuple(operand(tensor, row_axes) for tensor in self.operands)
        return EpilogueArgs(self.code, operands, operand(self.output, row_axes))


@triton.constexpr_function
def length_of(code: Code) -> int:
    return len(code.instructions)


@triton.constexpr_function
def _field(code: Code, step: int, position: int) -> str | int:
    """Fields past the end read as 0, so every primitive can be given three values."""
    return (*code.instructions[step], 0, 0)[position]


@triton.constexpr_function
def _constant(code: Code, step: int) -> float:
    return float(code.instructions[step][1])


@triton.jit
def _apply(PRIMITIVE: tl.constexpr, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    if PRIMITIVE == "add":
        result = a + b
    elif PRIMITIVE == "sub":
        result = a - b
    elif PRIMITIVE == "mul":
        result = a * b
    elif PRIMITIVE == "div":
        a, b = tl.broadcast(a, b)
        result = tl.div_rn(a, b)
    elif PRIMITIVE == "div_fast":
        result = a / b
    elif PRIMITIVE == "max":
        result = tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)
    elif PRIMITIVE == "min":
        result = tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)
    elif PRIMITIVE == "less":
        result = (a < b).to(tl.float32)
    elif PRIMITIVE == "less_equal":
        result = (a <= b).to(tl.float32)
    elif PRIMITIVE == "equal":
        result = (a == b).to(tl.float32)
    elif PRIMITIVE == "where":
        result = tl.where(a != 0, b, c)
    elif PRIMITIVE == "abs":
        result = tl.abs(a)
    elif PRIMITIVE == "exp":
        result = tl.exp(a)
    elif PRIMITIVE == "exp2":
        result = tl.exp2(a)
    elif PRIMITIVE == "log":
        result = tl.log(a)
    elif PRIMITIVE == "erf":
        result = tl.erf(a)
    elif PRIMITIVE == "sqrt":
        result = tl.sqrt_rn(a)
    elif PRIMITIVE == "to_fp16":
        result = a.to(tl.float16).to(tl.float32)
    elif PRIMITIVE == "to_bf16":
        result = a.to(tl.bfloat16).to(tl.float32)
    else:
        tl.static_assert(PRIMITIVE == "copy")
        result = a
    return result


@triton.jit
def evaluate(code: "Code", given: "tuple[tl.tensor, ...]") -> tl.tensor:
    """Run `code` on the values it numbers first. The loop unrolls into straight-line code."""
    values: "tuple[tl.tensor, ...]" = ()
    for i in tl.static_range(len(given)):
        values = values + (given[i].to(tl.float32),)
    for i in tl.static_range(length_of(code)):
        if _field(code, i, 0) == "constant":
            value = tl.full((1, 1), _constant(code, i), tl.float32)
        else:
            value = _apply(
                _field(code, i, 0),
                values[_field(code, i, 1)],
                values[_field(code, i, 2)],
                values[_field(code, i, 3)],
            )
        values = values + (value,)
    return values[len(values) - 1]


@triton.jit
def load_operands(
    operands: "tuple[Operand, ...]",
    rows: tl.tensor,
    cols: tl.tensor,
    row_mask: tl.tensor,
    col_mask: tl.tensor,
) -> tuple[tl.tensor, ...]:
    tiles: "tuple[tl.tensor, ...]" = ()
    for i in tl.static_range(len(operands)):
        tiles = tiles + (load_tile(operands[i], rows, cols, row_mask, col_mask),)
    return tiles


@triton.jit
def store_result(
    epilogue: EpilogueArgs,
    given: "tuple[tl.tensor, ...]",
    rows: tl.tensor,
    cols: tl.tensor,
    mask: tl.tensor,
) -> None:
    # Without a program the value skips fp32, which keeps int32 sums exact.
    value = given[0] if length_of(epilogue.code) == 0 else evaluate(epilogue.code, given)
    pointers = epilogue.output.pointer + offsets(rows, epilogue.output.rows)
    pointers = pointers + offsets(cols, epilogue.output.cols)
    tl.store(pointers, value.to(pointers.dtype.element_ty), mask)


@triton.jit
def finish(
    epilogue: EpilogueArgs,
    anchor: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    row_mask: tl.tensor,
    col_mask: tl.tensor,
) -> None:
    operands = load_operands(epilogue.operands, rows, cols, row_mask, col_mask)
    store_result(epilogue, (anchor,) + operands, rows, cols, row_mask & col_mask)
