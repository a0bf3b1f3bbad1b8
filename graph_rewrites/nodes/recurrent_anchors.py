"""LSTM and GRU as anchors: which ones have a kernel, and their bodies.

The anchor is a stand-in that `composites/recurrences.py` has made. Its first input is already
multiplied by W, and its one result holds Y and the last states, one after the other.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ...ops.kernels.recurrent import GATES, MAX_HIDDEN_SIZE, RECURRENCE
from ...ops.spec.program import input_name
from ..graph.builder import Builder
from ..graph.dims import dims_of, rank_of, static
from ..graph.values import attribute_of, given_inputs, input_of
from ..report import Refusal, require
from ..runtime.recurrent_biases import depending_on
from .anchor import Anchor
from .description import Operand
from .stand_ins import is_stand_in

OPTIONAL_INPUTS = ("bias", "sequence_lens", "initial_h", "initial_c")
"""Those of a stand-in, after the projections and R."""

_FP32 = ir.DataType.FLOAT
_LARGEST = float(np.finfo(np.float32).max)
_ACTIVATIONS = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"]}
_DIRECTIONS = {"forward": 1, "reverse": 1, "bidirectional": 2}


def recurrence(node: ir.Node) -> Anchor:
    if not is_stand_in(node):
        raise Refusal(node.meta.get("refusal", "it could not be split from its projection"))
    inputs = given_inputs(node)
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    present = [name for i, name in enumerate(OPTIONAL_INPUTS, 2) if input_of(node, i)]
    attributes |= {name: index for index, name in enumerate(present, 2)}
    body = _Body(
        node.op_type,
        attributes["direction"],
        attributes.get("linear_before_reset", 0),
        attributes["results"],
        tuple(present),
        int((dims_of(inputs[1]) or ())[-1]),
        inputs[1].dtype,
    )
    args = [input_name(index) for index in range(len(inputs))]
    return Anchor(RECURRENCE, [*map(Operand, inputs)], attributes, [*args], spelling=body)


def checked_sizes(node: ir.Node) -> tuple[int, int, int]:
    """The directions, gates and hidden size of a standard node that has a kernel."""
    x, w, r, b = (input_of(node, index) for index in range(4))
    if x is None or w is None or r is None or x.dtype is None:
        raise Refusal("an input is missing, or its element type is unknown")
    require(x.dtype in (_FP32, ir.DataType.FLOAT16), f"there is no kernel for {x.dtype.numpy()}")
    directions = _DIRECTIONS.get(attribute_of(node, "direction", "forward"), 0)
    usual = _ACTIVATIONS[node.op_type] * directions
    activations = [name.lower() for name in attribute_of(node, "activations", usual)]
    require(activations == usual, "there is no kernel for its activations")
    require("clip" not in node.attributes, "there is no kernel for attribute 'clip'")
    require(not attribute_of(node, "input_forget"), "there is no kernel for 'input_forget'")
    require(input_of(node, 7) is None, "there is no kernel for peepholes")

    gates, size = GATES[node.op_type.lower()], attribute_of(node, "hidden_size", 0)
    width, depth = gates * size, (static(dims_of(w) or ()) or [0])[-1]
    require(
        min(directions, size, depth) > 0
        and rank_of(x) in (None, 3)
        and dims_of(w) == (directions, width, depth)
        and dims_of(r) == (directions, width, size)
        and (b is None or dims_of(b) == (directions, 2 * width)),
        "the shapes of its weights are unknown, or do not fit its attributes",
    )
    features = (dims_of(x) or [depth])[-1]  # A branch that never runs may get this wrong.
    require(isinstance(features, str) or features == depth, "its input does not fit its weights")
    require(size <= MAX_HIDDEN_SIZE, f"its hidden size is above {MAX_HIDDEN_SIZE}")
    return directions, gates, size


@dataclass(frozen=True)
class _Body:
    """A standard node for each direction, in fp32, whose W is the identity."""

    op_type: str
    direction: str
    linear_before_reset: int
    results: str
    present: tuple[str, ...]
    size: int
    dtype: ir.DataType | None

    def write(self, op: Builder, *inputs: ir.Value) -> ir.Value:
        x, r, *others = inputs
        given = dict(zip(self.present, others, strict=True))
        lengths = given.pop("sequence_lens", None)
        r, given = op.Cast(r, to=_FP32), {name: op.Cast(v, to=_FP32) for name, v in given.items()}
        width = GATES[self.op_type.lower()] * self.size
        w = op.Unsqueeze(op.EyeLike(op.ConstantOfShape([width, width])), axes=[0])
        if "bias" in given:
            w = depending_on(op, w, [1, width, width], given["bias"])
        x = op.Clip(x, min=-_LARGEST, max=_LARGEST)  # The zeros in W would make NaN of infinity.
        ways = ["forward", "reverse"] if self.direction == "bidirectional" else [self.direction]
        options = {"linear_before_reset": 1} if self.linear_before_reset else {}

        def part(value: ir.Value, axis: int, index: int, length: int = 1) -> ir.Value:
            start = index * length
            return op.Slice(value, starts=[start], ends=[start + length], axes=[axis])

        parts = []
        for index, way in enumerate(ways):
            own = {name: part(value, 0, index) for name, value in given.items()}
            if bias := own.pop("bias", None):
                zeros = op.ConstantOfShape([1, 2 * width - self.size])
                own["B"] = op.Concat(zeros, op.Squeeze(bias, axes=[1]), axis=1)
            y, *states = op.node(
                self.op_type,
                *(part(x, 2, index, width), w, part(r, 0, index)),
                results=3 if self.op_type == "LSTM" else 2,
                direction=way,
                hidden_size=self.size,
                **own | options | ({"sequence_lens": lengths} if lengths else {}),
            ).outputs
            named = dict(zip("hc", states, strict=False))
            kept = [y if n == "y" else op.Unsqueeze(named[n], axes=[0]) for n in self.results]
            parts.append(op.Concat(*kept, axis=0))
        return op.Cast(op.Concat(*parts, axis=1), to=self.dtype)
