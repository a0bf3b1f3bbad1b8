"""One model in the files that a comparison needs: to rewrite, to run as it is, and in fp32."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
import onnx_ir as ir

from ...graph_rewrites import load_model
from ...graph_rewrites.files.disguises import DISGUISED
from ...graph_rewrites.files.saving import save_model
from ...graph_rewrites.runtime.widening import widen
from .quantizers import is_quantized, make_weights_unsigned

_NARROW = {"bfloat16": "bf16", "float16": "fp16"}
_QUANTISING = ("DequantizeLinear", "QuantizeLinear")
"""ONNX Runtime's converter would give them fp16 scales, with which the model does not load."""


@dataclass(frozen=True)
class ModelFiles:
    precision: str
    original: Path
    """What we rewrite."""
    stock: Path
    """What stock ONNX Runtime runs."""
    reference: Path | None
    """The model in fp32, unless that would take another export."""
    conversion: str | None = None
    """The `precision` to give `rewrite_model`."""
    is_quantized: bool = False
    """If so, stock ONNX Runtime runs the original at any precision."""


def files_for(path: Path, precision: str, folder: Path) -> ModelFiles:
    """A file that is already narrower than fp32 keeps its own precision."""
    model = load_model(path)
    types = {dtype.name for dtype in widen(model).values()}
    # This attribute lets MatMulNBits round its input, as far as to int8.
    levels = [node.attributes.pop("accuracy_level", None) for node in model.graph.all_nodes()]
    could_saturate = make_weights_unsigned(model)
    is_exact = not any(levels) and not could_saturate and types.isdisjoint(_NARROW)
    reference = path if is_exact else save_beside_weights(model, folder / "fp32.onnx")
    files = ModelFiles(precision, path, path, reference, is_quantized=is_quantized(model))
    for dtype, name in _NARROW.items():
        if dtype in types:
            return replace(files, precision=name)
    if precision == "fp32":
        return files
    stock = path if files.is_quantized else save_beside_weights(_narrow(path), folder / "fp16.onnx")
    return replace(files, stock=stock, conversion=precision)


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
