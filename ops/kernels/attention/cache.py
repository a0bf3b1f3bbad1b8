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
from ...tile.addressing import Mode, await_inputs, launch, program_index
from .matrices import Matrices, compute_rows, load_rows, matrices_of, store_rows
from .spans import History, Span, span_of

_ROWS = tl.constexpr(32)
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
        return Updates(k, v), presents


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
def _is_in_place(update: Update) -> tl.tensor:
    return update.past.pointer.to(tl.int64) == update.present.pointer.to(tl.int64)


@triton.jit
def is_apart(updates: Updates, history: History) -> tl.tensor:
    """Whether the past must be carried over. An empty one may have any address."""
    return ~(_is_in_place(updates.k) & _is_in_place(updates.v)) | (history.past != history.keys)


@triton.jit
def carry_over(
    updates: Updates, history: History, matrix: tl.tensor, span: Span, rows: tl.tensor
) -> None:
    """Write these rows of the present, but for the new ones."""
    k = load_rows(updates.k.past, matrix, rows, rows < span.past, updates.k.width)
    v = load_rows(updates.v.past, matrix, rows, rows < span.past, updates.v.width)
    is_new = (rows >= span.past) & (rows < span.past + history.fresh) & span.fits
    is_written = (rows < history.keys) & ~is_new
    store_rows(updates.k.present, matrix, rows, is_written, k, updates.k.width)
    store_rows(updates.v.present, matrix, rows, is_written, v, updates.v.width)


@triton.jit
def _update_cache(updates: Updates, history: History, parts: int, mode: Mode) -> None:
    """The `parts` programs of a matrix take its blocks of rows by turns."""
    matrix, first = program_index(mode) // parts, program_index(mode) % parts * _ROWS
    rows = tl.arange(0, _ROWS)[:, None]
    await_inputs(mode)
    span = span_of(history, matrix)
    for start in tl.range(first, history.fresh, parts * _ROWS, num_stages=1):
        append_rows(updates, history, matrix, span, start + rows, True)
    if is_apart(updates, history):
        for start in tl.range(first, history.keys, parts * _ROWS, num_stages=1):
            carry_over(updates, history, matrix, span, start + rows)


def launch_update(plan: Plan, updates: Updates, history: History) -> None:
    matrices = math.prod(updates.k.past.pointer.shape[:2])
    room = ceil_div(8 * plan.device.multiprocessors, most(matrices, 1))
    parts = least(ceil_div(history.keys, _ROWS.value), room)
    launch(plan, _update_cache, matrices * parts, updates, history, parts)
