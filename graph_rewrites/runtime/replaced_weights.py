"""Record in the model which weights no longer play the part that they had.

`SessionOptions.add_initializer` says nothing of a name that it does not find, so without this
record an override of a weight that was folded or repacked would be lost in silence.
"""

from __future__ import annotations

import json

import onnx_ir as ir

from ...ops.spec.node_format import DOMAIN
from ..report import Report

_KEY = "ort_triton.replaced_weights"
_UNKNOWN = -1


def count_weight_readers(model: ir.Model, report: Report) -> None:
    model.meta[_KEY] = _reader_counts(model)
    if replaced_weights(model) is None:  # Version 0.1 repacked weights under their old names.
        fused = (n for n in model.graph if n.domain == DOMAIN and n.op_type.startswith("Fused"))
        operands = (value for node in fused for value in node.inputs if value)
        model.meta[_KEY] |= {value.name: _UNKNOWN for value in operands if value.is_initializer()}


def record_replaced_weights(model: ir.Model, report: Report) -> None:
    """One that stays but has lost or gained a reader counts as well."""
    before, now = model.meta.pop(_KEY), _reader_counts(model)
    inputs = {value.name for value in model.graph.inputs}
    names = {name for name, count in before.items() if count and now.get(name) != count} - inputs
    names |= replaced_weights(model) or set()
    if names or DOMAIN in model.opset_imports:
        model.graph.metadata_props[_KEY] = json.dumps(sorted(names))


def replaced_weights(model: ir.Model) -> set[str] | None:
    """None if the model has no record, as one that version 0.1 rewrote has none."""
    record = model.graph.metadata_props.get(_KEY)
    return None if record is None else set(json.loads(record))


def _reader_counts(model: ir.Model) -> dict[str, int]:
    weights = (item for graph in model.graphs() for item in graph.initializers.items())
    return {name: len(value.uses()) for name, value in weights}
