"""Judge each node of a rewritten model that quantises its activations.

One rounding that goes the other way changes many in the next layer, until correct results differ as
much as faulty ones. So the original is fed the values that pass between our nodes, and gives what
should have followed from them. Our model is only watched, so it runs the kernels that a user gets.
Values are paired by name. One that has no partner is judged with the nodes that follow it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ...graph_rewrites import load_model
from ...graph_rewrites.graph.origins import origins_of
from ...graph_rewrites.graph.values import attribute_of, unique_name
from ...ops.spec.node_format import CONFIG_ATTRIBUTE, DOMAIN, Config
from ..feeds import Feeds
from ..sessions import default_device, open_reference, open_session
from .compared import load_with_types
from .precisions import save_beside_weights
from .yardstick import Yardstick

_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64

_OURS = "our "
"""How the names begin under which our values leave our model and enter the original."""


class NodeByNode:
    def __init__(self, reference: Path, ours: Path, roundoff: float, folder: Path) -> None:
        folder.mkdir()
        original, watched = load_with_types(reference), load_model(ours)
        outputs = [str(value.name) for value in original.graph.outputs]
        made = {value.name: value for node in original.graph for value in node.outputs}
        pairs = [
            (value, origin)
            for node in watched.graph
            for value in node.outputs
            for origin in origins_of(value)
            if origin.name and origin.name in made
        ]
        _learn_types(original, {made[origin.name] for _, origin in pairs}, folder)
        self.names: list[str] = []
        for value, (name, columns) in pairs:
            if name in made and _are_comparable(value, made[name]):
                _show(value, columns, _substitute(made.pop(name)))
                self.names.append(name)
        self._judged = list(dict.fromkeys([*self.names, *outputs]))
        self._yardstick = Yardstick(original, roundoff, folder / "yardstick")
        path = save_beside_weights(watched, folder / "watched.onnx")
        self._watched = open_session(path, default_device(), with_library=True)

    def problem(self, feeds: Feeds) -> str | None:
        """The first fault."""
        made = (each.name for each in self._watched.get_outputs())
        results = dict(zip(made, self._watched.run(None, feeds), strict=True))
        fed = {_OURS + name: results[_OURS + name] for name in self.names}
        ours = {name: results.get(_OURS + name, results.get(name)) for name in self._judged}
        faults = self._yardstick.faults(feeds | fed, ours)
        return next((f"value {name!r} {fault}" for name, fault in faults.items()), None)


def _learn_types(model: ir.Model, values: Iterable[ir.Value], folder: Path) -> None:
    """Only ONNX Runtime knows those that follow its contrib ops."""
    if not (unknown := [v for v in values if v.type is None and not v.is_graph_output()]):
        return
    model.graph.outputs.extend(unknown)
    outputs = open_reference(save_beside_weights(model, folder / "types.onnx")).get_outputs()
    for value, output in zip(unknown, outputs[-len(unknown) :], strict=True):
        model.graph.outputs.remove(value)
        name = output.type.removeprefix("tensor(").removesuffix(")").upper()
        if name in ir.DataType.__members__:
            value.type = ir.TensorType(ir.DataType[name])


def _are_comparable(ours: ir.Value, original: ir.Value) -> bool:
    """Wide integers are sizes, indices or exact sums, which nothing rounds."""
    if not isinstance(ours.type, ir.TensorType) or None in _view_of(ours):
        return False
    dtype = ours.type.dtype
    if original.dtype == _FLOAT:
        return dtype in (_FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
    is_narrow = (dtype.is_integer() or dtype.is_floating_point()) and dtype.bitwidth in (8, 16)
    return is_narrow and (dtype == original.dtype or _is_moved_down(ours, original.dtype))


def _is_moved_down(ours: ir.Value, original: ir.DataType | None) -> bool:
    """The rewriter stores uint8 as int8, less 128."""
    return (ours.dtype, original) == (ir.DataType.INT8, ir.DataType.UINT8)


def _view_of(value: ir.Value) -> Sequence[int | None]:
    node = value.producer()
    if node is None or node.domain != DOMAIN or CONFIG_ATTRIBUTE not in node.attributes:
        return ()
    views = Config.from_json(attribute_of(node, CONFIG_ATTRIBUTE)).output_views
    return views.get(value.index() or 0, ())


def _substitute(value: ir.Value) -> ir.Value:
    """Make it an output, and give its readers a new input, which is returned."""
    assert value.graph is not None and value.dtype is not None
    graph, name, uses = value.graph, value.name, list(value.uses())
    carrier = value.dtype if value.dtype.is_integer() else _FLOAT  # Arrays have no 8-bit floats.
    graph.inputs.append(fed := ir.val(f"{_OURS}{name}", carrier))
    given = _cast(fed, value.dtype)
    for reader, index in uses:
        reader.replace_input_with(index, given)
    if not value.is_graph_output():
        graph.outputs.append(output := _cast(value, carrier))
        if output is not value:
            value.name, output.name = output.name, name
    return fed


def _show(value: ir.Value, columns: range | None, like: ir.Value) -> None:
    """Add an output that holds the value as the original would, to be fed to its input `like`."""
    graph = value.graph
    assert graph is not None and like.dtype is not None
    perm = [axis for axis in _view_of(value) if axis is not None]
    if _is_moved_down(value, like.dtype):
        offset = _append(graph, "Constant", [], _FLOAT, value=ir.tensor(128.0, _FLOAT))
        value = _append(graph, "Add", [_cast(value, _FLOAT), offset], _FLOAT)
    op, attributes = ("Transpose", {"perm": perm}) if perm else ("Identity", {})
    shown = _append(graph, op, [_cast(value, like.dtype)], like.dtype, **attributes)
    if columns:
        indices = _append(graph, "Constant", [], _INT64, value=ir.tensor(list(columns), _INT64))
        shown = _append(graph, "Gather", [shown, indices], like.dtype, axis=-1)
    shown.name = like.name
    graph.outputs.append(shown)


def _cast(value: ir.Value, dtype: ir.DataType) -> ir.Value:
    assert value.graph is not None
    if value.dtype == dtype:
        return value
    return _append(value.graph, "Cast", [value], dtype, to=int(dtype))


def _append(
    graph: ir.Graph, op: str, inputs: Sequence[ir.Value], dtype: ir.DataType, **attributes: Any
) -> ir.Value:
    result = ir.val(unique_name(graph, "watched"), dtype)
    graph.append(ir.node(op, inputs, attributes, outputs=[result], name=result.name))
    return result
