"""What a decoder's inputs must have in common, so that made-up ones are a step that can be taken.

An input is known by the attention that reads it, or else by the name that exporters give it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

MASK = "attention_mask"

Axis = int | str | None

WINDOWED = "sliding_window_cache"
"""With this attribute, an attention's cache holds only its window."""

_PAST, _LAST, _TOTAL = "past", "seqlens_k", "total_sequence_length"
_ROLES = {
    ("com.microsoft", "GroupQueryAttention"): {3: _PAST, 4: _PAST, 5: _LAST, 6: _TOTAL},
    ("", "Attention"): {4: _PAST, 5: _PAST},
}
_TOKENS = ("input_ids", "inputs_embeds")


@dataclass(frozen=True)
class DecoderInputs:
    roles: Mapping[str, str]
    """Of each input. It is the input's name, unless its reader tells more."""
    tokens: str
    caches: Sequence[str]
    """Each is [batch, heads, past, head size]. The first holds all of the past."""
    can_stay: bool = False
    """Whether its presents may be no longer than its pasts."""
    head_size: int | None = None
    capacity: int | None = None
    """If the model fixes it."""

    @classmethod
    def of(
        cls, shapes: Mapping[str, Sequence[Axis]], graph: onnx.GraphProto | None
    ) -> DecoderInputs | None:
        """None for a model with no cache."""
        roles = {name: _PAST if name.startswith(_PAST) else name for name in shapes}
        attentions = [n for n in (graph.node if graph else ()) if (n.domain, n.op_type) in _ROLES]
        for node in attentions:
            read = (
                (name, _ROLES[node.domain, node.op_type].get(i))
                for i, name in enumerate(node.input)
            )
            roles |= {name: role for name, role in read if role and name in shapes}
        caches = [name for name, role in roles.items() if role == _PAST and len(shapes[name]) == 4]
        windowed = {name for node in attentions if _drops_keys(node) for name in node.input}
        caches.sort(key=windowed.__contains__)
        others = [name for name, shape in shapes.items() if len(shape) in (2, 3)]
        tokens = [name for name in others if name in _TOKENS] or others
        if not (caches and tokens):
            return None
        grouped = next((node for node in attentions if node.domain), None)
        if not (graph and grouped):
            return cls(roles, tokens[0], caches)
        fixed = _head_size(graph, grouped), _capacity(graph, grouped)
        return cls(roles, tokens[0], caches, True, *fixed)

    def implied_sizes(
        self, shapes: Mapping[str, Sequence[Axis]], dims: Mapping[str, int], in_place: bool
    ) -> dict[str, int]:
        """Of the named axes that follow from the others: the head's size and the mask's length."""

        def size(axis: Axis) -> int | None:
            return dims.get(axis) if isinstance(axis, str) else axis

        *_, past_axis, head_axis = shapes[self.caches[0]]
        implied = {head_axis: self.head_size}
        past, new = size(past_axis), size(shapes[self.tokens][1])
        if shapes.get(MASK) and past is not None and new is not None:
            stays = in_place and self.can_stay
            implied[shapes[MASK][-1]] = max(past, new) if stays else past + new
        return {axis: n for axis, n in implied.items() if isinstance(axis, str) and n is not None}

    def values(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, np.ndarray | int]:
        """Of the inputs that place the new tokens: after the past, as far as there is room."""
        past, new = shapes[self.caches[0]][2], shapes[self.tokens][1]
        room = self.capacity or (shapes[MASK][-1] if len(shapes.get(MASK, ())) == 2 else None)
        length = min(past + new, room or past + new)
        positions = np.arange(length - new, length)
        known = {_LAST: length - 1, _TOTAL: length, "use_cache_branch": int(past > 0)}
        values: dict[str, np.ndarray | int] = {}
        for name, role in self.roles.items():
            if role in known:
                values[name] = known[role]
            elif role in ("position_ids", "cache_position") and [*shapes[name][-1:]] == [new]:
                values[name] = positions
            elif role.endswith(MASK):
                values[name] = 1
        return values


def _drops_keys(attention: onnx.NodeProto) -> bool:
    return any(each.name == WINDOWED and each.i for each in attention.attribute)


def _head_size(graph: onnx.GraphProto, attention: onnx.NodeProto) -> int | None:
    heads = next((each.i for each in attention.attribute if each.name == "num_heads"), 0)
    results = (info for info in graph.value_info if info.name in attention.output[:1])
    widths = (dim.dim_value for info in results for dim in info.type.tensor_type.shape.dim[2:])
    return (next(widths, 0) // heads or None) if heads else None


def _capacity(graph: onnx.GraphProto, attention: onnx.NodeProto) -> int | None:
    totals = (each for each in graph.initializer if each.name in attention.input[6:7])
    inline = (each for each in totals if each.data_location != each.EXTERNAL)
    return next((int(onnx.numpy_helper.to_array(each).max(initial=0)) for each in inline), None)
