"""Leave to ONNX Runtime the nodes in subgraphs for which a bundle could lack a plan."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, RemoveUnusedFunctionsPass

from ..graph_rewrites import Report, load_model
from ..graph_rewrites.graph.scopes import Flow, Link, closed_nodes
from ..graph_rewrites.graph.values import attribute_of, is_op, nested_nodes
from ..graph_rewrites.subgraphs.closures import close_subgraphs
from ..session.custom_nodes import has_kernel
from .folder import save_again


def unforeseeable(path: Path, has_made_up_inputs: bool) -> set[str]:
    """The nodes that run or not, as values decide which a dry run only makes up."""
    close_subgraphs(model := load_model(path), Report())
    flow = Flow(model.graph)
    made_up = set(model.graph.inputs if has_made_up_inputs else ())
    for step in flow.sweep(made_up.__contains__):
        if isinstance(step, Link):
            made_up.update([step.target] if step.source in made_up else ())
        elif not is_op(step, "Shape", "Size"):
            is_made_up = has_kernel(step) or not made_up.isdisjoint(step.inputs)
            made_up.update(step.outputs if is_made_up else ())
    owners = (node for graph in flow.graphs for node in closed_nodes(graph))
    steered = (node for node in owners if not made_up.isdisjoint(_controls(node)))
    return {inner.name or "" for node in steered for inner in nested_nodes(node)}


def leave_to_bodies(path: Path, names: Collection[str]) -> list[str]:
    """Inline these nodes in the saved model. Returns the others, which have no body."""
    if not names:
        return []
    model, wanted = load_model(path), set(names)
    nodes = [node for node in model.graph.all_nodes() if node.name in wanted and has_kernel(node)]
    if nodes := [node for node in nodes if node.op_identifier() in model.functions]:
        warnings.warn(
            f"{len(nodes)} node(s), such as {nodes[0].name!r}, are left to ONNX Runtime, since "
            "values decide whether they run: compile for feeds alone, of which some reach them",
            stacklevel=3,
        )
        wanted -= {node.name for node in nodes}
        _inline(model, nodes)
        save_again(model, path)
    return [name for name in names if name in wanted]


def _controls(node: ir.Node) -> Iterator[ir.Value | None]:
    yield from node.inputs[: {"If": 1, "Loop": 2}.get(node.op_type, 0)]
    if node.op_type == "Loop":
        yield attribute_of(node, "body").outputs[0]


def _inline(model: ir.Model, nodes: list[ir.Node]) -> None:
    """Other nodes may call the same functions, so these are given copies."""
    copies = set()
    for node in nodes:
        body, node.overload = model.functions[node.op_identifier()], f"inlined_{node.overload}"
        if node.op_identifier() not in model.functions:
            copies.add(copy := body.clone())
            copy.overload = node.overload
            model.functions[copy.identifier()] = copy
    InlinePass(copies.__contains__)(model)
    RemoveUnusedFunctionsPass()(model)
