"""Users' kernels whose first factors are computed in registers, in loops that Triton pipelines."""

import triton
import triton.language as tl

SIDE = tl.constexpr(64)


@triton.jit
def _blocks(a, b, step, depth):
    """Blocks of `relu(a)` and of `b.T`. Both are stored as [SIDE, depth]."""
    at = tl.arange(0, SIDE)[:, None] * depth + step * SIDE + tl.arange(0, SIDE)[None, :]
    return tl.maximum(tl.load(a + at), 0).to(tl.float16), tl.trans(tl.load(b + at))


@triton.jit
def _store(y, values):
    tl.store(y + tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE)[None, :], values)


@triton.jit
def one_product(a, b, y, depth):
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for step in range(depth // SIDE):
        left, right = _blocks(a, b, step, depth)
        total = tl.dot(left, right, total)
    _store(y, total)


@triton.jit
def two_products(a, b, y, depth):
    first, second = tl.zeros((SIDE, SIDE), tl.float32), tl.zeros((SIDE, SIDE), tl.float32)
    for step in range(depth // SIDE):
        left, right = _blocks(a, b, step, depth)
        first = tl.dot(left, right, first)
        left, right = _blocks(b, a, step, depth)
        second = tl.dot(left, right, second)
    _store(y, first - second)


@triton.jit
def reads_its_accumulator(a, b, y, depth):
    total, sum_of_totals = tl.zeros((SIDE, SIDE), tl.float32), tl.zeros((SIDE, SIDE), tl.float32)
    for step in range(depth // SIDE):
        left, right = _blocks(a, b, step, depth)
        total = tl.dot(left, right, total)
        sum_of_totals += total
    _store(y, sum_of_totals)


@triton.jit
def reads_it_in_a_branch(a, b, y, depth):
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for step in range(depth // SIDE):
        left, right = _blocks(a, b, step, depth)
        total = tl.dot(left, right, total)
        if step % 2 == 1:
            _store(y, total)


@triton.jit
def starts_from_a_constant(a, b, y, depth):
    """Its first step alone, read from the low bits of the sums."""
    left, right = _blocks(a, b, 0, depth)
    raised = tl.dot(left, right, tl.full((SIDE, SIDE), 1.5 * 2**23, tl.float32))
    _store(y, raised.to(tl.int32, bitcast=True) - 0x4B400000)


KERNELS = [one_product, two_products, reads_its_accumulator, reads_it_in_a_branch]
