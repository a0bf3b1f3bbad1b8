"""Answers the library's questions (native/host.h). A steady run on a GPU asks none."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator

from ...ops.planning.plan import Plan
from ...ops.planning.registry import Call, Op, registered_ops
from ..cuda.devices import Mode, execution_mode, gpu_count, why_too_old
from ..cuda.runtime import CPU_PROVIDER, CUDA_PROVIDER
from ..host import wire
from ..host.library import native_library
from ..host.nodes import Node, names_to_read
from ..planning import plans
from ..planning.choices import best_plan

_ON_CUDA, _IN_INTERPRETER, _STAGED = range(3)

# The op exists on the CPU as well, for nodes that the CUDA provider gives up (native/staging.h).
PLACEMENTS = {
    Mode.CUDA: [(CUDA_PROVIDER, _ON_CUDA), (CPU_PROVIDER, _STAGED)],
    Mode.INTERPRETER: [(CPU_PROVIDER, _IN_INTERPRETER)],
}

recordings: list[list[tuple[str, Call]]] = []
"""Each list is given the name and call of every node that is planned."""

_read_node = functools.lru_cache(4096)(Node.read)


def answer(question: int, details: bytes) -> bytes:
    return (_list_ops, _check_node, _plan, _interpret)[question](wire.Reader(details))


def _list_ops(details: wire.Reader) -> bytes:
    _interpreted_plan.cache_clear()  # A new session must see newer tuning results.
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
    node = _read_node(details.blob())
    plans.forget_plans()  # A new session must see newer tuning results.
    node.op.check_input_count(len(node.inputs))
    node.config.check_views(len(node.inputs), len(node.outputs))
    node.op.check_attributes(node.config.attributes)
    return b""


def _plan(details: wire.Reader) -> bytes:
    node, signature, session = _read_node(details.blob()), details.words(), details.word()
    message = plans.encoded_plan(node, signature, _nodes_of(session))
    for recording in recordings:
        recording.append((node.name, node.call_for(signature)))
    return message


def _nodes_of(session: int) -> Iterator[Node]:
    size = ctypes.c_size_t()
    address = native_library().ort_triton_describe_session(session, ctypes.byref(size))
    descriptions = wire.Reader(ctypes.string_at(address, size.value))
    while descriptions:
        with contextlib.suppress(ValueError):
            yield _read_node(descriptions.blob())


def _interpret(details: wire.Reader) -> bytes:
    from ..host import interpreter

    plan = _interpreted_plan(details.blob(), tuple(details.words()))
    interpreter.run(plan, details.words(), details.words())
    return b""


@functools.lru_cache(1024)
def _interpreted_plan(description: bytes, signature: tuple[int, ...]) -> Plan:
    return best_plan(_read_node(description).call_for(signature))
