"""Quantised files, made by `onnxruntime.quantization` as a user would make them."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace

import onnx
from onnx.version_converter import convert_version

from ..feeds import Feeds, random_feeds
from .catalog import DYNAMIC, QUANTIZATIONS, ZooModel
from .text import text_feeds

_CALIBRATION_BATCH = 4
_AXES_SINCE = 13


def quantize(model: ZooModel, source: Path, path: Path) -> None:
    """Weights become int8, with a scale for each channel."""
    from onnxruntime import quantization as tool

    assert model.quantization
    logging.disable(logging.WARNING)  # It advises on every tensor, through the root logger.
    try:
        # It writes beside its input, where other processes may be doing the same.
        with tempfile.TemporaryDirectory() as scratch:
            onnx.save(_with_axes(onnx.load(source)), private := Path(scratch, "model.onnx"))
            if model.quantization == DYNAMIC:
                tool.quantize_dynamic(private, path, per_channel=True)
                return
            form, activations, op_types = QUANTIZATIONS[model.quantization]
            samples = iter([_calibration_feeds(model, source), None])
            tool.quantize_static(
                private,
                path,
                SimpleNamespace(get_next=samples.__next__),
                quant_format=tool.QuantFormat[form],
                activation_type=tool.QuantType[activations],
                op_types_to_quantize=list(op_types) or None,
                per_channel=True,
            )
    finally:
        logging.disable(logging.NOTSET)


def _with_axes(model: onnx.ModelProto) -> onnx.ModelProto:
    """The tool gives DequantizeLinear an `axis` even in an opset that has none."""
    opset = next(each.version for each in model.opset_import if not each.domain)
    return convert_version(model, _AXES_SINCE) if opset < _AXES_SINCE else model


def fix_sizes(source: Path, sizes: Mapping[str, int], path: Path) -> None:
    """Write a copy whose named axes have these sizes."""
    from onnxruntime.tools.onnx_model_utils import make_dim_param_fixed

    model = onnx.load(source)
    for name, size in sizes.items():
        make_dim_param_fixed(model.graph, name, size)
    onnx.save(model, path)


def _calibration_feeds(model: ZooModel, source: Path) -> Feeds:
    architecture = model.architecture
    batch = _CALIBRATION_BATCH
    declared = onnx.load(source, load_external_data=False)
    if architecture.text:
        dims = declared.graph.input[0].type.tensor_type.shape.dim
        batch, length = dims[0].dim_value or batch, dims[1].dim_value or model.sizes["sequence"]
        return text_feeds(architecture.text, batch, length, model.tokenizer)
    return random_feeds(declared, {} if architecture.batch else model.sizes, batch)
