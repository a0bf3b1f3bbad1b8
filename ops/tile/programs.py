"""Binds an op's prologues and epilogue to the tensors that they read and write."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from ..maps.evaluation import Evaluation, Lowered
from ..maps.gates import gated
from ..maps.mapped import Mapped, Source, is_computed
from ..planning.plan import Plan
from ..planning.sizes import identity
from ..planning.tensor import FLOATS, Buffer, Role, Shape, Tensor, require_dtype
from ..spec.code import NO_CODE
from ..spec.formulas import COARSE
from ..spec.program import ANCHOR, NO_STEPS, Program
from ..spec.typed_steps import TYPE
from .dynamic_quantization import dynamic_quantize
from .elementwise import bind, computed, launch_elementwise
from .epilogue import Result


def _prologue(
    prologues: Sequence[Program], inputs: Sequence[Tensor], index: int
) -> Evaluation | None:
    if index >= len(prologues) or not prologues[index]:
        if index >= len(inputs):
            raise ValueError(f"the op needs input {index}")
        return None
    evaluation = Evaluation(prologues[index], inputs)
    if len(evaluation.results) > 1:
        raise ValueError(f"prologue {index} has several results")
    return evaluation


def loaded(prologues: Sequence[Program], inputs: Sequence[Tensor], index: int) -> Source:
    """An anchor's operand: the result of its prologue, or else the input at its index."""
    evaluation = _prologue(prologues, inputs, index)
    return evaluation[evaluation.results[0]] if evaluation else inputs[index]


def prologue_of(prologues: Sequence[Program], inputs: Sequence[Tensor], index: int = 0) -> Lowered:
    """The same in floats, for a kernel that runs the code on operands which it loads by itself."""
    evaluation = _prologue(prologues, inputs, index)
    lowered = (
        evaluation.lowered(evaluation.results) if evaluation else Lowered(NO_CODE, (inputs[index],))
    )
    if not lowered.operands:
        raise ValueError(f"prologue {index} reads no input")
    if not lowered.code.instructions:
        require_dtype("the input", lowered.operands[0], FLOATS)
    return lowered


def in_memory(
    plan: Plan, source: Source, order: Sequence[int] | None = None, dtype: np.dtype | None = None
) -> Tensor:
    """For a kernel that needs strides. A mapped tensor is copied, with its axes in `order`."""
    if isinstance(source, Tensor):
        return source
    order = range(source.ndim) if order is None else order
    dtype = dtype if dtype is not None and source.is_computed else source.dtype
    return computed(plan, NO_CODE, [source], order, dtype)


@contextmanager
def fused_epilogue(
    plan: Plan,
    shape: Shape,
    epilogue: Program = NO_STEPS,
    dtype: np.dtype | None = None,
    gated_axis: int | None = None,
) -> Iterator[Result]:
    """Declare an anchor's outputs and yield where its result, of `shape`, is to go.

    The anchor's kernel cannot run an epilogue that reads an element of the result twice, as when an
    operand broadcasts it. The result then goes to scratch memory, and a launch follows. A kernel
    that can run a gate names the axis of its columns.
    """
    evaluation = after_anchor(plan, epilogue, shape, dtype)
    with (
        outputs_of(plan, evaluation, None if epilogue else dtype) as outputs,
        epilogue_into(plan, evaluation, outputs, gated_axis) as result,
    ):
        yield result


@contextmanager
def outputs_of(
    plan: Plan, evaluation: Evaluation, dtype: np.dtype | None = None
) -> Iterator[list[Tensor]]:
    """Declare an epilogue's results. Once they are written, one of them may be quantised."""
    outputs = [plan.output(evaluation[name].shape, dtype) for name in evaluation.results]
    yield outputs
    if (index := evaluation.program.quantized_result) is not None:
        dynamic_quantize(plan, outputs[index])


def after_anchor(
    plan: Plan, program: Program, shape: Shape, dtype: np.dtype | None = None
) -> Evaluation:
    """The values of a program whose anchor is not stored."""
    held = np.dtype(np.int32 if dtype == np.int32 else np.float32)
    if [each.dtype in FLOATS[:2] for each in plan.expected] == [True]:
        program = _with_coarse_ending(program)
    return Evaluation(program, plan.inputs, Tensor.contiguous(Buffer(Role.SCRATCH), held, shape))


def _with_coarse_ending(program: Program) -> Program:
    """For a result of 16 bits. A GELU needs fewer digits if only moves and products follow it."""
    steps = list(program.steps)
    for index, step in reversed(list(enumerate(steps))):
        if step.op == "Gelu" and TYPE not in step.attributes:
            steps[index] = replace(step, attributes={**step.attributes, COARSE: 1})
        elif step.is_elementwise and step.op != "Mul":
            break
    return Program(tuple(steps))


@contextmanager
def epilogue_into(
    plan: Plan, evaluation: Evaluation, outputs: Sequence[Tensor], gated_axis: int | None = None
) -> Iterator[Result]:
    """As `fused_epilogue`, for tensors that the planner has."""
    if result := _in_registers(evaluation, outputs):
        yield result
    elif gated_axis is not None and (found := gated(evaluation, outputs, gated_axis)):
        yield replace(bind(found.outputs, *found.lowered), gate=found.gate)
    else:
        unfinished = plan.scratch(evaluation[ANCHOR].shape, evaluation[ANCHOR].dtype)
        yield Result(unfinished)
        launch_program(plan, Evaluation(evaluation.program, plan.inputs, unfinished), outputs)


def _in_registers(evaluation: Evaluation, outputs: Sequence[Tensor]) -> Result | None:
    if (lowered := evaluation.lowered_after_anchor()) is None:
        return None
    targets = []
    for name, output in zip(evaluation.results, outputs, strict=True):
        target = frame.as_anchor(output) if (frame := evaluation.frames[name]) else None
        if target is None or (isinstance(target, Mapped) and not target.is_writable):
            return None
        targets.append(target)
    return bind(targets, *lowered)


def launch_program(
    plan: Plan, evaluation: Evaluation, outputs: Sequence[Tensor], *, tuned: bool = False
) -> None:
    """One launch for all results. Those that are stored alike share their loads."""
    alike: dict[Hashable, list[tuple[str, Tensor]]] = {}
    for name, output in zip(evaluation.results, outputs, strict=True):
        if output.dtype == np.float64 and is_computed(evaluation[name]):
            raise ValueError("a program computes in float32, so its output cannot be float64")
        layout = (*map(identity, output.shape), output.memory_order)
        alike.setdefault(layout, []).append((name, output))
    jobs = (zip(*pairs, strict=True) for pairs in alike.values())
    results = (bind(targets, *evaluation.lowered(names)) for names, targets in jobs)
    launch_elementwise(plan, *results, tuned=tuned)
