"""Remembers which of a planner's candidates tuning found fastest."""

from __future__ import annotations

import contextlib
import logging

from ... import ops
from ...ops.planning.dynamic import Dynamic
from ...ops.planning.plan import Plan, leaves
from ...ops.planning.registry import Call
from ...ops.planning.sizes import rounded_to_power
from ...ops.planning.tensor import Tensor
from ..compile import cache
from ..compile.digests import digest_of_package
from ..compile.variants import toolchain

_log = logging.getLogger(__name__)


def best_plan(call: Call) -> Plan:
    """The tuned plan if there is one, else the planner's own first choice."""
    plan, source = call.plan(), "the planner"
    if len(plan.candidates) > 1 and tuning_state():
        if choice := cache.read(cache.TUNING, key_of(call, plan)):
            plan, source = call.plan(choice.decode()), "the cache of tuned choices"
        with plan.guards.recording():  # Other sizes may have another winner.
            for tensor in (*call.inputs, *plan.outputs):
                _tuned_shape(tensor)
    shapes = [x.shape for x in call.inputs]
    _log.debug("%s for %s: choice %r, from %s", call.op.name, shapes, plan.choice, source)
    return plan


def tuning_state() -> int:
    """It changes with any result of tuning, and is 0 if there has been none."""
    try:
        return (cache.folder() / cache.TUNING).stat().st_mtime_ns
    except OSError:
        return 0


def store(key: str, choice: str) -> None:
    cache.write(cache.TUNING, key, choice.encode())


def key_of(call: Call, default: Plan) -> str:
    """Calls with one key share a winner: their dynamic sizes round up to the same power of 2."""

    def describe(tensor: Tensor) -> object:
        return tensor.dtype.name, _tuned_shape(tensor), tensor.memory_order, tensor.aligned

    # A winner was timed and checked against one version of each candidate, and holds only for that.
    # Planning every candidate of a built-in op, to find its kernels, would take longer.
    sources = (
        digest_of_package(ops.__file__) if call.op.is_built_in else _users_kernels(call, default)
    )
    tensors = [describe(tensor) for tensor in (*call.inputs, *default.outputs)]
    op = (call.op.domain, call.op.name, call.config)
    multiplies_fp32 = default.flops > 0 and any(t.dtype.name == "float32" for t in call.inputs)
    device = call.device.name, call.device.tf32 and multiplies_fp32
    code = sources, toolchain(call.device.capability)
    return cache.key_of(op, call.last_resort, tensors, device, code)


def _tuned_shape(tensor: Tensor) -> list[int]:
    return [rounded_to_power(n) if isinstance(n, Dynamic) else n for n in tensor.shape]


def _users_kernels(call: Call, default: Plan) -> list[str]:
    """The keys of the candidates' kernels, and of the functions that are passed to those."""
    launches = []
    for candidate in reversed(default.candidates):
        with contextlib.suppress(Exception):  # It is reported if that candidate is ever chosen.
            launches += call.plan(repr(candidate)).launches
    used = leaves(tuple((launch.kernel, *launch.arguments.values()) for launch in launches))
    return sorted({getattr(each, "cache_key", "") for each in used})
