"""Describe a group as a custom node: its inputs, its programs and its body."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from ...ops.kernels.rowwise import ELEMENTWISE
from ...ops.spec.program import NO_STEPS, RETURN, Program, Size, Step, input_name, step_name
from ..graph.dims import dims_of
from ..grouping.dataflow import Dataflow
from ..grouping.groups import Group, Norm
from ..nodes.description import Fusion, Move, Operand, Operation
from ..nodes.elementwise import translate
from ..shapes.size_formulas import Measure


def describe(group: Group, flow: Dataflow) -> tuple[list[ir.Value], Fusion]:
    anchor = group.anchor
    operands = list(anchor.operands) if anchor else []
    attributes = dict(anchor.attributes) if anchor else {}
    body: list[Operation | Move] = []
    prologues = [NO_STEPS] * (max(group.prologues, default=-1) + 1)
    for index, members in group.prologues.items():
        writer = _Writer(flow, operands, body, members, vacant=[index])
        view, name = operands[index].view, writer.name_of(group.operand(index))
        if view is not None:
            writer.move(Step("Transpose", (name,), {"perm": view}), group.operand(index))
        # From here on, the body knows the operand by the name of the input whose place it has.
        body[-1] = replace(body[-1], result=input_name(index))
        prologues[index] = Program(tuple(writer.steps))
    if group.norm:
        rows, norm_attributes = _describe_norm(group.norm, flow, operands, body)
        prologues[:1] = [rows] if rows or prologues else []
        attributes |= norm_attributes
    if group.narrowing:
        if 0 not in group.prologues:
            operands[0] = Operand(group.operand(0))
        body.append(translate(group.narrowing, input_name(0), lambda _: input_name(0))[0])

    writer = _Writer(flow, operands, body, group.epilogue)
    presents = [f"present{index}" for index in range(len(group.presents))]
    if anchor and group.root:
        body += [*anchor.earlier.values(), anchor.operation(group.root, presents)]
        writer.steps += anchor.steps
        writer.names[group.root.outputs[0]] = anchor.result
    results = [writer.name_of(value) for value in group.results]
    if len(results) > 1:
        writer.steps.append(Step(RETURN, tuple(results)))
    results += presents
    programs = {"prologues": prologues, "epilogue": Program(tuple(writer.steps))}
    attributes |= {name: program for name, program in programs.items() if program}
    views = [operand.view for operand in operands]
    op = anchor.op if anchor else ELEMENTWISE
    fusion = Fusion(op, attributes, body, views, [None] * len(results), results)
    return [operand.value for operand in operands], fusion


def _describe_norm(
    norm: Norm, flow: Dataflow, operands: list[Operand], body: list[Operation | Move]
) -> tuple[Program, dict[str, Any]]:
    """A product's first prologue, and the attributes that normalise what it gives."""
    group, anchor = norm.group, norm.group.anchor
    assert anchor is not None and group.root is not None
    rows = _Writer(flow, operands, body, {*group.prologues.get(0, ()), *norm.views}, vacant=[0])
    x = rows.name_of(group.operand(0))
    for view in norm.views:
        rows.names[flow.sources[view][0]] = x
        x = rows.name_of(view)

    affine = _Writer(flow, operands, body, group.epilogue)
    inputs = [x, *(affine.new_input(operand.value) for operand in anchor.operands[1:])]
    names: dict[Any, str] = {input_name(index): name for index, name in enumerate(inputs)}
    last = len(dims_of([group.spine[0], *norm.views][-1]) or ()) - 1
    axes = {"axis": ir.AttrInt64("axis", last), "axes": ir.AttrInt64s("axes", [last])}
    given = tuple(axes.get(name, each) for name, each in group.root.attributes.items())
    body.append(Operation(anchor.result, group.root.op_type, tuple(inputs), given))
    affine.steps += [replace(s, args=tuple(names.get(a, a) for a in s.args)) for s in anchor.steps]
    affine.names[group.spine[0]] = anchor.result
    for view in norm.views:
        affine.names[view] = affine.name_of(flow.sources[view][0])
    affine.name_of(group.results[0])
    body[-1] = replace(body[-1], result=input_name(0))

    kind = "standard" if anchor.attributes.get("centred", True) else "rms"
    attributes = {"norm": kind, "epsilon": anchor.attributes["epsilon"]}
    if affine.steps:
        attributes["affine"] = Program(tuple(affine.steps))
    return Program(tuple(rows.steps)), attributes


class _Writer:
    """Writes one program, and adds to its node's inputs and body as it goes."""

    def __init__(
        self,
        flow: Dataflow,
        operands: list[Operand],
        body: list[Operation | Move],
        members: Container[ir.Value],
        vacant: Iterable[int] = (),
    ) -> None:
        """The values that it reads fill the `vacant` inputs first, and then new ones."""
        self.flow, self.operands, self.body, self.members = flow, operands, body, members
        self.positions = itertools.chain(vacant, itertools.count(len(operands)))
        self.steps: list[Step] = []
        self.names: dict[ir.Value, str] = {}

    def name_of(self, value: ir.Value) -> str:
        if value not in self.names:
            self.names[value] = (
                self._step(value) if value in self.members else self.new_input(value)
            )
        return self.names[value]

    def move(self, step: Step, result: ir.Value) -> str:
        assert result.dtype is not None
        name = step_name(len(self.steps))
        self.steps.append(step)
        self.body.append(Move(name, step, result.dtype))
        return name

    def new_input(self, value: ir.Value) -> str:
        position = next(self.positions)
        self.operands[position : position + 1] = [Operand(value)]
        return input_name(position)

    def _step(self, value: ir.Value) -> str:
        args = tuple(map(self.name_of, self.flow.sources[value]))
        if movement := self.flow.movements.get(value):
            attributes = {name: self._sized(each) for name, each in movement.attributes.items()}
            return self.move(Step(movement.op, args, attributes), value)
        node = value.producer()
        assert node is not None
        operation, step = translate(node, step_name(len(self.steps)), self.name_of)
        self.steps.append(step)
        self.body.append(operation)
        return operation.result

    def _sized(self, formula: Any) -> Any:
        """A size is taken from a value of the program, or else from an input added for it alone."""
        if isinstance(formula, tuple | list):
            return tuple(map(self._sized, formula))
        if isinstance(formula, Size):
            return Size(formula.op, self._sized(formula.args))
        if not isinstance(formula, Measure):
            return formula
        for value, name in self.names.items():
            if formula.dim in (dims := dims_of(value) or ()):
                return Size("Dim", (name, dims.index(formula.dim)))
        self.names[formula.value] = self.new_input(formula.value)
        return Size("Dim", (self.names[formula.value], formula.axis))
