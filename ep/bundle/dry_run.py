"""Learns which calls a model's nodes make, from a session on the CPU that launches nothing.

Only ONNX Runtime knows what shape every standard op gives, so it runs those. A custom node is
planned for its outputs' shapes, and fills them with zeros.
"""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

from ...ops.planning.plan import Device, Plan
from ...ops.planning.registry import Call
from ..bridge.answers import listing
from ..cuda.devices import Mode
from ..host import executable, wire
from ..host.nodes import Declared, Node
from .plans_file import Kind, TensorTypes, types_of


class DryRun:
    """Answers the library in place of `bridge.answers`.

    The session may compute in wider types than the model, whose own are in `dtypes` by name.
    """

    def __init__(self, gpu: Device, dtypes: Mapping[str, np.dtype]) -> None:
        self.calls: dict[Kind, dict[TensorTypes, tuple[str, Call]]] = {}
        self._gpu = gpu
        self._dtypes = dtypes
        self._nodes: dict[bytes, tuple[Node, Kind]] = {}
        self._planned: set[bytes] = set()
        self._plans: dict[tuple[Kind, TensorTypes], Plan] = {}

    def answer(self, question: int, details: bytes) -> bytes:
        answers = (self._list_ops, self._add_node, self._plan, self._clear_outputs)
        return answers[question](wire.Reader(details))

    def never_ran(self) -> list[str]:
        """The nodes that no run has reached, such as those of a branch that was not taken."""
        return [node.name for key, (node, _) in self._nodes.items() if key not in self._planned]

    def _list_ops(self, details: wire.Reader) -> bytes:
        return listing(Mode.INTERPRETER)

    def _add_node(self, details: wire.Reader) -> bytes:
        description, _, computation = details.blob(), details.word(), details.blob()
        node = Node.read(description)
        elements = (np_dtype_to_tensor_dtype(each.dtype) for each in self._retyped(node.outputs))
        kind = Kind(computation, tuple(each.constant for each in node.inputs), tuple(elements))
        self._nodes[description] = node, kind
        self.calls.setdefault(kind, {})
        return b""

    def _plan(self, details: wire.Reader) -> bytes:
        plan = self._plan_for(details.blob(), details.words())
        return executable.encode(replace(plan, launches=[]))[0]

    def _clear_outputs(self, details: wire.Reader) -> bytes:
        description, signature = details.blob(), details.words()
        _, addresses = details.words(), details.words()
        declared, plan = self._nodes[description][0].outputs, self._plan_for(description, signature)
        for address, output, tensor in zip(addresses, declared, plan.outputs, strict=True):
            ctypes.memset(address, 0, int(tensor.size) * output.dtype.itemsize)
        return b""

    def _plan_for(self, description: bytes, signature: Sequence[int]) -> Plan:
        node, kind = self._nodes[description]
        shapes = [tensor.shape for tensor in node.call_for(signature).inputs]
        node = replace(node, inputs=self._retyped(node.inputs), outputs=self._retyped(node.outputs))
        call = node.call(shapes, self._gpu)
        types = types_of(call)
        if (kind, types) not in self._plans:
            self._plans[kind, types] = call.plan()
            self.calls[kind][types] = f"{node.op.name} node {node.name!r}", call
        self._planned.add(description)
        return self._plans[kind, types]

    def _retyped(self, values: Sequence[Declared]) -> tuple[Declared, ...]:
        return tuple(replace(v, dtype=self._dtypes.get(v.name, v.dtype)) for v in values)
