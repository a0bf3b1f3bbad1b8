"""Readable names for fused nodes. They serve the report only: no kernel depends on them.

A step goes by the name of its op, unless it ends one of the usual spellings of an activation.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from ...ops.spec.formulas import COARSE, FORMULAS
from ...ops.spec.program import RETURN, Argument, Program, Step, input_name, step_name
from ...ops.spec.typed_steps import TYPE
from ..graph.dims import rank_of
from ..graph.quantized import DEQUANTIZE
from .movements import VIEWS

_UNSEEN = ("Cast", "DequantizeLinear", "Identity", RETURN, *VIEWS)
_LONGEST_SPELLING = 4
_LONGEST_LABEL = 8
_LARGEST_FP16 = 65504
_NORMS = {"standard": "LayerNormalization", "rms": "RMSNormalization"}
_REDUCTIONS = {"ReduceMax": "max", "ReduceMean": "mean", "ReduceMin": "min", "ReduceSum": "sum"}

_SPELLINGS = {
    "GELU": ("Gelu(x, none)", "Gelu(x, tanh)"),
    "quick GELU": ("Swish(x, 1.7)", "Mul(Sigmoid(Mul(1.7, x)), x)"),
    "HardSigmoid": ("Div(Clip(Add(3, x), 0, 6), 6)", "Mul(0.167, Clip(Add(3, x), 0, 6))"),
    "HardSwish": (
        "Mul(HardSigmoid(x, 0.167, 0.5), x)",
        "Mul(Div(Clip(Add(3, x), 0, 6), 6), x)",
        "Div(Mul(Clip(Add(3, x), 0, 6), x), 6)",
        "Mul(Mul(0.167, Clip(Add(3, x), 0, 6)), x)",
        "Mul(0.167, Mul(Clip(Add(3, x), 0, 6), x))",
    ),
    "Mish": ("Mul(Tanh(Softplus(x)), x)",),
    "ReLU": ("Relu(x)", "Max(0, x)", "Clip(x, 0, inf)"),
    "ReLU6": ("Clip(x, 0, 6)", "Min(6, Relu(x))", "Min(6, Max(0, x))"),
    "SiLU": ("Swish(x, 1)", "Mul(Sigmoid(x), x)"),
    "Softplus": ("Where(Greater(x, 20), x, Softplus(x))",),
}
"""As `_spell` writes them. A spelled-out GELU is already one step."""
_ACTIVATIONS = {text: name for name, texts in _SPELLINGS.items() for text in texts}


def label(
    anchor_type: str | None, attributes: Mapping[str, Any], inputs: Sequence[ir.Value]
) -> str:
    """Such as "Conv + bias + residual + ReLU"."""
    parameters = {
        input_name(index)
        for index, value in enumerate(inputs)
        if value.is_initializer() or rank_of(value) in (0, 1)
    }
    prologues, epilogue = attributes.get("prologues", ()), attributes.get("epilogue", Program())
    weights = [each for each in prologues[1:] if each and each.steps[0].op == DEQUANTIZE]
    others = (each for each in prologues if each not in weights)
    parts = [name for each in others for name in _name_steps(each.steps, parameters, False)]
    if "cache" in attributes and parts:  # Two rotations would leave no room for the rest.
        parts = ["..."]
    if norm := attributes.get("norm"):
        affine = attributes.get("affine", Program())
        parts += [_NORMS[norm], *_name_steps(affine.steps, parameters, True)]
    if anchor_type:
        widths = (_width_of(each.steps[0]) for each in weights)
        parts.append(" ".join((*widths, _anchor_name(anchor_type, attributes))))
    parts += _name_steps(epilogue.steps, parameters, bool(anchor_type))
    if len(parts) > _LONGEST_LABEL:
        parts[_LONGEST_LABEL - 1 :] = ["..."]
    return " + ".join(parts or dict.fromkeys(step.op for step in epilogue.named_steps.values()))


def _anchor_name(op_type: str, attributes: Mapping[str, Any]) -> str:
    if op_type == "LayerNormalization" and "groups" in attributes:
        return "GroupNormalization"
    if op_type == "LayerNormalization" and attributes.get("axes", [])[:2] == [2, 3]:
        return "InstanceNormalization"
    return _REDUCTIONS.get(op_type, op_type)


def _width_of(dequantizer: Step) -> str:
    return f"{dequantizer.attributes['bits']}-bit"


def attention_label(attributes: Mapping[str, Any]) -> str:
    is_masked = bool(attributes.get("scores", Program()).inputs)
    name = "causal " * attributes.get("causal", False) + "Attention"
    return name + " + cache" * ("cache" in attributes) + " + mask" * is_masked


def _name_steps(steps: Sequence[Step], parameters: set[str], anchored: bool) -> list[str]:
    unnamed, parameters = {}, set(parameters)
    for result, step in _visible(steps):
        if anchored and parameters.issuperset(a for a in step.args if isinstance(a, str)):
            parameters.add(result)
        else:
            unnamed[result] = step
    parts = []
    while unnamed:
        result, step = next(reversed(unnamed.items()))
        name, covered = _plain_name(step, parameters, anchored), [result]
        for run in _unary_runs(result, unnamed):
            if known := _ACTIVATIONS.get(_spell(result, run)):
                name, covered = known, list(run)
        if step.op == DEQUANTIZE:  # Of rows that were looked up in each of its tensors.
            name = f"{_width_of(step)} Gather"
            covered += {arg for arg in step.names if arg in unnamed}
        parts.append(name)
        for key in covered:
            del unnamed[key]
    return parts[::-1]


def _visible(steps: Sequence[Step]) -> Iterator[tuple[str, Step]]:
    """Without the steps that a reader does not count: Casts, views, and `+ 0 * x`."""
    same: dict[Argument, Argument] = {}
    zeros: set[Argument] = set()
    for index, step in enumerate(steps):
        result, args = step_name(index), tuple(same.get(arg, arg) for arg in step.args)
        if step.op == "Mul" and args[1] == 0:
            zeros.add(result)
        elif (step.op == "Add" and args[1] in zeros) or step.op in _UNSEEN:
            same[result] = args[0]
        else:
            yield result, Step(step.op, args, step.attributes)


def _plain_name(step: Step, parameters: set[str], anchored: bool) -> str:
    names = [arg for arg in step.args if isinstance(arg, str)]
    has_parameter = len(names) < len(step.args) or not parameters.isdisjoint(names)
    has_operand = anchored and any(name.startswith("input") for name in names)
    if step.op in ("Add", "Sum") and (has_parameter or has_operand):
        return "bias" if has_parameter else "residual"
    return "scale" if step.op == "Mul" and has_parameter else step.op


def _unary_runs(result: str, steps: dict[str, Step]) -> Iterator[dict[str, Step]]:
    """Ever longer runs of steps that compute `result` from one value."""
    run: dict[str, Step] = {}
    needed = {result}
    for name in reversed(steps):
        if name in needed:
            run = {name: steps[name], **run}
            needed = needed - {name} | {arg for arg in steps[name].args if isinstance(arg, str)}
            if len(needed) == 1:
                yield run
            if len(run) == _LONGEST_SPELLING:
                return


def _spell(arg: Argument, run: Mapping[str, Step]) -> str:
    """A formula of x, with sorted factors and terms, and three digits as in float16."""
    if not isinstance(arg, str):
        return f"{arg:.3g}" if arg < _LARGEST_FP16 else "inf"
    if (step := run.get(arg)) is None or step.op not in FORMULAS:
        return step.op if step else "x"
    args = [_spell(each, run) for each in step.args[:4]]  # Four already match nothing.
    if step.op in ("Add", "Max", "Min", "Mul"):
        args.sort()
    attributes = {**(FORMULAS[step.op].__kwdefaults__ or {}), **step.attributes}
    attributes = {name: each for name, each in attributes.items() if name not in (TYPE, COARSE)}
    args += [each if isinstance(each, str) else f"{each:.3g}" for each in attributes.values()]
    return f"{step.op}({', '.join(args)})"
