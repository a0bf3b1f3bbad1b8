"""Save each custom node's description twice: as its config, and as a body of standard ONNX."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ...ops.spec.node_format import (
    CONFIG_ATTRIBUTE,
    DOMAIN,
    IR_VERSION_WITH_OVERLOADS,
    OPSET_VERSION,
    Config,
    View,
)
from ...ops.spec.program import input_name
from ..graph.builder import Builder
from ..graph.layouts import inverse, is_identity
from ..graph.quantizers import FLOAT8S
from ..graph.scopes import depth_of, is_inner
from ..graph.values import constant_of
from .description import (
    Fusion,
    Fusions,
    Move,
    Operation,
    Source,
    Spelling,
    stored_name,
)
from .movement_bodies import spell_movement
from .stand_in_bodies import spell_out
from .stand_ins import TYPE_ATTRIBUTES


def emit(model: ir.Model, fusions: Fusions) -> None:
    """Nodes that compute the same thing share one overload of their function."""
    model.ir_version = max(model.ir_version, IR_VERSION_WITH_OVERLOADS)
    model.opset_imports.setdefault(DOMAIN, OPSET_VERSION)
    taken = {overload for domain, _, overload in model.functions if domain == DOMAIN}
    fresh = (name for n in itertools.count() if (name := f"body{n}") not in taken)
    overloads: dict[Hashable, str] = {}
    for node, fusion in fusions.items():
        config = _config(node, fusion).to_json()
        node.attributes[CONFIG_ATTRIBUTE] = ir.AttrString(CONFIG_ATTRIBUTE, config)
        types = tuple(_float8_of(value) for value in (*node.inputs, *node.outputs))
        key = node.op_type, config, _fingerprint(fusion), types, (depth := depth_of(node.graph))
        if key not in overloads:
            overloads[key] = next(fresh)
            function = ir.Function(
                DOMAIN,
                node.op_type,
                overloads[key],
                graph=_Body(model.opset_imports[""], depth).write(fusion, types),
                attributes=[ir.Attr(CONFIG_ATTRIBUTE, ir.AttributeType.STRING, None)],
            )
            model.functions[function.identifier()] = function
        node.overload = overloads[key]


def _config(node: ir.Node, fusion: Fusion) -> Config:
    def given(views: Sequence[View | None]) -> dict[int, View]:
        return {i: v for i, v in enumerate(views) if v is not None and not is_identity(v)}

    inputs = node.inputs if is_inner(node.graph) else ()
    constants = tuple(i for i, value in enumerate(inputs) if constant_of(value) is not None)
    views = given(fusion.input_views), given(fusion.output_views)
    return Config(fusion.attributes, *views, constants)


def _fingerprint(fusion: Fusion) -> Hashable:
    """What a body holds that its config does not, such as the types of its constants."""
    if not isinstance(fusion.body, list):
        return fusion.body
    return tuple(
        operation.dtype
        if isinstance(operation, Move)
        else (
            operation.op_type,
            *((a.dtype, a.tobytes()) if isinstance(a, np.ndarray) else a for a in operation.args),
            *((attribute.name, repr(attribute.value)) for attribute in operation.attributes),
        )
        for operation in fusion.body
    )


def _float8_of(value: ir.Value | None) -> ir.DataType | None:
    return value.dtype if value and value.dtype in FLOAT8S else None


def _moves_batch_axis(value: ir.Value | None) -> bool:
    """ONNX Runtime crashes while it optimises such a Transpose, a Cast and a MatMul.

    On the CPU it adds that Cast to fp16 by itself. A Sum of one term keeps them apart.
    """
    node = value.producer() if value else None
    if node and node.op_type == "Cast":
        return _moves_batch_axis(node.inputs[0])
    perm = node.attributes.get_ints("perm", ()) if node else ()
    return len(perm) > 2 and perm[0] == 1


class _Body(Builder):
    def __init__(self, opset: int, depth: int) -> None:
        super().__init__(opset, depth)
        self.values: dict[str, ir.Value] = {}
        self.unseen: dict[str, tuple[ir.Value, View, ir.DataType | None]] = {}

    def write(self, fusion: Fusion, float8s: Sequence[ir.DataType | None]) -> ir.Graph:
        """`float8s` has the type of each input and output that is an 8-bit float."""
        inputs = [ir.Value(name=stored_name(i)) for i in range(len(fusion.input_views))]
        for index, (value, view) in enumerate(zip(inputs, fusion.input_views, strict=True)):
            self.values[stored_name(index)] = value
            self.unseen[input_name(index)] = value, view or (), float8s[index]
        if isinstance(fusion.body, list):
            for operation in fusion.body:
                self.values[operation.result] = self.run(operation)
            results = [self.values[name] for name in fusion.results]
        else:
            results = self.spell(fusion.body, [self.see(*each) for each in self.unseen.values()])
        places = zip(results, fusion.output_views, float8s[len(inputs) :], strict=True)
        outputs = [self.store(result, view or (), float8) for result, view, float8 in places]
        return ir.Graph(inputs, outputs, nodes=self.nodes, opset_imports={"": self.opset})

    def __call__(self, op_type: str, /, *inputs: Any, **keywords: Any) -> ir.Value:
        if op_type == "MatMul":
            inputs = tuple(self.Sum(x) if _moves_batch_axis(x) else x for x in inputs)
        return super().__call__(op_type, *inputs, **keywords)

    def run(self, operation: Operation | Move) -> ir.Value:
        if isinstance(operation, Move):
            return spell_movement(self, operation.step, operation.dtype.numpy(), self.named)
        args = [self.read(arg) for arg in operation.args]
        if not isinstance(operation.op_type, str):
            first, *further = self.spell(operation.op_type, list(filter(None, args)))
            self.values.update(zip(operation.further, further, strict=True))
            return first
        attributes = {attribute.name: attribute for attribute in operation.attributes}
        if attributes.keys() >= set(TYPE_ATTRIBUTES):
            plain = {name: attribute.value for name, attribute in attributes.items()}
            return spell_out(self, operation.op_type, args[0], **plain)
        return self(operation.op_type, *args, **attributes)

    def spell(self, spelling: Spelling, inputs: Sequence[ir.Value]) -> list[ir.Value]:
        results = spelling.write(self, *inputs)
        return [results] if isinstance(results, ir.Value) else list(results)

    def read(self, source: Source) -> ir.Value | None:
        return self.named(source) if isinstance(source, str) else self.value(source)

    def named(self, name: str) -> ir.Value:
        if name not in self.values:
            self.values[name] = self.see(*self.unseen[name])
        return self.values[name]

    def see(self, value: ir.Value, view: View, float8: ir.DataType | None = None) -> ir.Value:
        if float8 and not is_identity(view):
            return self.in_fp32(self.see, value, view, float8)
        value = self.transpose(value, [axis for axis in view if axis is not None])
        return self.on_unit_axes("Unsqueeze", value, view)

    def store(self, value: ir.Value, view: View, float8: ir.DataType | None = None) -> ir.Value:
        if float8 and not is_identity(view):
            return self.in_fp32(self.store, value, view, float8)
        value = self.on_unit_axes("Squeeze", value, view)
        return self.transpose(value, inverse([axis for axis in view if axis is not None]))

    def in_fp32(
        self, move: Callable[..., ir.Value], value: ir.Value, view: View, float8: ir.DataType
    ) -> ir.Value:
        """Transpose takes no 8-bit floats before opset 21."""
        return self.Cast(move(self.Cast(value, to=ir.DataType.FLOAT), view), to=float8, saturate=0)

    def transpose(self, value: ir.Value, perm: Sequence[int]) -> ir.Value:
        return value if is_identity(tuple(perm)) else self.Transpose(value, perm=perm)

    def on_unit_axes(self, op_type: str, value: ir.Value, view: View) -> ir.Value:
        axes = [index for index, axis in enumerate(view) if axis is None]
        return self(op_type, value, axes=axes) if axes else value
