"""Add a custom node to a model by hand, with all that ONNX Runtime needs to load it."""

from __future__ import annotations

import copy
import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir
from onnx import FunctionProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from ...ops.planning.registry import Op, users_op
from ...ops.spec.node_format import (
    CONFIG_ATTRIBUTE,
    DOMAIN,
    IR_VERSION_WITH_OVERLOADS,
    OPSET_VERSION,
    Config,
)
from ..graph.builder import Builder, find_schema
from ..graph.values import FLOATS
from .op_bodies import OLDEST_BODY_OPSET, RECIPES, Dims, declared_dims

ADDED = "added"
"""Starts the overload of each body that `add_node` writes."""

_STANDARD = ("", "ai.onnx")
_LARGEST_SHAPE_DATA = 1024


def add_node(
    model: ModelProto,
    op_type: str,
    inputs: Sequence[str],
    outputs: Sequence[str | ValueInfoProto],
    /,
    *,
    domain: str = DOMAIN,
    body: FunctionProto | None = None,
    **attributes: Any,
) -> list[ValueInfoProto]:
    """Add a node to the main graph, in place, and return its outputs' types and shapes.

    Args:
        op_type: SmoothL1Loss, SmoothL1LossGrad, AveragePool, AveragePoolGrad, ConvGradWeight,
            or an op of your own.
        outputs: New names. An output of your own op has the first input's type, unless the graph
            declares another or it is given as a ValueInfoProto.
        body: Your own op in standard ONNX, which runs where the kernel cannot.

    Raises:
        ValueError: It names what is wrong, and the model is unchanged.
    """
    if isinstance(inputs, str) or isinstance(outputs, str) or not inputs or not outputs:
        raise ValueError("inputs and outputs must each be a list of at least one name")
    names = [output if isinstance(output, str) else output.name for output in outputs]
    node = helper.make_node(op_type, inputs, names, f"{op_type}_{names[0]}", domain=domain)
    dependants = _dependants(model.graph, node)
    sources = _input_types(model, inputs)
    shape = None
    if domain == DOMAIN and op_type in RECIPES and body is None:
        body, shape = _built_in(node, sources, attributes, _opset(model))
    else:
        body = _users_own(node, body, attributes, _opset(model))

    graph = model.graph
    given = (output for output in outputs if not isinstance(output, str))
    declared = {v.name: v for v in (*graph.value_info, *graph.output, *given) if _dtype(v)}
    dtype = _dtype(sources[0])
    results = [declared.get(n) or helper.make_tensor_value_info(n, dtype, shape) for n in names]
    if op_type in RECIPES and domain == DOMAIN and _dtype(results[0]) != dtype:
        raise ValueError(f"output {names[0]!r} is declared with another type than the inputs'")

    if body:
        _add_function(model, node, body)
    if domain not in {entry.domain for entry in model.opset_import}:
        model.opset_import.append(helper.make_opsetid(domain, OPSET_VERSION))
    graph.node.append(node)
    for index in dependants:
        graph.node.append(graph.node[index])
    for index in reversed(dependants):
        del graph.node[index]
    for result in results:
        entries = [v for v in (*graph.value_info, *graph.output) if v.name == result.name]
        for entry in entries or [graph.value_info.add(name=result.name)]:
            if entry.type != result.type:
                entry.type.CopyFrom(result.type)
    return results


def _built_in(
    node: NodeProto, sources: Sequence[ValueInfoProto], given: Mapping[str, Any], opset: int
) -> tuple[FunctionProto, Dims | None]:
    """Complete the node, and return its body and its output's shape."""
    recipe, dtype = RECIPES[node.op_type], _dtype(sources[0])
    signature = Op(DOMAIN, node.op_type, recipe.write)
    signature.check_input_count(len(sources))
    attributes = signature.check_attributes(given)
    if len(node.output) != 1:
        raise ValueError(f"{node.op_type} has one output, not {len(node.output)}")
    if dtype not in FLOATS or any(_dtype(source) != dtype for source in sources):
        types = ", ".join(TensorProto.DataType.Name(_dtype(source)) for source in sources)
        raise ValueError(f"the inputs must be all FLOAT, all FLOAT16 or all BFLOAT16, not {types}")
    if opset < OLDEST_BODY_OPSET:
        raise ValueError(
            f"the body of {node.op_type} needs opset {OLDEST_BODY_OPSET}, and the model has "
            f"{opset}: export it at a later one, or use onnx.version_converter"
        )

    op, formals = Builder(opset), [f"input{index}" for index in range(len(sources))]
    widened = [op.Cast(ir.Value(name=formal), to=TensorProto.FLOAT) for formal in formals]
    for value, dims in zip(widened, map(_dims, sources), strict=True):
        value.shape = None if dims is None else ir.Shape(dims)
    result = recipe.write(op, *widened, **attributes)
    narrowed = op.Cast(result, to=dtype)
    config = Config({n: v for n, v in (*attributes.items(), *recipe.fixed) if v is not None})
    node.op_type = recipe.op_type
    node.attribute.append(helper.make_attribute(CONFIG_ATTRIBUTE, config.to_json()))
    nodes, imports = list(map(ir.serde.serialize_node, op.nodes)), [helper.make_opsetid("", opset)]
    body = helper.make_function("", "", formals, [narrowed.name or ""], nodes, imports)
    return body, declared_dims(result)


