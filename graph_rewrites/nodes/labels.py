"""Readable names for fused nodes. They serve the report only: no kernel depends on them.

A run of steps is named for what it computes, not for how it is spelled, by evaluating it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import onnx_ir as ir

from ...ops.spec.program import ANCHOR, Argument, Program, Step, input_name, step_name
from ..graph.dims import rank_of

_LONGEST_SPELLING = 12
_LONGEST_LABEL = 8
_FP32 = int(ir.DataType.FLOAT)
_REDUCTIONS = {"ReduceMax": "max", "ReduceMean": "mean", "ReduceSum": "sum"}

_PRIMITIVES: dict[str, Callable[..., Any]] = {
    "abs": np.abs,
    "add": np.add,
    "div": np.divide,
    "div_fast": np.divide,
    "equal": np.equal,
    "erf": np.vectorize(math.erf),
    "exp": np.exp,
    "exp2": np.exp2,
    "less": np.less,
    "less_equal": np.less_equal,
    "log": np.log,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "sqrt": np.sqrt,
    "sub": np.subtract,
    "where": np.where,
    **dict.fromkeys(("copy", "to_bf16", "to_fp16"), np.asarray),
}

_MAGNITUDES = np.geomspace(0.01, 500, 60)
_POINTS = np.concatenate([-_MAGNITUDES, _MAGNITUDES])

_ACTIVATIONS = (
    ("ReLU", Step("Relu", (ANCHOR,))),
    ("ReLU6", Step("Clip", (ANCHOR, 0.0, 6.0))),
    ("GELU", Step("Gelu", (ANCHOR,))),
    ("quick GELU", Step("Swish", (ANCHOR,), {"alpha": 1.702})),
    ("SiLU", Step("Swish", (ANCHOR,))),
    ("HardSwish", Step("HardSwish", (ANCHOR,))),
    ("HardSigmoid", Step("HardSigmoid", (ANCHOR,), {"alpha": 1 / 6})),
    ("Mish", Step("Mish", (ANCHOR,))),
    ("Softplus", Step("Softplus", (ANCHOR,))),
    ("Sigmoid", Step("Sigmoid", (ANCHOR,))),
)

_LOSSES: dict[str, Callable[[np.ndarray, float], np.ndarray]] = {
    "smooth L1": lambda a, beta: np.where(a < beta, a * a / (2 * beta), a - beta / 2),
    "Huber": lambda a, delta: np.where(a < delta, a * a / 2, delta * (a - delta / 2)),
}
"""Functions of an absolute difference and of one parameter."""


def label(
    anchor_type: str | None, attributes: Mapping[str, Any], inputs: Sequence[ir.Value]
) -> str:
    """Such as "Conv + bias + residual + ReLU"."""
    parameters = {
        input_name(index)
        for index, value in enumerate(inputs)
        if value.is_initializer() or rank_of(value) == 1
    }
    parts = _name_steps(attributes.get("prologue", Program()).steps, parameters, anchored=False)
    if anchor_type:
        parts.append(_REDUCTIONS.get(anchor_type, anchor_type))
    parts += _name_steps(attributes.get("epilogue", Program()).steps, parameters, bool(anchor_type))
    if len(parts) > _LONGEST_LABEL:
        parts[_LONGEST_LABEL - 1 :] = ["..."]
    return " + ".join(parts) or "Cast"


def attention_label(attributes: Mapping[str, Any]) -> str:
    is_masked = bool(attributes.get("scores", Program()).inputs)
    return "causal " * attributes.get("causal", False) + "Attention" + " + mask" * is_masked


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
        for source, run in _unary_runs(result, unnamed):
            if known := _known_function(source, run):
                name, covered = known, list(run)
                if known in _LOSSES and source in unnamed and unnamed[source].op == "Sub":
                    covered.append(source)
        parts.append(name)
        for key in covered:
            del unnamed[key]
    return [part for part in reversed(parts) if part not in ("Cast", "Identity")]


def _visible(steps: Sequence[Step]) -> Iterator[tuple[str, Step]]:
    """Without the steps that change no finite value: widening Casts, and `+ 0 * x`."""
    same: dict[Argument, Argument] = {}
    zeros: set[Argument] = set()
    for index, step in enumerate(steps):
        result, args = step_name(index), tuple(same.get(arg, arg) for arg in step.args)
        if step.op == "Mul" and args[1] == 0:
            zeros.add(result)
        elif (step.op == "Add" and args[1] in zeros) or step.attributes.get("to") == _FP32:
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


def _unary_runs(result: str, steps: dict[str, Step]) -> Iterator[tuple[str, dict[str, Step]]]:
    """Ever longer runs of steps that compute `result` from one value, with that value's name."""
    run: dict[str, Step] = {}
    needed = {result}
    for name in reversed(steps):
        if name in needed:
            run = {name: steps[name], **run}
            needed = needed - {name} | {arg for arg in steps[name].args if isinstance(arg, str)}
            if len(needed) == 1:
                yield next(iter(needed)), run
            if len(run) == _LONGEST_SPELLING:
                return


def _known_function(source: str, run: Mapping[str, Step]) -> str | None:
    names = {source: ANCHOR} | {name: step_name(index) for index, name in enumerate(run)}
    return _identify(
        tuple(
            (
                s.op,
                tuple(names[a] if isinstance(a, str) else a for a in s.args),
                *s.attributes.items(),
            )
            for s in run.values()
        )
    )


@lru_cache(maxsize=1024)
def _identify(spelling: tuple[tuple[Any, ...], ...]) -> str | None:
    steps = [Step(op, args, dict(attributes)) for op, args, *attributes in spelling]
    values = evaluate(steps, _POINTS)
    for name, expected in _activation_values():
        if _agree(values, expected):
            return name
    for parameter in (a for step in steps for a in step.args if isinstance(a, float)):
        if len(steps) > 2 and 0 < parameter < math.inf:
            points = _POINTS * parameter
            values = evaluate(steps, points)
            for name, loss in _LOSSES.items():
                unit = loss(np.array(parameter), parameter)
                if _agree(values / unit, loss(abs(points), parameter) / unit):
                    return name
    return None


@lru_cache(maxsize=1)
def _activation_values() -> list[tuple[str, np.ndarray]]:
    return [(name, evaluate([step], _POINTS)) for name, step in _ACTIVATIONS]


def _agree(values: np.ndarray, expected: np.ndarray) -> bool:
    """Loosely enough for constants rounded to float16, and for both forms of GELU."""
    return bool(np.all(abs(values - expected) <= 1e-3 * (1 + abs(expected))))


def evaluate(steps: Sequence[Step], anchor: np.ndarray) -> np.ndarray:
    """A program that reads only its anchor, in float64 and with no rounding Casts."""
    values = [anchor]
    with np.errstate(all="ignore"):
        for primitive, *args in Program(tuple(steps)).lower(anchored=True):
            if primitive == "constant":
                result = float(args[0])
            else:
                result = _PRIMITIVES[primitive](*(values[number] for number in args))
            values.append(np.asarray(result, np.float64))
    return values[-1]
