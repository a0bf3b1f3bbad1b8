"""Answers the library's questions (native/host.h). A steady run on a GPU asks none."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterator

from ...ops.planning.registry import Call, Op, registered_ops
from ..compile import compiler
from ..cuda.devices import Mode, execution_mode, gpu_count, why_too_old
from ..cuda.runtime import CPU_PROVIDER, CUDA_PROVIDER
from ..host import interpreter, wire
from ..host.library import native_library
from ..host.nodes import Node, device_of, names_to_read, read_node
from ..planning import background, stored
from ..planning.plans import plans_for

Recording = list[tuple[str, Call]]
"""The name of a node, and a call that it made."""

_ON_CUDA, _IN_INTERPRETER, _STAGED = range(3)

# The op is on the CPU too, for nodes that the CUDA provider gives up (native/regions/staging.h).
PLACEMENTS = {
    Mode.CUDA: [(CUDA_PROVIDER, _ON_CUDA), (CPU_PROVIDER, _STAGED)],
    Mode.INTERPRETER: [(CPU_PROVIDER, _IN_INTERPRETER)],
}

_recordings: list[tuple[Recording, set[tuple[bytes, bytes]]]] = []


def answer(question: int, details: bytes) -> bytes:
    answers = (_list_ops, _check_node, _stored_plans, _plan, _kernel, _observe, _interpret)
    return answers[question](wire.Reader(details))


@contextlib.contextmanager
def record_nodes() -> Iterator[Recording]:
    """Collect the calls that sessions' nodes make, in their first run of each shape."""
    recording: tuple[Recording, set[tuple[bytes, bytes]]] = [], set()
    _recordings.append(recording)
    native_library().ort_triton_observe(1)
    try:
        yield recording[0]
    finally:
        native_library().ort_triton_observe(-1)
        _recordings[:] = [other for other in _recordings if other is not recording]


def _list_ops(details: wire.Reader) -> bytes:
    mode = execution_mode()
    if mode is Mode.CUDA and gpu_count() and all(map(why_too_old, range(gpu_count()))):
        return wire.encode([])  # ORT's own kernels run the nodes' bodies.
    return listing(mode)


def listing(mode: Mode, attributes: Callable[[Op], list[str]] = names_to_read) -> bytes:
    """The ops for the library to register, each with the attributes to read from its nodes."""
    return wire.encode(
        [
            (op.domain, op.name, provider, executor, [*attributes(op)])
            for op in registered_ops().values()
            for provider, executor in PLACEMENTS[mode]
        ]
    )


def _check_node(details: wire.Reader) -> bytes:
    node = read_node(details.blob())
    node.op.check_input_count(len(node.inputs))
    node.config.check_views(len(node.inputs), len(node.outputs))
    node.op.check_attributes(node.config.attributes)
    return b""


def _stored_plans(details: wire.Reader) -> bytes:
    node, device = read_node(details.blob()), device_of(details.words())
    if device.capability:
        background.start()
    return wire.encode([*stored.read(node, device)])


def _plan(details: wire.Reader) -> bytes:
    node, signature, session = read_node(details.blob()), details.words(), details.word()
    return wire.encode([*plans_for(node, signature, bool(details.word()), _nodes_of(session))])


def _kernel(details: wire.Reader) -> bytes:
    binary = compiler.binary_of(details.text())
    return binary.cubin if binary else b""


def _observe(details: wire.Reader) -> bytes:
    description, signature = details.blob(), details.words()
    node, key = read_node(description), (description, wire.encode([*signature]))
    for calls, seen in _recordings:
        if key not in seen:
            seen.add(key)
            calls.append((node.name, node.call_for(signature, device_of(signature))))
    return b""


def _nodes_of(session: int) -> Iterator[Node]:
    size = ctypes.c_size_t()
    address = native_library().ort_triton_describe_session(session, ctypes.byref(size))
    descriptions = wire.Reader(ctypes.string_at(address, size.value))
    while descriptions:
        with contextlib.suppress(ValueError):
            yield read_node(descriptions.blob())


def _interpret(details: wire.Reader) -> bytes:
    interpreter.run(details.text(), details.words())
    return b""