def _users_own(
    node: NodeProto, body: FunctionProto | None, attributes: Mapping[str, Any], opset: int
) -> FunctionProto | None:
    """Complete the node, and return a copy of the body that is valid in the model."""
    if op := users_op(node.op_type, node.domain):
        op.check_input_count(len(node.input))
        # The body must see the defaults that the planner would use.
        defaults = {n: p.default for n, p in op.attributes.items() if p.default is not p.empty}
        read = _attributes_read(body.node) if body else ()
        attributes = op.check_attributes(
            {n: defaults[n] for n in read if n in defaults} | {**attributes}
        )
    elif body is None or (node.domain == DOMAIN and node.op_type in RECIPES):
        raise ValueError(
            f"add_node has its own bodies for {', '.join(RECIPES)}. For any other op, such as "
            f"{node.op_type!r}, import the module that registers it or give a body"
        )
    for name, value in attributes.items():
        if value is not None:
            is_empty = isinstance(value, list | tuple) and not value
            kind = onnx.AttributeProto.INTS if is_empty else None
            node.attribute.append(helper.make_attribute(name, value, attr_type=kind))
    return body and _fitted(body, node, opset)


def _fitted(body: FunctionProto, node: NodeProto, opset: int) -> FunctionProto:
    if node.domain != DOMAIN:
        raise ValueError(
            f"an op with a body must be in the domain {DOMAIN!r}, which is not inlined"
        )
    if (len(body.input), len(body.output)) != (len(node.input), len(node.output)):
        raise ValueError(
            f"the body has {len(body.input)} input(s) and {len(body.output)} output(s), "
            f"but the node has {len(node.input)} and {len(node.output)}"
        )
    supplied = {attribute.name for attribute in (*node.attribute, *body.attribute_proto)}
    if missing := _attributes_read(body.node) - supplied:
        raise ValueError(f"attribute {min(missing)!r} is missing, and the body reads it")
    for inner in _all_nodes(body.node):
        schemas = (find_schema(inner.op_type, version) for version in (_opset(body), opset))
        versions = {schema and schema.since_version for schema in schemas}
        if inner.domain not in _STANDARD or len(versions) > 1 or not all(versions):
            raise ValueError(
                f"the body's {inner.op_type} is not a standard op that is the same in its opset, "
                f"{_opset(body)}, and in the model's: write the body for opset {opset}"
            )
    fitted = copy.deepcopy(body)
    del fitted.opset_import[:]
    fitted.opset_import.append(helper.make_opsetid("", opset))
    return fitted


def _add_function(model: ModelProto, node: NodeProto, body: FunctionProto) -> None:
    """Nodes with equal bodies share one."""
    body.domain, body.name = node.domain, node.op_type
    known = {*body.attribute, *(attribute.name for attribute in body.attribute_proto)}
    body.attribute.extend(a.name for a in node.attribute if a.name not in known)
    digest = hashlib.sha256(body.SerializeToString(deterministic=True)).hexdigest()
    node.overload = body.overload = f"{ADDED}_{digest[:16]}"
    if all(function.overload != body.overload for function in model.functions):
        model.functions.append(body)
    if model.ir_version < 4:  # From IR 4 on, a run could override constants listed as inputs.
        constants = {tensor.name for tensor in model.graph.initializer}
        for value in [value for value in model.graph.input if value.name in constants]:
            model.graph.input.remove(value)
    model.ir_version = max(model.ir_version, IR_VERSION_WITH_OVERLOADS)


def _dependants(graph: onnx.GraphProto, node: NodeProto) -> list[int]:
    """The positions of the nodes that have to run after `node`, whose names this checks."""
    defined = {value.name for value in (*graph.input, *graph.initializer)}
    defined.update(name for other in graph.node for name in other.output)
    for name in node.input:
        if not name or name not in defined:
            raise ValueError(f"the graph has no value {name!r}")
    for name in node.output:
        if not name or name in defined or list(node.output).count(name) > 1:
            raise ValueError(f"the name {name!r} is taken: each output needs a new one")
    positions, later = [], set(node.output)
    for position, other in enumerate(graph.node):
        if any(not later.isdisjoint(inner.input) for inner in _all_nodes([other])):
            positions.append(position)
            later.update(other.output)
    if circular := later.intersection(node.input):
        raise ValueError(f"input {min(circular)!r} depends on the node's own output")
    return positions


def _input_types(model: ModelProto, names: Iterable[str]) -> list[ValueInfoProto]:
    """Inferred on a copy without the weights, which may exceed what a protobuf can hold."""
    graph = model.graph
    listed = {value.name for value in graph.input}
    constants = [
        helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        for tensor in graph.initializer
        if tensor.name not in listed
    ]
    small = [t for t in graph.initializer if math.prod(t.dims) <= _LARGEST_SHAPE_DATA]
    inputs = [*graph.input, *constants]
    outline = helper.make_graph(graph.node, "outline", inputs, graph.output, small)
    outline.value_info.extend(graph.value_info)
    inferred = onnx.shape_inference.infer_shapes(
        helper.make_model(outline, opset_imports=model.opset_import, functions=model.functions)
    ).graph
    typed = {
        v.name: v for v in (*inferred.value_info, *inferred.output, *inferred.input) if _dtype(v)
    }
    for name in names:
        if name not in typed:
            raise ValueError(f"the type of {name!r} cannot be inferred: add a value_info for it")
    return [typed[name] for name in names]


def _all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _all_nodes(attribute.g.node)


def _attributes_read(nodes: Iterable[NodeProto]) -> set[str]:
    return {a.ref_attr_name for node in _all_nodes(nodes) for a in node.attribute} - {""}


def _opset(owner: ModelProto | FunctionProto) -> int:
    return next((entry.version for entry in owner.opset_import if entry.domain in _STANDARD), 0)


def _dtype(value: ValueInfoProto) -> int:
    return value.type.tensor_type.elem_type


def _dims(value: ValueInfoProto) -> Dims | None:
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    ]
