"""The function that a bundle's region calls: its members, as the nodes that they were.

So ONNX Runtime runs the file without the library too, and loading gives the members back. It loses
the overload of a call within a function, so there the overload is part of the name: `Op@overload`.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, RemoveUnusedFunctionsPass

from ...ops.spec.node_format import DOMAIN, IR_VERSION_WITH_OVERLOADS, REGION

_JOINT = "@"


def body_of(
    members: Sequence[ir.Node], inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]
) -> ir.Graph:
    copies = {value: copy_of(value) for value in inputs}
    body = ir.Graph(list(copies.values()), [], nodes=[])
    for node in members:
        copies |= {value: copy_of(value) for value in node.outputs}
        call = ir.Node(
            node.domain,
            node.op_type,
            [value and copies[value] for value in node.inputs],
            node.attributes.values(),
            overload=node.overload,
            outputs=[copies[value] for value in node.outputs],
            name=node.name,
        )
        body.append(call)
    body.outputs.extend(copies[value] for value in outputs)
    return body


def copy_of(value: ir.Value) -> ir.Value:
    return ir.Value(name=value.name, type=value.type, shape=value.shape)


def give_body(model: ir.Model, region: ir.Node, body: ir.Graph) -> None:
    for call in body:
        if call.overload:
            _rename(model, call, f"{call.op_type}{_JOINT}{call.overload}", "")
    model.ir_version = max(model.ir_version, IR_VERSION_WITH_OVERLOADS)
    body.opset_imports.update(model.opset_imports)
    region.overload = region.name or ""
    declared = [ir.Attr(name, each.type, None) for name, each in region.attributes.items()]
    function = ir.Function(DOMAIN, REGION, region.overload, graph=body, attributes=declared)
    model.functions[function.identifier()] = function


def dissolve_regions(model: ir.Model) -> None:
    """Put the members in the place of each region that has a body."""
    if not (bodies := [function for function in model.functions.values() if _is_region(function)]):
        return
    for call in (call for body in bodies for call in body):
        op, _, overload = call.op_type.partition(_JOINT)
        if overload:
            _rename(model, call, op, overload)
    InlinePass(_is_region)(model)
    RemoveUnusedFunctionsPass()(model)


def _is_region(function: ir.Function) -> bool:
    """Ours never nest. Those that do could stand for a graph far larger than their file."""
    is_flat = not any(node.op_type.startswith(REGION) for node in function.all_nodes())
    return (function.domain, function.name) == (DOMAIN, REGION) and is_flat


def _rename(model: ir.Model, call: ir.Node, op: str, overload: str) -> None:
    """Other nodes may call the same function, so this one is given a copy."""
    function = model.functions.get(call.op_identifier())
    call.op_type, call.overload = op, overload
    if function is not None and call.op_identifier() not in model.functions:
        copy = model.functions[call.op_identifier()] = function.clone()
        copy.name, copy.overload = op, overload
