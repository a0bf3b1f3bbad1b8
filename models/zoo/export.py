"""Zoo models as ONNX files, exported once and kept on disk."""

from __future__ import annotations

import fcntl
import hashlib
import logging
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...ops.files import replacing
from .catalog import ZooModel, require_extra
from .quantizing import fix_sizes, quantize
from .text import text_feeds

if TYPE_CHECKING:
    import torch

EXPORTERS = ("dynamo", "torchscript")
OPSET = 20
INPUT = "input"

_LIBRARIES = ("torch", "torchvision", "timm", "transformers", "onnxscript")


def exported(
    model: ZooModel,
    precision: str = "fp32",
    batch: int | None = None,
    exporter: str = "dynamo",
    opset: int = OPSET,
) -> Path:
    """The model's file. With a `batch` its shapes are static, and without one dynamic.

    A quantised one is in fp32 elsewhere, whatever the `precision`.
    """
    if model.quantization:
        return _quantized(model, batch, exporter, opset)
    if model.published:
        return model.published
    require_extra(*_LIBRARIES)
    parts = [model.name, precision, batch or "dynamic", exporter, opset, _fingerprint(model)]
    if batch and model.length:
        parts.insert(1, model.length)
    if model.architecture.is_transformer:
        parts.insert(1, model.attention)
    return _cached(parts, partial(_export, model, precision, batch, exporter, opset))


def _quantized(model: ZooModel, batch: int | None, exporter: str, opset: int) -> Path:
    """Calibration keeps every activation, so it runs once, on a small batch of a dynamic export."""
    import onnxruntime

    is_static = bool(model.architecture.batch)  # The field has no dynamic exports.
    floats = replace(model, quantization=None)
    source = exported(floats, "fp32", batch if is_static else None, exporter, opset)
    origin = f"{model.name}-{_fingerprint(model)}" if model.published else source.stem
    parts = [origin, model.quantization, *model.sizes.values(), onnxruntime.__version__]
    path = _cached(parts, partial(quantize, model, source))
    if batch and not (is_static or model.published):
        return _cached([*parts, batch], partial(fix_sizes, path, {"batch": batch, **model.sizes}))
    return path


def _cached(parts: Sequence[object], write: Callable[[Path], None]) -> Path:
    path = _folder() / f"{'-'.join(map(str, parts))}.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Another process may be making the same file.
            if not path.exists():
                with replacing(path) as draft:
                    write(draft)
    return path


def must_convert(model: ZooModel, exporter: str) -> bool:
    """Whether fp16 has to come from the fp32 file. TorchScript's SDPA can mix the types."""
    has_sdpa = model.architecture.is_transformer and model.attention == "sdpa"
    return bool(model.published or model.quantization) or (has_sdpa and exporter == "torchscript")


def _export(
    model: ZooModel, precision: str, batch: int | None, exporter: str, opset: int, path: Path
) -> None:
    import torch

    from .weights import DTYPES, build

    architecture, dtype = model.architecture, DTYPES[precision]
    # torch.export takes a size of 1 to be fixed.
    if architecture.text:
        length = (batch and model.length) or architecture.sample_shape[0]
        feeds = text_feeds(architecture.text, batch or 2, length)
        example = {name: torch.from_numpy(array) for name, array in feeds.items()}
    else:
        example = {INPUT: torch.zeros(batch or 2, *architecture.sample_shape, dtype=dtype)}
    open_axes = {} if batch else {0: "batch", **architecture.open_axes}
    # With a bias that wants gradients, SDPA's strides change between the exporter's passes.
    module = build(model).to(dtype).requires_grad_(False)
    export_module(module, example, path, open_axes, exporter, opset)


def export_module(
    module: torch.nn.Module,
    example: torch.Tensor | Mapping[str, torch.Tensor],
    path: Path,
    open_axes: Mapping[int, str],
    exporter: str,
    opset: int = OPSET,
) -> None:
    """`example` is the only input, or all of them by name. They share `open_axes`."""
    import torch

    named = {INPUT: example} if isinstance(example, torch.Tensor) else example
    inputs = tuple(named.values())
    options: dict[str, Any]
    if exporter == "dynamo":
        options = {"dynamo": True, "external_data": False, "verbose": False}
        options["dynamic_shapes"] = tuple(dict(open_axes) for _ in inputs) if open_axes else None
    else:
        options = {"dynamo": False, "dynamic_axes": {name: dict(open_axes) for name in named}}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module, inputs, str(path), input_names=list(named), opset_version=opset, **options
        )


def _folder() -> Path:
    if folder := os.environ.get("ORT_TRITON_ZOO"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ort-triton-zoo")


def _fingerprint(model: ZooModel) -> str:
    """Changes with anything that could change the file."""
    digest = hashlib.sha256(" ".join(map(version, _LIBRARIES)).encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    if model.weights_file:
        digest.update(model.weights_file.read_bytes())
    return digest.hexdigest()[:12]
