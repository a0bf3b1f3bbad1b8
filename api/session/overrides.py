"""Give a model the weights and sizes that ONNX Runtime would, before a rewrite builds on them.

`SessionOptions` can override a weight, supply an external one, hold the files of external data or
name their folder. They refuse to be given a name twice, which shows the names that they have, and
a probe session whose outputs are those weights shows the values.
"""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from ..ep.cuda.runtime import CPU_PROVIDER
from ..graph_rewrites.files.loading import decode
from ..graph_rewrites.files.wire_format import INLINE
from ..graph_rewrites.graph.values import graphs_in, is_op
from ..graph_rewrites.runtime.replaced_weights import replaced_weights
from .session_options import DATA_FOLDER, config_entry, copy_of, open_probe

IS_OVERRIDDEN = "is_overridden"
"""The key in `model.meta` of whether the options have given the model a weight."""

_SUPPLIED = "supplied_weights"
"""The key in `model.meta` of the declarations that `add_external_initializers` fills."""

Sizes = dict[tuple[str, int], int]
"""By the name of an input, and its axis."""


@dataclass(frozen=True)
class _Weight:
    name: str
    """Empty for a tensor that options cannot name."""
    tensor: ir.TensorProtocol
    replace: Callable[[ir.TensorProtocol], None]

    @property
    def file(self) -> str | None:
        location = self.tensor.location if isinstance(self.tensor, ir.ExternalTensor) else INLINE
        return None if location == INLINE else os.fspath(location)


@dataclass(frozen=True)
class Overridable:
    """What options could change in a model, as plain data. With it they can be asked without it."""

    weights: list[str]
    """Also those that an earlier rewrite replaced."""
    external: list[str]
    files: list[str]
    open_inputs: list[str]
    """Their declarations, in hexadecimal."""

    @classmethod
    def of(cls, model: ir.Model) -> Overridable:
        """For a model whose external data is not read yet."""
        weights = list(_weights(model))
        inputs = map(ir.serde.serialize_value, _open_inputs(model))
        return cls(
            [weight.name for weight in weights] + sorted(replaced_weights(model) or ()),
            [weight.name for weight in weights if weight.file],
            sorted({weight.file for weight in weights if weight.file}),
            [declared.SerializeToString().hex() for declared in inputs],
        )

    def takes_weights_from(self, options: ort.SessionOptions) -> bool:
        supplied = _held(options, self.external, _add_external)
        overridden = overridden_names(options, self.weights)
        return bool(overridden or supplied or _are_elsewhere(options, self.files))

    def sizes_fixed_by(self, options: ort.SessionOptions) -> Sizes:
        """For options that give it no weights."""
        inputs = [onnx.ValueInfoProto.FromString(bytes.fromhex(it)) for it in self.open_inputs]
        return _fixed_sizes(inputs, options, ())


def apply_overrides(model: ir.Model, options: ort.SessionOptions, gpu: Any = None) -> None:
    """For a model whose external data is not read yet. `gpu` is the session's provider for one."""
    weights = list(_weights(model))
    external = [weight for weight in weights if weight.file]
    overridden = overridden_names(options, (weight.name for weight in weights))
    supplied = _held(options, (weight.name for weight in external), _add_external)
    is_elsewhere = _are_elsewhere(options, (weight.file or "" for weight in external))
    model.meta[IS_OVERRIDDEN] = bool(overridden or supplied or is_elsewhere)

    asked: list[tuple[_Weight, onnx.TensorProto]] = []
    for index, weight in enumerate(weights):
        if weight.name in supplied:
            asked.append((weight, _declaration(weight, weight.name)))
        elif weight.name in overridden:  # An override's shape need not be the declared one.
            empty = onnx.TensorProto(name=weight.name, data_type=weight.tensor.dtype, dims=[0])
            asked.append((weight, empty))
        elif weight.file and is_elsewhere:
            asked.append((weight, _declaration(weight, f"external data {index}")))
    declarations = {declared.name: declared for _, declared in asked}
    model.meta[_SUPPLIED] = [declarations[name] for name in sorted(supplied)]
    if not asked:
        return

    values = _values(declarations, options, [CPU_PROVIDER])
    # ORT uses an override only on the device where it lies.
    if gpu and (unseen := {name for name in overridden if not values[name].size}):
        values |= _values(declarations, options, [gpu], unseen)
    for weight, declared in asked:
        value, old = values[declared.name], weight.tensor
        if (value.dtype, value.shape) != (old.dtype, old.shape):
            raise ValueError(
                f"the options override the weight '{weight.name}', which is {old.dtype}"
                f"{old.shape}, by a tensor of another type, shape or device"
            )
        weight.replace(value)


def fix_free_dimensions(model: ir.Model, options: ort.SessionOptions) -> None:
    """After `apply_overrides`. The sizes that the options fix are compiled into kernels too."""
    inputs, fixed = {value.name: value for value in _open_inputs(model)}, set()
    declared = list(map(ir.serde.serialize_value, inputs.values()))
    for (name, axis), size in _fixed_sizes(declared, options, model.meta[_SUPPLIED]).items():
        shape = inputs[name].shape = (inputs[name].shape or ir.Shape([])).copy()
        fixed.add(shape[axis])
        shape[axis] = size
    for value in model.graph.outputs:
        if value.producer() and not fixed.isdisjoint(value.shape or ()):
            value.shape = None  # It will be inferred.


def overridden_names(options: ort.SessionOptions, names: Iterable[str]) -> set[str]:
    """Those that were given to `add_initializer`."""
    return _held(options, names, lambda copy, name: copy.add_initializer(name, _any_value()))


