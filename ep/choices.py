"""Remembers which of a planner's candidates tuning found fastest."""

from __future__ import annotations

import triton

from ..ops.plan import Plan
from ..ops.registry import Call
from ..ops.sizes import Dynamic, next_power_of_2
from ..ops.tensor import Tensor
from . import cache

_SECTION = "tuning"


def best_plan(call: Call) -> Plan:
    """The tuned plan if there is one, else the planner's own first choice."""
    default = call.plan()
    if len(default.candidates) > 1 and (choice := cache.read(_SECTION, key_of(call, default))):
        return call.plan(choice.decode())
    return default


def store(key: str, choice: str) -> None:
    cache.write(_SECTION, key, choice.encode())


def key_of(call: Call, default: Plan) -> str:
    """Calls with one key share a winner: their dynamic sizes round up to the same power of 2."""

    def describe(tensor: Tensor) -> object:
        shape = [next_power_of_2(n) if isinstance(n, Dynamic) else n for n in tensor.shape]
        return tensor.dtype.name, shape, tensor.memory_order, tensor.aligned

    # A winner was checked with one version of its kernels, and is only trusted with that one.
    sources = sorted({getattr(launch.kernel, "cache_key", "") for launch in default.launches})
    tensors = [describe(tensor) for tensor in (*call.inputs, *default.outputs)]
    op = (call.op.domain, call.op.name, call.config)
    multiplies_fp32 = default.flops > 0 and any(t.dtype.name == "float32" for t in call.inputs)
    device = call.device.name, call.device.tf32 and multiplies_fp32
    return cache.key_of(op, tensors, device, sources, triton.__version__)
