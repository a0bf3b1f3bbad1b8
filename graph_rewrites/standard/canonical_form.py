"""Passes that give every model one form, whichever tool wrote it."""

from __future__ import annotations

import graphlib

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from ...ops.spec.node_format import DOMAIN
from ..graph.values import discard_unread, is_read, remove_node
from ..report import Report
from ..shapes.size_checks import is_check

MAX_INLINED_NODES = 100_000
"""Functions that call each other can describe a graph far larger than their file."""


def freeze_initializers(model: ir.Model, report: Report) -> None:
    """Make constants of the initializers that are also listed as inputs."""
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    if frozen := len(model.graph.inputs) - len(inputs):
        report.simplified["initializer removed from the inputs"] += frozen
        model.graph.inputs.clear()
        model.graph.inputs.extend(inputs)


def settle_initializers(model: ir.Model, report: Report) -> None:
    """IR 3 had to list its constants as inputs. From IR 4 on, listing one lets a run feed it."""
    if model.ir_version < 4:
        freeze_initializers(model, report)
        model.ir_version = 4
    elif count := sum(v.is_initializer() and is_read(v) for v in model.graph.inputs):
        report.notes.append(
            f"Initializers listed as inputs ({count}) can be overridden by a run, so they were not "
            "folded or repacked. If no run feeds them, pass initializers_as_constants=True."
        )


def inline_functions(model: ir.Model, report: Report) -> None:
    """Replace calls of the model's own functions by their bodies.

    Left as calls: ort_triton nodes, functions written for other opset versions than the model,
    and functions in a domain where ONNX Runtime may have a kernel, which it would prefer.
    """

    def is_safe(function: ir.Function) -> bool:
        return not _may_have_kernel(function.domain) and all(
            model.opset_imports.setdefault(domain, version) == version
            for domain, version in function.opset_imports.items()
        )

    if not any(map(is_safe, model.functions.values())):
        return
    if _inlined_size(model) > MAX_INLINED_NODES:
        report.notes.append("The model's functions are recursive or too large to be inlined.")
        return
    calls = sum(node.op_identifier() in model.functions for node in model.graph.all_nodes())
    InlinePass(is_safe)(model)
    calls -= sum(node.op_identifier() in model.functions for node in model.graph.all_nodes())
    if calls > 0:
        report.simplified["function inlined"] += calls


def _may_have_kernel(domain: str) -> bool:
    return domain in ("", DOMAIN) or domain.startswith(("ai.onnx", "com.microsoft"))


def _inlined_size(model: ir.Model) -> float:
    bodies = {
        identifier: [node.op_identifier() for node in function.all_nodes()]
        for identifier, function in model.functions.items()
    }
    sizes: dict[ir.OperatorIdentifier, int] = {}
    try:
        for identifier in graphlib.TopologicalSorter(bodies).static_order():
            sizes[identifier] = 1 + sum(sizes[callee] for callee in bodies.get(identifier, ()))
    except graphlib.CycleError:
        return float("inf")
    return sum(sizes.get(node.op_identifier(), 0) for node in model.graph.all_nodes())


def remove_dead_code(model: ir.Model, report: Report) -> None:
    """Remove the nodes and initializers that no output or check depends on."""
    graph = model.graph
    for node in reversed(graph):
        if not any(map(is_read, node.outputs)) and not is_check(node):
            remove_node(node)
    discard_unread(*graph.initializers.values())