def declare_supplied(model: ir.Model) -> bytes:
    """Take the supplied weights out of a model, and return what to append to its file instead.

    ORT fails unless it finds each of them, declared as external and read by some node.
    """
    graph = onnx.GraphProto(initializer=model.meta.get(_SUPPLIED, ()))
    for name in (declared.name for declared in graph.initializer):
        if model.graph.initializers.pop(name, None) is None:
            graph.node.add(op_type="Shape", input=[name], output=[f"{name} is supplied"])
    return onnx.ModelProto(graph=graph).SerializeToString() if graph.initializer else b""


def _open_inputs(model: ir.Model) -> list[ir.Value]:
    inputs = [v for v in model.graph.inputs if v.shape is not None and not v.shape.is_static()]
    return [value for value in inputs if isinstance(value.type, ir.TensorType)]


def _fixed_sizes(
    inputs: Sequence[onnx.ValueInfoProto],
    options: ort.SessionOptions,
    supplied: Iterable[onnx.TensorProto],
) -> Sizes:
    if not inputs:
        return {}
    graph = _giving(supplied)
    graph.input.extend(inputs)
    graph.output.extend(inputs)
    probe = open_probe(graph, options, [CPU_PROVIDER], optimize=True)
    seen = {each.name: each.shape for each in probe.get_inputs()}
    return {
        (each.name, axis): size
        for each in inputs
        for axis, size in enumerate(seen.get(each.name, ()))
        if isinstance(size, int) and size != _declared_size(each, axis)
    }


def _declared_size(declared: onnx.ValueInfoProto, axis: int) -> int | None:
    dim = declared.type.tensor_type.shape.dim[axis]
    return dim.dim_value if dim.HasField("dim_value") else None


def _are_elsewhere(options: ort.SessionOptions, files: Iterable[str]) -> bool:
    """Whether the options hold one of these files of external data, or name their folder."""
    spellings = {form(file) for file in files for form in (str, os.path.normpath)}
    return bool(config_entry(options, DATA_FOLDER) or _held(options, spellings, _add_file))


def _weights(model: ir.Model) -> Iterator[_Weight]:
    """ONNX Runtime makes initializers of Constant nodes too."""
    nameable = set(model.graphs())
    for graph in graphs_in(model):
        for name, value in graph.initializers.items():
            if value.const_value is not None:
                replace = functools.partial(setattr, value, "const_value")
                yield _Weight(name if graph in nameable else "", value.const_value, replace)
        for node in graph:
            if graph in nameable and is_op(node, "Constant"):
                if (tensor := ir.convenience.get_const_tensor(node.outputs[0])) is not None:
                    replace = functools.partial(_set_only_attribute, node)
                    yield _Weight(node.outputs[0].name or "", tensor, replace)
                continue
            for name, attribute in node.attributes.items():
                if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                    replace = functools.partial(_set_attribute, node, name)
                    yield _Weight("", attribute.as_tensor(), replace)


def _set_attribute(node: ir.Node, name: str, tensor: ir.TensorProtocol) -> None:
    node.attributes[name] = ir.AttrTensor(name, tensor)


def _set_only_attribute(node: ir.Node, tensor: ir.TensorProtocol) -> None:
    node.attributes.clear()
    _set_attribute(node, "value", tensor)


def _held(
    options: ort.SessionOptions, names: Iterable[str], add: Callable[[Any, str], None]
) -> set[str]:
    if not (asked := set(names) - {""}):
        return asked
    copy, found = copy_of(options), set()
    for name in asked:
        try:
            add(copy, name)
        except RuntimeError:
            found.add(name)
    return found


def _add_external(options: ort.SessionOptions, name: str) -> None:
    options.add_external_initializers([name], [_any_value()])


def _add_file(options: ort.SessionOptions, name: str) -> None:
    options.add_external_initializers_from_files_in_memory([name], [b"\0"], [1])


@functools.cache
def _any_value() -> ort.OrtValue:
    return ort.OrtValue.ortvalue_from_numpy(np.zeros(1, np.float32))


def _declaration(weight: _Weight, name: str) -> onnx.TensorProto:
    declared = ir.serde.serialize_tensor(weight.tensor)
    declared.name = name
    return declared


def _giving(declarations: Iterable[onnx.TensorProto]) -> onnx.GraphProto:
    """A graph whose outputs are these weights."""
    graph = onnx.GraphProto(name="probe", initializer=declarations)
    for declared in graph.initializer:
        graph.output.add(name=declared.name).type.tensor_type.elem_type = declared.data_type
    return graph


def _values(
    declarations: dict[str, onnx.TensorProto],
    options: ort.SessionOptions,
    providers: Sequence[Any],
    on_device: Collection[str] = (),
) -> dict[str, ir.TensorProtocol]:
    """What a session makes of all the weights, or of those that a node reads `on_device`."""
    graph = _giving(declarations.values())
    outputs = {name: f"{name} copied" if name in on_device else name for name in declarations}
    for output in graph.output:
        if (name := output.name) in on_device:
            output.name = outputs[name]
            graph.node.add(op_type="Identity", input=[name], output=[output.name])
    probe = open_probe(graph, options, providers)
    return {
        name: _tensor_of(probe.run_with_ort_values([outputs[name]], {})[0], name)
        for name in on_device or declarations
    }


def _tensor_of(value: ort.OrtValue, name: str) -> ir.TensorProtocol:
    """`OrtValue.numpy` lacks the types that NumPy does."""
    dtype, content = ir.DataType(value.element_type()), np.empty(value.tensor_size_in_bytes(), "u1")
    ctypes.memmove(content.ctypes.data, value.data_ptr(), content.size)
    return ir.Tensor(decode(content.data, dtype, value.shape()), dtype, name=name)
