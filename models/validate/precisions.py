"""One model in the files that a comparison needs: to rewrite, to run as it is, and in fp32."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from ...graph_rewrites import load_model
from ...graph_rewrites.files.disguises import DISGUISED
from ...graph_rewrites.files.saving import save_model

_NARROW = {ir.DataType.BFLOAT16: "bf16", ir.DataType.FLOAT16: "fp16"}
_QUANTISING = ("DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear")
"""ONNX Runtime's converter would give them fp16 scales, with which the model does not load."""
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


@dataclass(frozen=True)
class ModelFiles:
    precision: str
    original: Path
    """What we rewrite."""
    stock: Path
    """What stock ONNX Runtime runs."""
    reference: Path | None
    """The model in fp32, unless that would take another export."""

    @property
    def conversion(self) -> str | None:
        """The `precision` to give `rewrite_model`."""
        return None if self.stock == self.original else self.precision


def files_for(path: Path, precision: str, folder: Path) -> ModelFiles:
    """A file that is already narrower than fp32 keeps its own precision."""
    model = load_model(path)
    types = set(_types_in(model))
    for dtype, name in _NARROW.items():
        if dtype in types:
            _widen(model)
            return ModelFiles(name, path, path, save_beside_weights(model, folder / "fp32.onnx"))
    if precision == "fp32":
        return ModelFiles(precision, path, path, path)
    stock = save_beside_weights(_narrow(path), folder / "fp16.onnx")
    return ModelFiles(precision, path, stock, path)


def _narrow(path: Path) -> ir.Model:
    """As a user of stock ONNX Runtime would do it."""
    from onnxruntime.transformers.float16 import DEFAULT_OP_BLOCK_LIST, convert_float_to_float16

    kept = [*DEFAULT_OP_BLOCK_LIST, *_QUANTISING]
    with warnings.catch_warnings(action="ignore"):
        narrow = convert_float_to_float16(onnx.load(path), keep_io_types=True, op_block_list=kept)
    return load_model(narrow)


def save_beside_weights(model: ir.Model, path: Path) -> Path:
    if model.meta.get(DISGUISED):
        save_model(model, path)
        return path
    # Shapes and axes must stay inline for ONNX Runtime's shape inference.
    ir.save(model, path, external_data=f"{path.name}.data", size_threshold_bytes=1024)
    return path


def _nodes(model: ir.Model) -> Iterator[ir.Node]:
    yield from model.graph.all_nodes()
    for function in model.functions.values():
        yield from function.all_nodes()


def _values(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from (*graph.inputs, *graph.initializers.values())
    for node in _nodes(model):
        yield from node.outputs


def _attributes(model: ir.Model) -> Iterator[tuple[ir.Node, ir.Attr, int]]:
    """Each attribute that holds a tensor or names an element type, with that type."""
    for node in _nodes(model):
        for attribute in list(node.attributes.values()):
            if attribute.is_ref():
                continue
            if attribute.type == ir.AttributeType.TENSOR:
                yield node, attribute, attribute.as_tensor().dtype
            elif attribute.type == ir.AttributeType.INT and attribute.name in _TYPE_ATTRIBUTES:
                yield node, attribute, attribute.as_int()


def _types_in(model: ir.Model) -> Iterator[int | None]:
    yield from (value.dtype for value in _values(model))
    yield from (dtype for _, _, dtype in _attributes(model))


def _widen(model: ir.Model) -> None:
    def widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        return ir.Tensor(tensor.numpy().astype(np.float32), name=tensor.name)

    for value in _values(model):
        if value.const_value is not None and value.const_value.dtype in _NARROW:
            value.const_value = widened(value.const_value)
        if value.dtype in _NARROW:
            value.dtype = ir.DataType.FLOAT
    for node, attribute, dtype in _attributes(model):
        if dtype in _NARROW:
            name = attribute.name
            node.attributes[name] = (
                ir.AttrTensor(name, widened(attribute.as_tensor()))
                if attribute.type == ir.AttributeType.TENSOR
                else ir.AttrInt64(name, ir.DataType.FLOAT)
            )
