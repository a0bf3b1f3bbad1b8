"""What kernels share that are written in Gluon, where warps have roles and tiles have layouts.

A producer warp fills a ring of slots in shared memory through TMA, and warpgroups consume them.
"""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._semantic import GluonSemantic
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

# A constant or a range that names no layout then takes that of its use, as in Triton. So these
# kernels can call the functions that all others do, the epilogue above all.
for _method in (GluonSemantic.full, GluonSemantic.arange, GluonSemantic.splat):
    assert [*inspect.signature(_method).parameters][-1] == "layout"
    _method.__defaults__ = (None,)

PRODUCER_REGISTERS = gl.constexpr(24)


class Ring(NamedTuple):
    filled: Any
    emptied: Any
    """A barrier for each slot. Slots are used in order, and a `use` counts from the first."""


@gluon.constexpr_function
def launch_registers(consumers: int) -> int:
    """For each thread, until the producer's warpgroup hands most of its own over."""
    return 512 // (consumers + 1) // 8 * 8


@gluon.constexpr_function
def consumer_registers(consumers: int) -> int:
    pool = launch_registers(consumers) * (consumers + 1) - PRODUCER_REGISTERS.value
    return min(256, pool // consumers // 8 * 8)


@gluon.constexpr_function
def sums_layout(cols: int, dtype: gl.dtype) -> gl.NVMMADistributedLayout:
    """Of a warpgroup's accumulator, for factors of this type."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, cols, 256 // dtype.primitive_bitwidth])


@gluon.constexpr_function
def _swizzled(rows: int, cols: int, dtype: gl.dtype) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout.get_default_for([rows, cols], dtype)


@gluon.jit
def blocks(
    COUNT: gl.constexpr, ROWS: gl.constexpr, COLS: gl.constexpr, DTYPE: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Shared memory that TMA can write and tensor cores can read."""
    return gl.allocate_shared_memory(DTYPE, [COUNT, ROWS, COLS], _swizzled(ROWS, COLS, DTYPE))


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    each = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(each.index(i), ARRIVALS)
    return each


@gluon.jit
def new_ring(SLOTS: gl.constexpr, READERS: gl.constexpr) -> Ring:
    ring = Ring(barriers(SLOTS, 1), barriers(SLOTS, READERS))
    fence_async_shared()
    return ring


@gluon.jit
def _slot_and_phase(ring: Ring, use: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    SLOTS: gl.constexpr = ring.filled.shape[0]
    use = gl.cast(use, gl.uint32)
    return (use % SLOTS).to(gl.int32), (use // SLOTS % 2).to(gl.int32)


@gluon.jit
def begin_filling(ring: Ring, use: gl.tensor, BYTES: gl.constexpr) -> gl.tensor:
    """The slot, once it is empty. Its barrier in `filled` then awaits so many bytes."""
    slot, phase = _slot_and_phase(ring, use)
    mbarrier.wait(ring.emptied.index(slot), phase ^ 1)
    mbarrier.expect(ring.filled.index(slot), BYTES)
    return slot


@gluon.jit
def await_filled(ring: Ring, use: gl.tensor) -> gl.tensor:
    slot, phase = _slot_and_phase(ring, use)
    mbarrier.wait(ring.filled.index(slot), phase)
    return slot


@gluon.jit
def release(ring: Ring, use: gl.tensor, condition: gl.tensor) -> None:
    mbarrier.arrive(ring.emptied.index(_slot_and_phase(ring, use)[0]), pred=condition)
