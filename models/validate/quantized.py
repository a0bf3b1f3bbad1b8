"""Judge a rewritten model that quantises its activations.

One rounding that goes the other way changes many in the next layer, until correct results differ as
much as faulty ones. So each of our nodes is judged alone: the original is fed the values that we
computed, and gives what should have followed. Our model is only watched, so it runs the kernels
that a user gets. The yardstick is how far the original moves under jitter.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from ...graph_rewrites import load_model
from ...graph_rewrites.graph.values import attribute_of, unique_name
from ...ops.spec.node_format import CONFIG_ATTRIBUTE, DOMAIN, Config
from ..feeds import Feeds
from ..sessions import default_device, open_reference, open_session, run_reference
from .accuracy import relative_error, tensors_in
from .precisions import save_beside_weights
from .quantizers import add_jitter

_MARGINS = np.array([2.0, 4.0])
"""How many times the jitter's our root mean square error may be, and our worst element's."""

_FLOAT_ROUNDINGS = 4
_LEAST_JITTER = 2.0**-16
"""A sum that cancels is off by more than fp32's last bit. This flips one result in thousands."""
_MOST_RUNS = 16
"""In a small tensor few elements lie near a boundary, and it takes some runs to flip each."""

_OURS = "our "
"""How the names begin under which our values leave our model and enter the original."""


class Yardstick:
    """A model in fp32, and how far the rounding errors of a precision move its results."""

    def __init__(self, model: ir.Model, roundoff: float, folder: Path) -> None:
        """The model is used up."""
        folder.mkdir()
        self._size = max(roundoff, _LEAST_JITTER)
        self._exact = open_reference(save_beside_weights(model, folder / "exact.onnx"))
        add_jitter(model, self._size)
        self._jittered = open_reference(save_beside_weights(model, folder / "jittered.onnx"))

    def expected(self, feeds: Feeds) -> dict[str, Any]:
        return _results(self._exact, feeds)

    def jittered(self, feeds: Feeds) -> dict[str, Any]:
        """Each call gives other results."""
        return _results(self._jittered, feeds)

    def limit(self, spread: float) -> float:
        """The relative error that rounding explains, given that of a run with jitter."""
        return float(_MARGINS[0] * spread + _FLOAT_ROUNDINGS * self._size)

    def faults(self, feeds: Feeds, ours: Mapping[str, Any]) -> dict[str, str]:
        """What is wrong with each of our results that rounding does not explain."""
        expected = self.expected(feeds)
        suspects, faults = {}, {}
        for name, result in ours.items():
            if mismatch := _mismatch(tensors_in(result), tensors_in(expected[name])):
                faults[name] = mismatch
            else:
                error = _distances(result, expected[name])
                suspects[name] = error, _FLOAT_ROUNDINGS * self._size * _float_sizes(expected[name])
        spreads = dict.fromkeys(suspects, np.zeros(2))

        def unexplained() -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
            for name, (error, floor) in suspects.items():
                if (error > (limit := floor + _MARGINS * spreads[name])).any():
                    yield name, error, limit

        for _ in range(_MOST_RUNS):
            if not (names := [name for name, _, _ in unexplained()]):
                break
            jittered = self.jittered(feeds)
            for name in names:
                if not _mismatch(tensors_in(jittered[name]), tensors_in(expected[name])):
                    spread = _distances(jittered[name], expected[name])
                    spreads[name] = np.maximum(spreads[name], spread)
        for name, error, limit in unexplained():
            faults[name] = (
                f"is off by {error[0]:.2g} in the root mean square and {error[1]:.2g} at worst, "
                f"where rounding explains {limit[0]:.2g} and {limit[1]:.2g}"
            )
        return {name: faults[name] for name in ours if name in faults}


class NodeByNode:
    """Compares the values that pass between our nodes with those of the same name and kind."""

    def __init__(self, reference: ir.Model, ours: Path, roundoff: float, folder: Path) -> None:
        """The reference is used up."""
        watched = load_model(ours)
        originals = {value.name: value for node in reference.graph for value in node.outputs}
        self.names = []
        for value in [value for node in watched.graph for value in node.outputs]:
            original = originals.get(value.name) if value.name else None
            if original is not None and _is_comparable(value, original):
                _show(value)
                _substitute(original, value)
                self.names.append(str(value.name))
        self._outputs = [str(value.name) for value in reference.graph.outputs]
        self._yardstick = Yardstick(reference, roundoff, folder)
        path = save_beside_weights(watched, folder / "watched.onnx")
        self._watched = open_session(path, default_device(), with_library=True)

    def problem(self, feeds: Feeds) -> str | None:
        made = (each.name for each in self._watched.get_outputs())
        results = dict(zip(made, self._watched.run(None, feeds), strict=True))
        fed = {_OURS + name: results[_OURS + name] for name in self.names}
        ours = {name: results.get(_OURS + name, results.get(name)) for name in self._in_order()}
        faults = self._yardstick.faults(feeds | fed, ours)
        return next((f"value {name!r} {fault}" for name, fault in faults.items()), None)

    def _in_order(self) -> list[str]:
        return list(dict.fromkeys([*self.names, *self._outputs]))


