"""How programs share the rows of a norm or a softmax: the candidates, best guess first."""

from __future__ import annotations

from typing import NamedTuple

from ...planning.dynamic import Dynamic
from ...planning.plan import Plan
from ...planning.sizes import (
    VECTOR_BYTES,
    ceil_div,
    least,
    likely_less,
    most,
    next_power_of_2,
    rounded_to_power,
    surely_divides,
    surely_less,
)

_MOST_HELD = 16384
"""The elements that one program keeps in registers."""

MOST_ROWS_POOLED = 128
"""The tallest tile that is worth taking so that it holds whole groups in whole vectors."""

_SECTOR_BYTES = 32


class Held(NamedTuple):
    rows: int
    cols: int
    warps: int
    chunks: int = 1


class Streamed(NamedTuple):
    rows: int
    cols: int
    warps: int
    chunks: int
    shared: bool
    """Whether several programs may share a row, at the price of a second launch."""


class Problem(NamedTuple):
    rows: int
    cols: int
    itemsize: int
    is_across: bool
    """Neighbours in memory are in different rows."""
    row_unit: int
    """A tile uses a multiple of so many rows."""
    is_requantized: bool = False
    """Rows of fp32 become bytes. Those cross shared memory, and small blocks wait less for that."""

    @property
    def vector(self) -> int:
        return VECTOR_BYTES // self.itemsize

    def rows_spanning(self, sectors: int) -> int:
        """The rows of a tile that reads so many sectors in one piece."""
        wanted = least(sectors * _SECTOR_BYTES // self.itemsize, self.rows) if self.is_across else 1
        return rounded_to_power(most(wanted, self.row_unit))

    def at_most(self, rows: int, fewest: int) -> int:
        """No tall tiles where rows are pooled, which costs more the more there are."""
        return max(min(rows, MOST_ROWS_POOLED) if self.row_unit > 1 else rows, fewest)

    def used(self, rows: int) -> int:
        return rows // self.row_unit * self.row_unit


def block_candidates(plan: Plan, problem: Problem, is_softmax: bool) -> list[Held | Streamed]:
    fits = surely_less(problem.cols, _MOST_HELD // problem.rows_spanning(1) + 1)
    blocks = _held_blocks(plan, problem, is_softmax) if fits else _streamed_blocks(plan, problem)
    return list(dict.fromkeys(blocks))


def _held_blocks(plan: Plan, problem: Problem, is_softmax: bool) -> list[Held]:
    if problem.is_across:
        return [_held_across(problem, size, chunks) for size in (1024, 2048) for chunks in (4, 1)]
    if is_softmax and not surely_divides(problem.vector, problem.cols):
        return [_held_ragged(problem), *_held_along(plan, problem)]
    return _held_along(plan, problem)


def _held_along(plan: Plan, problem: Problem) -> list[Held]:
    """Whole rows, in blocks that are small until there are enough of them to fill the GPU."""
    fewest, cols = problem.rows_spanning(1), next_power_of_2(problem.cols)
    sizes = [(1024, 4), (2048, 4), (4096, 4), (512, 2), (1024, 1)]
    is_large = likely_less(4 * plan.device.multiprocessors * 2048, problem.rows * cols)
    if is_large and not problem.is_requantized:
        sizes[:2] = sizes[1::-1]
    return [
        Held(problem.at_most(size // cols, fewest), cols, max(warps, fewest * cols // 1024))
        for size, warps in sizes
    ]


def _held_ragged(problem: Problem) -> Held:
    """Without vectors a thread has one element of a chunk. Narrow chunks spare it most shuffles."""
    width, chunks = _in_chunks(problem.cols, 8, narrowest=8)
    return Held(max(1, 512 // width), width, max(4, width // 128), chunks)


def _held_across(problem: Problem, size: int, most_chunks: int) -> Held:
    """`size` is that of a chunk, unless its rows would then be too few to fill two sectors."""
    width, chunks = _in_chunks(problem.cols, most_chunks, narrowest=1)
    rows = problem.at_most(size // width, problem.rows_spanning(2))
    rows = min(rows, _MOST_HELD // next_power_of_2(problem.cols))
    warps = rows * width // (256 if chunks > 2 else 512)
    return Held(rows, width, min(max(warps, 1), 16), chunks)


def _in_chunks(cols: int, chunks: int, narrowest: int) -> tuple[int, int]:
    """A width, and how many of it cover a row. An open length gets few different ones."""
    whole = next_power_of_2(cols)
    width = min(whole, max(narrowest, whole // chunks))
    return width, whole // width if isinstance(cols, Dynamic) else max(1, ceil_div(cols, width))


def _streamed_blocks(plan: Plan, problem: Problem) -> list[Streamed]:
    """Each thread has one vector of a chunk.

    Programs are few and large, since each of a second launch reads the statistics of all the parts.
    For the same reason they take whole cache lines only from a tensor that must come from DRAM.
    """
    narrow, wide = problem.rows_spanning(2), problem.rows_spanning(4)
    if problem.is_across and problem.used(narrow) < narrow:
        narrow = wide = MOST_ROWS_POOLED
    multiprocessors, size = plan.device.multiprocessors, problem.rows * problem.cols
    is_large = likely_less(2**24, size * problem.itemsize) and likely_less(wide, problem.rows)
    shapes = [(16, 4), (8, 4), (16, 2), (8, 2)]
    if likely_less(size * problem.itemsize, multiprocessors * 2**14):
        shapes[:2] = shapes[1::-1]
    if problem.row_unit > 1 and not problem.is_across:
        shapes = shapes[2:]  # A thread may need a centre, a scale and a bias for each element.
    blocks = [
        Streamed(rows, 32 * warps * problem.vector // rows, warps, chunks, shared=True)
        for rows in ((wide, narrow) if is_large else (narrow, wide))
        for warps, chunks in shapes
    ]
    return [*blocks, blocks[0]._replace(shared=False)]


def most_parts(rows: int) -> int:
    """Their statistics, for a tile of so many rows, are merged in one step."""
    return min(max(4096 // rows, 64), 512)


def count_parts(plan: Plan, row_tiles: int, steps: int, capacity: int) -> int:
    """The quickest number, if a program's start and end cost a step, as does a second launch."""

    def duration(parts: int) -> int:
        waves = ceil_div(row_tiles * parts, plan.device.multiprocessors)
        return waves * (ceil_div(steps, parts) + 1) + (parts > 1)

    return min(range(1, max(min(capacity, steps), 1) + 1), key=duration)
