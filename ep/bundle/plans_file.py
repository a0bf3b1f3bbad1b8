"""The file of plans that lets the library run without Python. native/bundle.cc reads it."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from onnx.helper import np_dtype_to_tensor_dtype

from ...ops.planning.plan import Device, Plan
from ...ops.planning.registry import Call
from ..bridge.answers import listing
from ..compile import compiler
from ..compile.variants import Variant
from ..cuda.devices import Mode
from ..host import executable, wire
from ..host.nodes import attribute_names
from ..planning.choices import best_plan
from ..planning.fitting import fitted

FILE_NAME = "plans.bin"
VERSION = 1
"""Covers the layout of the file, and that of the messages of `executable` within it."""

_MAGIC = b"ort-triton plans"

TensorTypes = tuple[tuple[int, tuple[int, ...]], ...]
"""For each tensor its ONNX element type and its shape."""


@dataclass(frozen=True)
class Kind:
    """What the library recognises a node by. Names are left out: ORT's optimiser changes them."""

    computation: bytes
    is_constant: tuple[bool, ...]
    output_elements: tuple[int, ...]


Calls = Mapping[Kind, Mapping[TensorTypes, tuple[str, Call]]]
"""For each kind of node and each set of inputs, the name and call of one such node."""


@dataclass(frozen=True)
class Encoded:
    content: bytes
    plan_count: int
    kernel_count: int


def types_of(call: Call) -> TensorTypes:
    return tuple((np_dtype_to_tensor_dtype(t.dtype), tuple(map(int, t.shape))) for t in call.inputs)


def encode(calls: Calls, gpu: Device, shapes: str) -> Encoded:
    """Plan and compile every call, with and without TF32. `shapes` is quoted in errors."""
    plans = {
        (kind, types): (name, [_plan(call, tf32) for tf32 in (False, True)])
        for kind, of_kind in calls.items()
        for types, (name, call) in of_kind.items()
    }
    preferred = (plan for _, pair in plans.values() for _, plan in pair)
    compiler.compile_ahead(v for plan in preferred for v in executable.variants_of(plan))

    kernels: set[str] = set()
    pieces: dict[bytes, int] = {}
    entries: dict[Kind, list[wire.Item]] = {kind: [] for kind in calls}
    for (kind, types), (name, pair) in plans.items():
        inputs: list[wire.Item] = [(element, [*shape]) for element, shape in types]
        numbered: list[wire.Item] = []
        try:
            for plan in itertools.starmap(fitted, pair):
                variants = executable.variants_of(plan)
                kernels.update(variant.key for variant in variants)
                numbered.append([pieces.setdefault(p, len(pieces)) for p in _cut(plan, variants)])
        except RuntimeError as error:
            raise RuntimeError(f"{name}: {error}") from None
        entries[kind].append((inputs, *numbered))

    # A node takes the first entry that serves it, and those that know of more constants are faster.
    nodes: list[wire.Item] = [
        (kind.computation, [*kind.is_constant], [*kind.output_elements], entries[kind])
        for kind in sorted(entries, key=lambda kind: -sum(kind.is_constant))
    ]
    target = gpu.name, gpu.capability, gpu.shared_memory
    payload = wire.encode((listing(Mode.CUDA, attribute_names), shapes, target, [*pieces], nodes))
    header = _MAGIC + wire.encode((VERSION, len(payload), zlib.crc32(payload)))
    return Encoded(header + payload, len(plans), len(kernels))


def _plan(call: Call, tf32: bool) -> tuple[Call, Plan]:
    call = replace(call, device=replace(call.device, tf32=tf32))
    return call, best_plan(call)


def _cut(plan: Plan, variants: Sequence[Variant]) -> Iterator[bytes]:
    """The plan's message, cut around its cubins so that each of them is stored only once."""
    rest, _ = executable.encode(plan, variants)
    for variant in variants:
        before, cubin, rest = rest.partition(compiler.compiled(variant).cubin)
        yield from (before, cubin)
    yield rest
