"""Runs a warp-specialised Gluon kernel's own source in Triton's interpreter, without its layouts.

What is asynchronous happens at the worst time. A copy spoils its block at once and lands only when
it is awaited, a product reads its factors only then, and a released slot is refilled at once.
"""

import threading
from types import FunctionType, SimpleNamespace

import numpy as np
import triton.language as tl
from triton.experimental.gluon._runtime import GluonJITFunction
from triton.runtime.interpreter import InterpretedFunction, TensorHandle

_partition = threading.local()


class DeadlockError(Exception):
    pass


class _Memory:
    """Holds every type of float as fp32."""

    def __init__(self, dtype, data):
        self.dtype, self.data, self.shape = dtype, data, data.shape

    def index(self, at):
        assert 0 <= int(at) < len(self.data)
        return _Memory(self.dtype, self.data[int(at)])

    def slice(self, start, length):
        return _Memory(self.dtype, self.data[start : start + length])

    def permute(self, order):
        return _Memory(self.dtype, self.data.transpose(order))


def _allocate(dtype, shape, layout):
    kind = object if dtype == tl.int64 else np.float32
    return _Memory(dtype, np.full([int(n) for n in shape], np.nan, kind))


class _Barrier:
    def __init__(self, count):
        self.count = self.missing = count
        self.parity, self.bytes, self.copies = 0, 0, []

    def update(self, arrivals, size):
        self.missing, self.bytes = self.missing - arrivals, self.bytes + size
        assert self.missing >= 0, "too many arrivals"
        if self.missing == self.bytes == 0:
            self.missing, self.parity = self.count, 1 - self.parity

    def has_completed(self, parity):
        while self.copies and self.parity == parity:
            block, values = self.copies.pop()
            block.data[:] = values
            self.update(0, -values.size * block.dtype.primitive_bitwidth // 8)
        return self.parity != parity


def _arrive(barrier, pred=True):
    if pred:
        barrier.data[0].update(1, 0)
        _partition.pause(lambda: True)


def _wait(barrier, phase):
    _partition.pause(lambda: barrier.data[0].has_completed(int(phase)))


def _copy(descriptor, start, barrier, block):
    values = descriptor.load([tl.cast(at, tl.int32) for at in start]).to(tl.float32).handle.data
    block.data[:] = np.nan
    barrier.data[0].copies.append((block, values.reshape(block.shape)))


def _multiply(a, b, sums, is_async):
    _partition.products.append((a, b, sums))
    return sums


def _await_products(pending, deps):
    while len(_partition.products) > int(pending):
        a, b, sums = _partition.products.pop(0)
        sums.data += a.data @ b.data
    handles = (TensorHandle(sums.data.copy(), tl.float32) for sums in deps)
    done = tuple(tl.tensor(x, tl.block_type(tl.float32, list(x.data.shape))) for x in handles)
    return done if len(done) > 1 else done[0]


def _warp_specialize(partitions, warps, registers):
    """One runs at a time: the last that can, since that is the producer."""
    conditions = dict.fromkeys(range(len(partitions)), lambda: True)
    turns = [threading.Semaphore(0) for _ in partitions]
    paused, errors = threading.Semaphore(0), []

    def run(index, function, arguments):
        def pause(condition):
            conditions[index] = condition
            paused.release()
            turns[index].acquire()
            if errors:
                raise errors[0]

        _partition.pause, _partition.products = pause, []
        try:
            pause(lambda: True)
            with np.errstate(all="ignore"):
                function(*arguments)
        except Exception as error:
            errors.append(error)
        del conditions[index]
        paused.release()

    for index, partition in enumerate(partitions):
        threading.Thread(target=run, args=(index, *partition), daemon=True).start()
        paused.acquire()
    while conditions:
        ready = next((i for i in reversed(conditions) if errors or conditions[i]()), None)
        if ready is None:
            errors.append(DeadlockError(f"partitions {list(conditions)} wait forever"))
        else:
            turns[ready].release()
            paused.acquire()
    if errors:
        raise errors[0]


def _nothing(*_):
    return None


class _Language(SimpleNamespace):
    def __getattr__(self, name):
        """Late, since the interpreter patches `tl` for each launch."""
        return _nothing if name.endswith("Layout") else getattr(tl, name)


_STAND_INS = {
    "tl": tl,
    "gl": _Language(
        allocate_shared_memory=_allocate,
        arange=lambda start, end, layout: tl.arange(start, end),
        convert_layout=lambda x, layout, assert_trivial: x,
        warp_specialize=_warp_specialize,
        zeros=lambda shape, dtype, layout: tl.zeros(shape, dtype),
    ),
    "hopper": SimpleNamespace(
        warpgroup_mma=_multiply,
        warpgroup_mma_init=lambda x: _Memory(x.dtype, x.handle.data.copy()),
        warpgroup_mma_wait=_await_products,
    ),
    "mbarrier": SimpleNamespace(
        MBarrierLayout=_nothing,
        arrive=_arrive,
        expect=lambda barrier, size: barrier.data[0].update(1, int(size)),
        init=lambda barrier, count: barrier.data.fill(_Barrier(int(count))),
        wait=_wait,
    ),
    "tma": SimpleNamespace(async_copy_global_to_shared=_copy),
    "fence_async_shared": _nothing,
}


def interpreted(kernel):
    """Its Gluon functions are copied into scopes that hold the stand-ins."""
    scopes = {}

    def copied(function):
        source = function.fn
        if source.__module__ not in scopes:
            scope = scopes[source.__module__] = source.__globals__ | _STAND_INS
            scope |= {n: copied(x) for n, x in scope.items() if isinstance(x, GluonJITFunction)}
        copy = FunctionType(source.__code__, scopes[source.__module__])
        copy.__annotations__ = source.__annotations__
        return InterpretedFunction(copy)

    return copied(kernel)
