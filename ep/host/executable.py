"""A plan in the form that the library launches (native/plans/plan.cc)."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from ...ops.planning.plan import Device, Launch, Plan
from ...ops.planning.sizes import ceil_div, least, most, round_up
from ...ops.planning.tensor import Role, Tensor, TensorMap
from ..compile.binding import Constant, Parameter, Path, bind
from ..compile.compiler import compiled
from ..compile.variants import Binary, CompileError, Variant
from . import interpreter, wire

LITERAL = 3
_NULL = (LITERAL, 0, 0)
_FLOAT_FORMATS = {"fp32": "<f4x", "fp64": "<d"}
# Triton numbers a tensor map's element types as the device does, and the driver differs in three.
_DRIVER_TYPES, _TF32 = {8: 10, 9: 8, 10: 9}, 11
_TENSOR_MEMORY_COLUMNS = 512
_RESERVED_BYTES = 1024
"""Of shared memory, for each program."""
_MOST_SPREAD = 3
"""More programs for each multiprocessor even out by themselves."""

Argument = tuple[int, int, int]
"""Its source, its index there, and an offset or literal."""


class TooLargeError(CompileError):
    """A kernel needs more memory than a multiprocessor has."""


def variants_of(plan: Plan) -> list[Variant]:
    """The interpreter runs kernels from their source, so its plans have none."""
    capability = plan.device.capability
    with plan.guards.recording():
        return [Variant.of(launch, capability) for launch in plan.launches if capability]


def shortage(binary: Binary, device: Device) -> str | None:
    """What the kernel needs more of than the GPU has, if anything."""
    for unit, needed, present in (
        ("bytes of shared memory", binary.shared_bytes, device.shared_memory),
        ("columns of tensor memory", binary.tensor_memory_columns, _TENSOR_MEMORY_COLUMNS),
    ):
        if needed > present:
            return f"kernel {binary.name} needs {needed} {unit} and {device.name} has {present}"
    return None


def described(plan: Plan, with_cubins: bool = False) -> tuple[wire.Item, int, wire.Item, wire.Item]:
    """Its outputs' shapes, its bytes of scratch, its launches, and what it may do in place.

    Its kernels are compiled first.
    """
    shapes: list[wire.Item] = [list(output.shape) for output in plan.outputs]
    scratch_bytes, launches = plan.scratch_bytes, list[wire.Item]()
    with plan.guards.recording():
        if not plan.device.capability:
            return shapes, scratch_bytes, [*map(_for_interpreter, plan.launches)], [*plan.in_place]
        for launch, variant in zip(plan.launches, variants_of(plan), strict=True):
            binary = compiled(variant)
            if problem := shortage(binary, plan.device):
                raise TooLargeError(f"{problem}: use smaller blocks or fewer stages")
            # Triton appends two pointers: scratch for its own use, and for its profiler.
            own_scratch = _NULL
            if binary.global_bytes:
                own_scratch = (Role.SCRATCH, 0, round_up(scratch_bytes, 256))
                scratch_bytes = own_scratch[2] + binary.global_bytes * math.prod(launch.grid)
            shared_bytes = _shared_bytes(launch, binary, plan.device)
            kernel = (variant.key, binary.name, binary.cubin * with_cubins, shared_bytes)
            shape = (launch.grid, 32 * binary.warps, launch.options.get("launch_pdl", False))
            arguments, maps = arguments_of(launch)
            if maps and not binary.map_layouts:
                raise CompileError(
                    f"kernel {binary.name} takes a TensorMap, and {plan.device.name} has no TMA "
                    "for it: check that plan.device.capability is at least 90"
                )
            layouts = [_map_item(*m, x) for m, x in zip(maps, binary.map_layouts, strict=True)]
            launches.append((kernel, shape, [*arguments, own_scratch, _NULL], layouts))
    return shapes, scratch_bytes, launches, [*plan.in_place]


def _shared_bytes(launch: Launch, binary: Binary, device: Device) -> int:
    """A launch that is to `spread` asks for so much that one more program would not fit.

    Its programs start as the launch before ends, and would all go where room comes free first.
    """
    if not (launch.spread and launch.options.get("launch_pdl")):
        return binary.shared_bytes
    share = ceil_div(math.prod(launch.grid), device.multiprocessors)
    too_much = (device.shared_memory + _RESERVED_BYTES) // (share + 1) - _RESERVED_BYTES + 128
    return most(binary.shared_bytes, too_much * least(_MOST_SPREAD // share, 1))


def call_of_python(name: str, grid: Sequence[int], arguments: Sequence[Argument]) -> wire.Item:
    """A launch with no threads, for which the library passes the grid and arguments back."""
    return (name, "", b"", 0), ((*grid,), 0, False), [*arguments], []


def _for_interpreter(launch: Launch) -> wire.Item:
    return call_of_python(interpreter.name_of(launch), launch.grid, arguments_of(launch)[0])


def arguments_of(launch: Launch) -> tuple[list[Argument], list[tuple[int, TensorMap]]]:
    """The run-time arguments, and the positions of those addresses that become tensor maps."""
    arguments: list[Argument] = []
    maps = []

    def add(path: Path, argument: Parameter | Constant) -> None:
        if isinstance(argument, Constant):
            return
        value = argument.value
        if isinstance(value, TensorMap):
            maps.append((len(arguments), value))
            sizes = (*value.tensor.shape, *value.tensor.strides)
            arguments.extend([_address(value.tensor), *((LITERAL, 0, n) for n in sizes)])
        elif isinstance(value, Tensor):
            arguments.append(_address(value))
        elif isinstance(value, float):
            data = struct.pack(_FLOAT_FORMATS[argument.type], value)
            arguments.append((LITERAL, 0, int.from_bytes(data, "little", signed=True)))
        else:
            arguments.append((LITERAL, 0, value))

    bind(launch, add)
    return arguments, maps


def _address(tensor: Tensor) -> Argument:
    return int(tensor.buffer.role), tensor.buffer.index, tensor.byte_offset


def _map_item(position: int, given: TensorMap, layout: Mapping[str, Any]) -> wire.Item:
    tensor, element = given.tensor, layout["elem_type"]
    strides = [stride * tensor.dtype.itemsize for stride in tensor.strides]
    box = [(side, 1) for side in layout["block_size"]]
    box[: len(given.box)] = given.box
    axes: list[wire.Item] = [
        (size, stride, *span) for size, stride, span in zip(tensor.shape, strides, box, strict=True)
    ]
    element = _TF32 if given.tf32 else _DRIVER_TYPES.get(element, element)
    return position, element, layout["swizzle"], axes[::-1]
