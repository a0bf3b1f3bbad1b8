"""The file of plans that lets the library run without Python. native/plans/bundle.cc reads it."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from ...ops.planning.plan import Device, Plan
from ...ops.planning.registry import Call
from ..bridge.answers import listing
from ..compile import compiler
from ..cuda.devices import Mode
from ..host import executable, range_plans, wire
from ..host.nodes import attribute_names, signature_of
from ..planning.fitting import fitted

FILE_NAME = "plans.bin"
VERSION = 2
"""Covers the layout of the file, and that of the range plans within it."""

_MAGIC = b"ort-triton plans"


@dataclass(frozen=True)
class Kind:
    """What the library recognises a node by. Names are left out: ORT's optimiser changes them."""

    computation: bytes
    is_constant: tuple[bool, ...]
    output_elements: tuple[int, ...]


@dataclass
class Draft:
    name: str
    """Of a node that needs it."""
    plans: list[tuple[Call, Plan]]
    """Without TF32, and with it."""
    is_spare: bool = False
    """No run has needed it, so it may fail to compile."""


Drafts = Mapping[Kind, list[Draft]]


@dataclass(frozen=True)
class Encoded:
    content: bytes
    plan_count: int
    kernel_count: int


def fit(drafts: Drafts) -> bool:
    """Compile the plans. Returns whether any was replaced, for lack of room on the GPU."""
    plans = [plan for each in drafts.values() for draft in each for _, plan in draft.plans]
    compiler.compile_ahead(variant for plan in plans for variant in executable.variants_of(plan))
    has_changed = False
    for draft in [draft for each in drafts.values() for draft in each]:
        before = [plan for _, plan in draft.plans]
        try:
            draft.plans = [(call, fitted(call, plan)) for call, plan in draft.plans]
            for _, plan in draft.plans:
                executable.described(plan)
        except RuntimeError as error:
            if not draft.is_spare:
                raise RuntimeError(f"{draft.name}: {error}") from None
            draft.plans = []
        has_changed |= [*map(id, before)] != [id(plan) for _, plan in draft.plans]
    return has_changed


def encode(drafts: Drafts, gpu: Device, shapes: str) -> Encoded:
    """For drafts that fit. `shapes` is quoted in errors."""
    cubins: dict[str, bytes] = {}
    entries: list[wire.Item] = []
    count = 0
    # A node takes the first entry that serves it, and those that know of more constants are faster.
    for kind in sorted(drafts, key=lambda kind: -sum(kind.is_constant)):
        plans = [message for draft in drafts[kind] for message in _messages(draft)]
        listed = wire.encode([*plans])
        entries.append((kind.computation, [*kind.is_constant], [*kind.output_elements], listed))
        count += len(plans)
        for _, plan in (pair for draft in drafts[kind] for pair in draft.plans):
            cubins |= {v.key: compiler.compiled(v).cubin for v in executable.variants_of(plan)}
    target = gpu.name, gpu.capability, gpu.shared_memory
    pieces: list[wire.Item] = [piece for pair in cubins.items() for piece in pair]
    payload = wire.encode((listing(Mode.CUDA, attribute_names), shapes, target, pieces, entries))
    header = _MAGIC + wire.encode((VERSION, len(payload), zlib.crc32(payload)))
    return Encoded(header + payload, count, len(cubins))


def _messages(draft: Draft) -> list[bytes]:
    """One serves with TF32 and without, if that makes no difference."""
    bodies = [(call, plan.guards, executable.described(plan)) for call, plan in draft.plans]
    alike = {
        range_plans.encode(*body, signature_of(bodies[0][0]), any_tf32=True) for body in bodies
    }
    if len(alike) == 1:
        return [*alike]
    return [range_plans.encode(*body, signature_of(body[0])) for body in bodies]
