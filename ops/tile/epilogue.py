"""The one epilogue: run an elementwise program on a tile in registers, then store it once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from ..maps.mapped import Lookup, Mapped, Source
from ..planning.product import Gate
from ..planning.sizes import surely_less
from ..planning.tensor import FLOATS, Tensor
from ..spec.code import NO_CODE, Code
from .addressing import Operand, load_tile, operand, store_tile
from .extremes import Tally, note_extremes
from .primitives import run


class ProgramArgs(NamedTuple):
    """What a kernel is passed to compute a tile as it loads it."""

    code: Code
    operands: tuple[Operand | Lookup, ...]

    @classmethod
    def of(cls, code: Code, operands: Sequence[Source], column_axes: int = 1) -> ProgramArgs:
        return cls(code, tuple(operand(x, x.ndim - column_axes) for x in operands))


class EpilogueArgs(NamedTuple):
    """What a kernel is passed to run an epilogue: the lowered program and its addresses."""

    code: Code
    operands: tuple[Operand | Lookup, ...]
    outputs: tuple[Operand | Lookup, ...]
    tallies: tuple[Tally, ...] = ()


@dataclass(frozen=True)
class Result:
    """Where an anchor's result goes: through `code` into `output`. All tensors share a shape."""

    output: Source
    code: Code = NO_CODE
    operands: tuple[Source, ...] = ()
    more_outputs: tuple[Source, ...] = ()
    """For the code's other results."""
    gate: Gate | None = None
    """The code is given two parts of the anchor's result, which has twice the columns."""

    @property
    def instructions(self) -> int:
        free = ("constant", "copy", "copy.any")
        return sum(name not in free for name, *_ in self.code.instructions)

    @property
    def takes_floats(self) -> bool:
        """Whether an integer anchor is converted to fp32 before anything else."""
        readers = [name for name, *args in self.code.instructions if 0 in args]
        return all("." not in name for name in readers) if readers else self.output.dtype in FLOATS

    @property
    def has_table(self) -> bool:
        mapped = (x.primitives for x in self.operands if isinstance(x, Mapped))
        names = {name for name, *_ in self.code.instructions}.union(*mapped)
        return any(name.startswith("table") for name in names)

    @property
    def loads(self) -> int:
        return sum(x.loads if isinstance(x, Mapped) else 1 for x in self.operands)

    @property
    def full_operands(self) -> int:
        """How many operands vary along both rows and columns."""
        return sum(_is_full(tensor) for x in self.operands for tensor in x.footprints)

    def map(self, change: Callable[[Source], Source]) -> Result:
        operands, more = (tuple(map(change, each)) for each in (self.operands, self.more_outputs))
        return Result(change(self.output), self.code, operands, more, self.gate)

    def view(self, *axes: int | None) -> Result:
        return self.map(lambda tensor: tensor.view(*axes))

    def narrow(self, axis: int, start: int, stop: int) -> Result:
        return self.map(lambda tensor: tensor.narrow(axis, start, stop))

    def epilogue_args(self, row_axes: int) -> EpilogueArgs:
        return EpilogueArgs(
            self.code,
            tuple(operand(x, row_axes) for x in self.operands),
            tuple(operand(y, row_axes, to_store=True) for y in (self.output, *self.more_outputs)),
        )


def _is_full(x: Tensor) -> bool:
    """A unit axis may have any stride, so it counts only where there is a single row."""
    *down, across = x.strides
    long = [stride for stride, size in zip(down, x.shape, strict=False) if not surely_less(size, 2)]
    return bool(across and any(long or down))


@triton.jit
def load_operands(
    operands: "tuple[Operand | Lookup, ...]",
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
    values = run(epilogue.code, given)
    for i in tl.static_range(len(epilogue.outputs)):
        value = values[len(values) - len(epilogue.outputs) + i]
        store_tile(epilogue.outputs[i], value, rows, cols, mask)
    tally(epilogue, values, mask)


@triton.jit
def tally(epilogue: EpilogueArgs, values: "tuple[tl.tensor, ...]", mask: tl.tensor) -> None:
    """The last values are the results. A kernel that stores them by itself must call this."""
    for i in tl.static_range(len(epilogue.tallies)):
        value = values[len(values) - len(epilogue.outputs) + epilogue.tallies[i].output]
        note_extremes(epilogue.tallies[i], value, mask)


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
