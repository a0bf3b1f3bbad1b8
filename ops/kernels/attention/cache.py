"""A cache of keys and values: the present is the rows of the past that count, and then new ones.

A host may bind both to one buffer. A kernel sees that by their addresses, so one plan serves either
way, and it then writes only the new rows.
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from ...maps.mapped import Lookup, Source, with_item
from ...planning.plan import Plan
from ...planning.sizes import ceil_div, identity, least, most
from ...planning.tensor import FLOATS, Buffer, Role, Tensor, require_dtype
from ...tile.addressing import Mode, await_inputs, launch, program_index, widen
from .matrices import Matrices, compute_rows, load_rows, matrices_of, store_rows
from .spans import History, Span, span_of

_ROWS = 32
"""Those that a program moves at once."""


class Update(NamedTuple):
    """That of the keys, or of the values."""

    past: Matrices
    fresh: Matrices | Lookup
    present: Matrices
    width: int


class Updates(NamedTuple):
    k: Update
    v: Update
    matrices: int
    copiers: int
    """How many programs carry the past over. They come after all others."""
    rows: int = _ROWS


@dataclass(frozen=True)
class Cache:
    pasts: Sequence[Tensor]
    fresh: Sequence[Source]
    """Both have the keys, and then the values."""
    held: int
    added: int
    rows: int
    """Those of the past, the new ones, and those of the present."""

    @classmethod
    def checked(
        cls, pasts: Sequence[Tensor], fresh: Sequence[Source], capacity: int | None = None
    ) -> Cache:
        for past, new in zip(pasts, fresh, strict=True):
            require_dtype("a new key or value", new, FLOATS)
            is_alike = past.ndim == new.ndim == 4 and new.shape[:3] == fresh[0].shape[:3]
            if not is_alike or past.shape != (*new.shape[:2], pasts[0].shape[2], new.shape[3]):
                shapes = f"{list(past.shape)} cannot take new rows of shape {list(new.shape)}"
                raise ValueError(f"a cache of shape {shapes}")
        held, added = pasts[0].shape[2], fresh[0].shape[2]
        return cls(
            pasts, fresh, held, added, held + added if capacity is None else most(held, capacity)
        )

    @property
    def unstored_presents(self) -> list[Tensor]:
        shapes = ((x.dtype, with_item(x.shape, 2, self.rows)) for x in self.pasts)
        return [Tensor.contiguous(Buffer(Role.SCRATCH), *each) for each in shapes]

    def declare(self, plan: Plan, read: Container[int]) -> tuple[Updates, list[Tensor]]:
        """The presents are the next outputs. `read` are the inputs that its programs read."""
        presents = [plan.output(x.shape, x.dtype) for x in self.unstored_presents]
        for past, present in zip(self.pasts, presents, strict=True):
            is_own = past.buffer.role == Role.INPUT and past.buffer.index not in read
            if is_own and _is_row_major(past) and _is_row_major(present):
                plan.in_place.append((present.buffer.index, past.buffer.index))
        k, v = (
            Update(Matrices.of(past), matrices_of(fresh), Matrices.of(present), int(past.shape[3]))
            for past, fresh, present in zip(self.pasts, self.fresh, presents, strict=True)
        )
        count = math.prod(self.pasts[0].shape[:2])
        copiers = least(count * ceil_div(self.rows, _ROWS), plan.device.multiprocessors)
        return Updates(k, v, count, copiers), presents


def _is_row_major(x: Tensor) -> bool:
    strides = Tensor.contiguous(x.buffer, x.dtype, x.shape).strides
    return [*map(identity, x.strides)] == [*map(identity, strides)]


@triton.jit
def append_rows(
    updates: Updates,
    history: History,
    matrix: tl.tensor,
    span: Span,
    rows: tl.tensor,
    wanted: tl.tensor,
) -> None:
    """Write those of the new rows that are `wanted`. Their loads wait for no length."""
    exists = rows < history.fresh
    k = compute_rows(updates.k.fresh, matrix, rows, exists, updates.k.width)
    v = compute_rows(updates.v.fresh, matrix, rows, exists, updates.v.width)
    is_written = exists & wanted & span.fits
    store_rows(updates.k.present, matrix, span.past + rows, is_written, k, updates.k.width)
    store_rows(updates.v.present, matrix, span.past + rows, is_written, v, updates.v.width)


@triton.jit
def _carry_over(
    update: Update, updates: Updates, history: History, copier: tl.tensor, mode: Mode
) -> None:
    is_apart = update.past.pointer.to(tl.int64) != update.present.pointer.to(tl.int64)
    if is_apart | (history.past != history.keys):  # An empty past may have any address.
        await_inputs(mode)
        blocks = (history.keys + updates.rows - 1) // updates.rows
        for block in range(copier, updates.matrices * blocks, updates.copiers):
            matrix = widen(block // blocks, mode)
            span = span_of(history, matrix)
            rows = widen(block % blocks * updates.rows + tl.arange(0, updates.rows), mode)[:, None]
            is_new = (rows >= span.past) & (rows < span.past + history.fresh) & span.fits
            tile = load_rows(update.past, matrix, rows, rows < span.past, update.width)
            store_rows(
                update.present, matrix, rows, (rows < history.keys) & ~is_new, tile, update.width
            )


@triton.jit
def carry_over(updates: Updates, history: History, copier: tl.tensor, mode: Mode) -> None:
    """One program's share of all the rows of the present but the new ones."""
    _carry_over(updates.k, updates, history, copier, mode)
    _carry_over(updates.v, updates, history, copier, mode)


@triton.jit
def _update_cache(updates: Updates, history: History, mode: Mode) -> None:
    program, blocks = program_index(mode), (history.fresh + updates.rows - 1) // updates.rows
    await_inputs(mode)
    if program < updates.matrices * blocks:
        matrix = program // blocks
        rows = program % blocks * updates.rows + tl.arange(0, updates.rows)[:, None]
        append_rows(updates, history, matrix, span_of(history, matrix), rows, True)
    else:
        carry_over(updates, history, program - updates.matrices * blocks, mode)


def launch_update(plan: Plan, updates: Updates, history: History) -> None:
    appenders = updates.matrices * ceil_div(history.fresh, updates.rows)
    launch(plan, _update_cache, appenders + updates.copiers, updates, history)
