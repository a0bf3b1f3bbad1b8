"""Learns which plans a model's nodes need, from a session on the CPU that launches nothing.

Only ONNX Runtime knows what shape every standard op gives, so it runs those. A custom node gets a
stand-in for its plan, which has the same guards and shapes, and fills its outputs with zeros.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

from ...ops.planning.guards import Guards
from ...ops.planning.plan import Device
from ...ops.planning.sizes import round_up
from ...ops.planning.tensor import Role
from ..bridge.answers import listing
from ..cuda.devices import Mode
from ..host import executable, range_plans, wire
from ..host.nodes import Declared, Node, Signature
from ..planning.choices import best_plan
from ..planning.plans import general_plans
from .plans_file import Draft, Kind

_libc = ctypes.CDLL(None)
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_MIB = 2**20


class DryRun:
    """Answers the library in place of `bridge.answers`, for one session after another.

    The session may compute in wider types than the model, whose own are in `dtypes` by name.
    """

    def __init__(self, gpu: Device, dtypes: Mapping[str, np.dtype]) -> None:
        self.drafts: dict[Kind, list[Draft]] = {}
        self.planned = Counter[str]()
        """How often each node has needed a new plan."""
        self._gpu = gpu
        self._dtypes = dtypes
        self._nodes: dict[bytes, tuple[Node, Node, Kind]] = {}
        """Each as the session has it, and with the model's types."""
        self._reached: set[bytes] = set()
        self._stand_ins: dict[tuple[Kind, str], list[tuple[Draft, Signature]]] = defaultdict(list)
        self._messages: dict[object, tuple[object, bytes]] = {}

    def answer(self, question: int, details: bytes) -> bytes:
        plans = self._known_plans, self._plan, _nothing, _nothing
        answers = (self._list_ops, self._add_node, *plans, _clear_outputs)
        return answers[question](wire.Reader(details))

    def never_ran(self) -> list[str]:
        """The nodes that no run has reached, such as those of a branch that was not taken."""
        return [node.name for key, (node, *_) in self._nodes.items() if key not in self._reached]

    def _list_ops(self, details: wire.Reader) -> bytes:
        return listing(Mode.INTERPRETER)

    def _add_node(self, details: wire.Reader) -> bytes:
        description, _, computation = details.blob(), details.word(), details.blob()
        wide = Node.read(description)
        node = replace(wide, inputs=self._retyped(wide.inputs), outputs=self._retyped(wide.outputs))
        elements = tuple(np_dtype_to_tensor_dtype(each.dtype) for each in node.outputs)
        kind = Kind(computation, tuple(each.constant for each in node.inputs), elements)
        self._nodes[description] = wide, node, kind
        self.drafts.setdefault(kind, [])
        return b""

    def _known_plans(self, details: wire.Reader) -> bytes:
        self._reached.add(description := details.blob())
        wide, node, kind = self._nodes[description]
        known = self._stand_ins[kind, node.form]
        return wire.encode(
            [self._stand_in(wide, draft, made_for) for draft, made_for in known if draft.plans]
        )

    def _plan(self, details: wire.Reader) -> bytes:
        (wide, node, kind), signature = self._nodes[details.blob()], details.words()
        _, wants_general = details.word(), details.word()
        call = node.call([x.shape for x in wide.call_for(signature, self._gpu).inputs], self._gpu)
        calls = [replace(call, device=replace(self._gpu, tf32=tf32)) for tf32 in (False, True)]
        known = self._stand_ins[kind, node.form]
        # An identical layer has just been planned for this run.
        if not (
            drafts := [draft for draft, made_for in known if made_for == signature and draft.plans]
        ):
            name = f"{node.op.name} node {node.name!r}"
            drafts = [Draft(name, [(each, best_plan(each)) for each in calls])]
            general = [pair for each in calls if wants_general for pair in general_plans(each)]
            drafts += [Draft(name, general, is_spare=True)] * (len(general) == len(calls))
            known += [(draft, signature) for draft in drafts]
            self.drafts[kind] += drafts
            self.planned[name] += 1
        return wire.encode([self._stand_in(wide, draft, signature) for draft in drafts])

    def _stand_in(self, node: Node, draft: Draft, signature: Signature) -> bytes:
        """Layers that are alike share it, until fitting gives the draft other plans."""
        key = id(draft), tuple(each.dtype.itemsize for each in node.outputs)
        plans, message = self._messages.get(key, (None, b""))
        if plans is not draft.plans:
            self._messages[key] = _, message = draft.plans, _stand_in(node, draft, signature)
        return message

    def _retyped(self, values: Sequence[Declared]) -> tuple[Declared, ...]:
        return tuple(replace(v, dtype=self._dtypes.get(v.name, v.dtype)) for v in values)


@contextlib.contextmanager
def mapping_large_tensors() -> Iterator[None]:
    """Each then costs nothing until it is written. In malloc's heap, a sweep of sizes would leave
    holes that are all too small for the next. The thresholds end where malloc's own settle.
    """
    _libc.mallopt(_MMAP_THRESHOLD, _MIB // 8)
    try:
        yield
    finally:
        _libc.mallopt(_MMAP_THRESHOLD, 32 * _MIB)
        _libc.mallopt(_TRIM_THRESHOLD, 64 * _MIB)


def _stand_in(node: Node, draft: Draft, signature: Signature) -> bytes:
    call, plan = draft.plans[0]
    guards = Guards(general=call.general)
    for _, each in draft.plans:
        executable.variants_of(each)  # Binding the arguments adds guards.
        guards.required |= each.guards.required
        guards.preferred |= each.guards.preferred
    spans: list[executable.Argument] = []
    for index, (tensor, declared) in enumerate(zip(plan.outputs, node.outputs, strict=True)):
        size = tensor.size * declared.dtype.itemsize
        spans += [(Role.OUTPUT, index, 0), (executable.LITERAL, 0, size)]
    shapes: list[wire.Item] = [list(output.shape) for output in plan.outputs]
    body: wire.Item = shapes, 0, [executable.call_of_python("", (1, 1, 1), spans)], []
    return range_plans.encode(call, guards, body, signature)


def _nothing(details: wire.Reader) -> bytes:
    return b""


def _clear_outputs(details: wire.Reader) -> bytes:
    """Whole pages are given back, and then read as zeros. So a large shape takes no memory."""
    _, spans = details.blob(), details.words()[3:]
    for start, size in zip(spans[::2], spans[1::2], strict=True):
        first = min(round_up(start, mmap.PAGESIZE), start + size)
        pages = (start + size - first) // mmap.PAGESIZE * mmap.PAGESIZE
        if pages and _libc.madvise(
            ctypes.c_void_p(first), ctypes.c_size_t(pages), mmap.MADV_DONTNEED
        ):
            pages = 0
        ctypes.memset(start, 0, first - start)
        ctypes.memset(first + pages, 0, start + size - first - pages)
    return b""
