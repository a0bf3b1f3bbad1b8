"""Watch a rewrite: a log line for each pass and, on request, the graph that it leaves."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx_ir as ir

from .graph.values import subgraphs_of
from .report import printable

_log = logging.getLogger(__name__)

_MOST_ELEMENTS_SHOWN = 10


class Tracer:
    """Numbers the passes from 1. The dump numbered 0 is the model as it was loaded."""

    def __init__(self, model: ir.Model, dump_dir: str | os.PathLike[str] | None) -> None:
        self._graph, self._number = model.graph, 0
        self._folder = None if dump_dir is None else Path(dump_dir)
        self._dump("input")

    @contextmanager
    def watching(self, run_pass: Callable[..., None]) -> Iterator[None]:
        started = time.perf_counter()
        yield
        name, milliseconds = pass_name(run_pass), (time.perf_counter() - started) * 1e3
        self._number += 1
        _log.debug("%02d %s: %.1f ms, %d nodes", self._number, name, milliseconds, len(self._graph))
        self._dump(name)

    def _dump(self, name: str) -> None:
        if self._folder:
            self._folder.mkdir(parents=True, exist_ok=True)
            text = "".join(f"{printable(line)}\n" for line in _lines(self._graph))
            (self._folder / f"{self._number:02}-{name}.txt").write_text(text, "utf-8")


def pass_name(run_pass: Callable[..., None]) -> str:
    """That of the function or method, also behind a `partial`."""
    return getattr(run_pass, "func", run_pass).__qualname__.lstrip("_")


def _lines(graph: ir.Graph) -> Iterator[str]:
    """One for each node, with no numbering, so that a diff shows only what a pass changed."""
    yield from (f"input {_typed(value)}" for value in graph.inputs)
    for node in graph:
        op = ".".join(filter(None, (node.domain, node.op_type)))
        args = [*map(_argument, node.inputs), *map(_attribute, node.attributes.values())]
        yield f"{', '.join(map(_typed, node.outputs))} = {op}({', '.join(args)})  # {node.name}"
        for subgraph in subgraphs_of(node):
            yield from (f"    {line}" for line in _lines(subgraph))
    yield from (f"output {value.name}" for value in graph.outputs)


def _typed(value: ir.Value) -> str:
    shape = "" if value.shape is None else value.shape
    return f"{value.name}: {value.type or '?'}{shape}"


def _argument(value: ir.Value | None) -> str:
    if value is None:
        return "_"
    if value.const_value is None:
        return value.name or ""
    return f"{value.name}: {_tensor(value.const_value)}"


def _attribute(attribute: ir.Attr) -> str:
    shown = attribute.value
    if attribute.type == ir.AttributeType.TENSOR:
        shown = _tensor(shown)
    elif attribute.type in (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS):
        shown = "..."
    elif isinstance(shown, list | tuple) and len(shown) > _MOST_ELEMENTS_SHOWN:
        shown = f"{attribute.type}[{len(shown)}]"
    return f"{attribute.name}={shown}"


def _tensor(tensor: ir.TensorProtocol) -> str:
    is_small = tensor.size <= _MOST_ELEMENTS_SHOWN
    return f"{tensor.dtype}{tensor.shape}" + (f" {tensor.numpy().tolist()}" if is_small else "")
