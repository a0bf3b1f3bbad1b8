"""Replace the arithmetic from one tensor of bytes to another by a table of its 256 results.

Left alone: a single cheap op between its quantisers, and steps whose results others read.
"""

from __future__ import annotations

import heapq
from collections.abc import Container, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ...ops.spec.program import MAX_STEPS
from ...ops.spec.quantization import TABLE
from ..graph.quantizers import BYTES, is_dequantize, is_quantize, is_quantizer
from ..graph.values import constant_of, given_inputs, is_op, supersede
from ..nodes.elementwise import is_step, tensor_inputs
from ..nodes.reserved import reserved_nodes
from ..nodes.stand_ins import insert_stand_in
from ..report import Report
from ..shapes.trial_runs import run_node
from .grids import Grid

_CHEAP = ("Abs", "Add", "Clip", "LeakyRelu", "Max", "Min", "Mul", "Neg", "Relu", "Sub")


def tabulate_functions(model: ir.Model, report: Report) -> None:
    """Only fusion can remove the stand-ins."""
    graph = model.graph
    if not (ends := [n for n in graph if is_quantize(n) and n.outputs[0].dtype in BYTES]):
        return
    reserved, places = reserved_nodes(graph), {node: place for place, node in enumerate(graph)}
    for last in reversed(ends):
        chain = _chain_to(last, places, reserved) if last.graph else []
        work = [node for node in chain if not is_quantizer(node)]
        if len(work) < 2 and all(is_op(node, *_CHEAP) for node in work):
            continue
        (x,), dtype = tensor_inputs(chain[0]), last.outputs[0].dtype
        if dtype and (entries := _entries(x, chain)):
            supersede(last, insert_stand_in(last, TABLE, x, dtype, entries=entries))
            report.simplified["function of a byte turned into a table"] += 1


def _chain_to(
    last: ir.Node, places: Mapping[ir.Node, int], reserved: Container[ir.Node]
) -> list[ir.Node]:
    """The most steps, in order, that make its result of one tensor of bytes and of numbers."""
    members, length = list[ir.Node](), 0
    needed, waiting = {last.outputs[0]}, [(-places[last], last)]
    while waiting and len(members) < MAX_STEPS:
        _, node = heapq.heappop(waiting)
        result = node.outputs[0]
        is_inner = not result.is_graph_output() and set(result.consumers()) <= set(members)
        is_own = node is last or is_inner
        if node in reserved or not is_step(node) or not (is_own or is_dequantize(node)):
            break
        members.append(node)
        needed.remove(result)
        for x in set(tensor_inputs(node)) - needed:
            needed.add(x)
            if (source := x.producer()) and source in places:
                heapq.heappush(waiting, (-places[source], source))
        if len(needed) == 1 and next(iter(needed)).dtype in BYTES:
            length = len(members)
        if not is_own:  # Its source is stored for the others anyway.
            break
    return members[:length][::-1]


def _entries(x: ir.Value, chain: Sequence[ir.Node]) -> list[int] | None:
    """As ONNX Runtime computes them, if it can."""
    assert x.dtype is not None
    arrays = {x: np.arange(256).astype(x.dtype.numpy())}
    for node in chain:
        result, inputs = node.outputs[0], given_inputs(node)
        if (grid := Grid.of(node)) and grid.is_integer and not grid.scale.ndim and result.dtype:
            source, dtype = arrays[inputs[0]], result.dtype.numpy()
            arrays[result] = (
                grid.quantized(source) if is_quantize(node) else grid.dequantized(source, dtype)
            )
            continue
        feed = {v: array for v in inputs if (array := arrays.get(v, constant_of(v))) is not None}
        if is_quantizer(node) or not (outputs := run_node(node, feed)):
            return None
        arrays[result] = outputs[0]
    return arrays[chain[-1].outputs[0]].ravel().tolist()