def _is_comparable(ours: ir.Value, original: ir.Value) -> bool:
    """Floats may differ in width. Wide integers are sizes and indices, which nothing rounds."""
    if not isinstance(ours.type, ir.TensorType) or None in _view_of(ours):
        return False
    dtype = _widened(ours.type.dtype)
    return original.dtype in (None, dtype) and (dtype == ir.DataType.FLOAT or _is_narrow(dtype))


def _is_narrow(dtype: ir.DataType) -> bool:
    return (dtype.is_integer() or dtype.is_floating_point()) and dtype.bitwidth in (8, 16)


def _widened(dtype: ir.DataType) -> ir.DataType:
    return ir.DataType.FLOAT if dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16) else dtype


def _view_of(value: ir.Value) -> Sequence[int | None]:
    node = value.producer()
    if node is None or node.domain != DOMAIN or CONFIG_ATTRIBUTE not in node.attributes:
        return ()
    views = Config.from_json(attribute_of(node, CONFIG_ATTRIBUTE)).output_views
    return views.get(value.index() or 0, ())


def _carrier(value: ir.Value) -> ir.Value:
    """Arrays have no type for narrow floats."""
    assert value.dtype is not None
    dtype = value.dtype if value.dtype.is_integer() else ir.DataType.FLOAT
    return ir.Value(name=f"{_OURS}{value.name}", type=ir.TensorType(dtype))


def _show(value: ir.Value) -> None:
    """Make it an output as well, in the original's layout."""
    assert value.graph is not None
    shown, perm = _carrier(value), [axis for axis in _view_of(value) if axis is not None]
    op, attributes = ("Transpose", {"perm": perm}) if perm else ("Identity", {})
    value.graph.append(ir.node(op, [_cast(value, shown.dtype)], attributes, outputs=[shown]))
    value.graph.outputs.append(shown)


def _substitute(original: ir.Value, ours: ir.Value) -> None:
    """Its readers get a new input, and it becomes an output."""
    assert original.graph is not None and ours.dtype is not None
    graph, uses = original.graph, list(original.uses())
    graph.inputs.append(fed := _carrier(ours))
    given = _cast(fed, _widened(ours.dtype))
    for reader, index in uses:
        reader.replace_input_with(index, given)
    if original.is_graph_output():
        return
    if given is fed:
        original.type = fed.type
        graph.outputs.append(original)
    else:
        name, original.name = original.name, unique_name(graph, "narrow")
        original.type = ours.type
        graph.outputs.append(wide := _cast(original, fed.dtype))
        wide.name = name


def _cast(value: ir.Value, dtype: ir.DataType | None) -> ir.Value:
    assert value.graph is not None and dtype is not None
    if value.dtype == dtype:
        return value
    result = ir.Value(name=unique_name(value.graph, "cast"), type=ir.TensorType(dtype))
    value.graph.append(ir.node("Cast", [value], {"to": int(dtype)}, outputs=[result]))
    return result


def _results(session: ort.InferenceSession, feeds: Feeds) -> dict[str, Any]:
    names = (each.name for each in session.get_outputs())
    return dict(zip(names, run_reference(session, feeds), strict=True))


def _mismatch(ours: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> str | None:
    """A difference that no distance measures."""
    shapes = [[list(tensor.shape) for tensor in each] for each in (ours, expected)]
    if shapes[0] != shapes[1]:
        return "has shape {}, not {}".format(*(", ".join(map(str, each)) for each in shapes))
    for a, b in zip(ours, expected, strict=True):
        if a.dtype != b.dtype and {a.dtype.kind, b.dtype.kind} != {"f"}:
            return f"is {a.dtype}, not {b.dtype}"
        is_odd = b.dtype.kind == "f" and not (np.isfinite(a).all() and np.isfinite(b).all())
        if is_odd and math.isinf(relative_error(a, b)):
            return "differs from the reference in its NaNs or infinities"
    return None


def _distances(result: Any, expected: Any) -> np.ndarray:
    pairs = zip(tensors_in(result), tensors_in(expected), strict=True)
    with np.errstate(invalid="ignore"):
        return _sizes(
            [np.subtract(a, b, dtype="f8") if b.dtype.kind in "fiu" else a != b for a, b in pairs]
        )


def _float_sizes(value: Any) -> np.ndarray:
    return _sizes([tensor for tensor in tensors_in(value) if tensor.dtype.kind == "f"])


def _sizes(tensors: Sequence[np.ndarray]) -> np.ndarray:
    """The root mean square and the peak of the finite elements."""
    finite = abs(np.concatenate([np.zeros(0), *(each[np.isfinite(each)] for each in tensors)]))
    return np.array([np.linalg.norm(finite) / math.sqrt(finite.size or 1), finite.max(initial=0)])
