"""A plan in the form that the library launches (native/plan.cc)."""

from __future__ import annotations

import math
import struct

from ..ops.plan import Launch, Plan
from ..ops.sizes import round_up
from ..ops.tensor import Role, Tensor
from . import wire
from .binding import Constant, Parameter, Path, bind
from .compiler import compiled
from .variants import CompileError, Variant

_LITERAL = 3
_NULL = (_LITERAL, 0, 0)
_FLOAT_FORMATS = {"fp32": "<f4x", "fp64": "<d"}


def variants_of(plan: Plan) -> list[Variant]:
    """The interpreter runs kernels from their source, so its plans have none."""
    capability = plan.device.capability
    return [Variant.of(launch, capability) for launch in plan.launches if capability]


def encode(plan: Plan) -> tuple[bytes, int]:
    """Compile what is not yet cached, and return the message and its scratch size in bytes."""
    scratch_bytes = plan.scratch_bytes
    launches: list[wire.Item] = []
    for launch, variant in zip(plan.launches, variants_of(plan), strict=False):
        binary = compiled(variant)
        if binary.shared_bytes > plan.device.shared_memory:
            raise CompileError(
                f"kernel {binary.name} needs {binary.shared_bytes} bytes of shared memory and "
                f"{plan.device.name} has {plan.device.shared_memory}: use smaller blocks or "
                "fewer stages"
            )
        # Triton appends two pointers: scratch for its own use, and for its profiler.
        own_scratch = _NULL
        if binary.global_bytes:
            own_scratch = (Role.SCRATCH, 0, round_up(scratch_bytes, 256))
            scratch_bytes = own_scratch[2] + binary.global_bytes * math.prod(launch.grid)
        kernel = (variant.key, binary.name, binary.cubin, binary.shared_bytes)
        shape = (launch.grid, 32 * binary.warps, launch.options.get("launch_pdl", False))
        launches.append((kernel, shape, [*arguments_of(launch), own_scratch, _NULL]))
    shapes: list[wire.Item] = [list(output.shape) for output in plan.outputs]
    return wire.encode((shapes, scratch_bytes, launches)), scratch_bytes


def arguments_of(launch: Launch) -> list[tuple[int, int, int]]:
    """For each run-time argument its source, its index there, and an offset or literal."""
    arguments = []

    def add(path: Path, argument: Parameter | Constant) -> None:
        if isinstance(argument, Constant):
            return
        value = argument.value
        if isinstance(value, Tensor):
            arguments.append((int(value.buffer.role), value.buffer.index, int(value.byte_offset)))
        else:
            data = struct.pack(_FLOAT_FORMATS.get(argument.type, "<q"), value)
            arguments.append((_LITERAL, 0, int.from_bytes(data, "little", signed=True)))

    bind(launch, add)
    return arguments
