"""Recognise arithmetic that is done for the sake of its rounding, and that fusion would change.

`(x + 1536) - 1536` rounds an fp16 number to an integer, but a fused node computes both steps in
fp32. In fp32 the trick survives fusion, except right after a product: Triton may start the sum from
the constant, and then every term is rounded.

What a step rounds away shows only if later steps undo it. So its constants are followed through
its elementwise readers, element by element.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...ops.spec.formulas import FORMULAS
from ..graph.values import (
    HALVES,
    RESHAPES,
    WEIGHTED,
    given_inputs,
    input_of,
    is_op,
    producer_of,
    standard_op,
)

_LEAST_SHIFT, _LEAST_FACTOR = 8, 1024
"""Smaller constants cost an ordinary number no more than a few bits."""

_SURE_SHIFT = 2**12
"""Masks are negative, and no other use is known for adding so much."""

_MAX_READERS = 16
_MOVES = (*RESHAPES, "Transpose")
_ONE, _ZERO = np.ones(()), np.zeros(())
_FED = np.array(-1e30)
"""Stands for an input of the graph. Only the same input can undo it."""


class _Effect(NamedTuple):
    """Some steps take x to about `gain * x + shift`."""

    gain: np.ndarray = _ONE
    shift: np.ndarray = _ZERO
    peak: np.ndarray = _ZERO
    """The size of the largest shift on the way, in the units of the last."""
    is_moved: bool = False
    """Whether elements have changed places, so that only the largest can be compared."""

    def scaled(self, factor: np.ndarray) -> _Effect:
        gain, shift, peak = self.gain * factor, self.shift * factor, self.peak * abs(factor)
        return _Effect(gain, shift, peak, self.is_moved)

    def shifted(self, term: np.ndarray) -> _Effect:
        shift = self.shift + term
        return _Effect(self.gain, shift, np.maximum(self.peak, abs(shift)), self.is_moved)

    def moved(self) -> _Effect:
        return _Effect(_largest(self.gain), _largest(self.shift), _largest(self.peak), True)


def rounds_on_purpose(node: ir.Node) -> bool:
    """Whether a node applies a large constant, which as a rule a later one undoes."""
    is_half = node.outputs[0].dtype in HALVES
    with np.errstate(all="ignore"):
        if is_op(node, "Add", "Sub", "Sum", *WEIGHTED) and (is_half or _adds_to_product(node)):
            terms = node.inputs[2:] if is_op(node, *WEIGHTED) else node.inputs
            fed = [value for value in terms if value and value.is_graph_input()]
            return any(_shift_is_undone(node, value) for value in (None, *fed))
        return is_half and is_op(node, "Div", "Mul") and _factor_is_undone(node)


def _shift_is_undone(node: ir.Node, fed: ir.Value | None) -> bool:
    first = _after(node, _Effect(), None, fed)
    if not (first.peak >= _LEAST_SHIFT).any():
        return False
    if fed is None and (first.shift >= _SURE_SHIFT).mean() > 0.5:
        return True
    return any(
        ((later.peak >= _LEAST_SHIFT * abs(later.gain)) & (abs(later.shift) < later.peak / 8)).any()
        for later in _effects(node, first, fed)
    )


def _factor_is_undone(node: ir.Node) -> bool:
    first = _after(node, _Effect(), None, None)
    is_extreme = np.maximum(abs(first.gain), 1 / abs(first.gain)) >= _LEAST_FACTOR
    if not is_extreme.any():
        return False
    extremes = _Effect(np.where(is_extreme, first.gain, 0))
    return any((abs(np.log2(abs(e.gain))) < 1).any() for e in _effects(node, extremes, None))


def _adds_to_product(node: ir.Node) -> bool:
    for value in given_inputs(node):
        while move := producer_of(value, *_MOVES, "Cast"):
            value = given_inputs(move)[0]
        if producer_of(value, *WEIGHTED):
            return True
    return is_op(node, *WEIGHTED)


def _effects(node: ir.Node, first: _Effect, fed: ir.Value | None) -> Iterator[_Effect]:
    """The effect up to this node, and up to each of the nearest steps that depend on it."""
    reached = [(node.outputs[0], first)]
    for value, effect in reached:
        yield effect
        for reader in value.consumers():
            is_followed = standard_op(reader) in FORMULAS or is_op(reader, *_MOVES)
            if is_followed and len(reached) <= _MAX_READERS:
                reached.append((reader.outputs[0], _after(reader, effect, value, fed)))


def _after(node: ir.Node, effect: _Effect, value: ir.Value | None, fed: ir.Value | None) -> _Effect:
    """Extend the effect that led to `value`. A clamp, or any such step, lets some values pass."""
    if is_op(node, *WEIGHTED):
        bias = _number(input_of(node, 2), fed)
        if bias is not None and node.op_type != "Gemm":
            bias = bias.reshape(-1, *[1] * (len(node.outputs[0].shape or ()) - 2))
        return effect if bias is None else effect.shifted(bias)
    if is_op(node, *_MOVES):
        return effect.moved()
    if is_op(node, "Abs"):
        return effect.scaled(np.where(effect.shift < 0, -1, 1))
    if is_op(node, "Neg") or (is_op(node, "Sub") and value and input_of(node, 1) is value):
        effect = effect.scaled(-_ONE)
    for index, operand in enumerate(node.inputs):
        if is_op(node, "Add", "Div", "Mul", "Sub", "Sum"):
            effect = _with_operand(node.op_type, index, _number(operand, fed), effect)
    return effect


def _with_operand(op_type: str, index: int, number: np.ndarray | None, effect: _Effect) -> _Effect:
    if number is None:
        return effect
    try:
        np.broadcast_shapes(number.shape, effect.gain.shape, effect.shift.shape)
    except ValueError:
        effect = effect.moved()
    number = _largest(number) if effect.is_moved else number
    if op_type == "Mul":
        return effect.scaled(number)
    if op_type == "Div":
        return effect.scaled(1 / number) if index else effect
    return effect.shifted(-number if op_type == "Sub" and index else number)


def _number(value: ir.Value | None, fed: ir.Value | None) -> np.ndarray | None:
    if value is not None and value is fed:
        return _FED
    array = value.const_value.numpy() if value and value.const_value is not None else None
    if array is None or not array.size or array.dtype.kind in "OSUc":
        return None
    return array.astype(np.float64)


def _largest(array: np.ndarray) -> np.ndarray:
    return np.asarray(array.flat[abs(array).argmax()])
