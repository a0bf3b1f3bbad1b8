"""From a name to a model, with its weights and its form. Finding one imports no framework."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from .architectures import ARCHITECTURES, Architecture

ATTENTIONS = ("sdpa", "eager")
PLAIN = "plain"
"""Attention with a ready-made additive mask or none, which ONNX Runtime's tools can fuse."""
LEAN = "lean"
"""The same masks with PyTorch's SDPA. When it is traced, the library builds full ones instead."""


class Calibrated(NamedTuple):
    """Arguments of `quantize_static`. With no op types, it quantises all that it can."""

    form: str
    activations: str
    op_types: Sequence[str] = ()


QUANTIZATIONS = {
    "qdq": Calibrated("QDQ", "QInt8"),
    "qdq-products": Calibrated("QDQ", "QInt8", ("Conv", "Gemm", "MatMul")),
    "qoperator": Calibrated("QOperator", "QUInt8"),
}
DYNAMIC = "dynamic"
"""It, or one of those, may follow a model's name and a colon."""

_TOKENIZER = "tokenizer.json"


@dataclass(frozen=True)
class ZooModel:
    """An architecture with a definite set of weights."""

    name: str
    weights_file: Path | None = None
    """A safetensors state dict, or a published ONNX file. Without one the weights are seeded."""
    weights: str = "seeded"
    """What reports call these weights."""
    tokenizer: Path | None = None
    """Without one, token ids are seeded."""
    attention: str = ATTENTIONS[0]
    length: int | None = None
    """A sequence length that was asked for, as in "bert@512"."""
    quantization: str | None = None
    """A form that was asked for, as in "resnet50:qdq"."""

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.name]

    @property
    def sizes(self) -> dict[str, int]:
        """The usual sizes of its open axes, besides the batch."""
        shape, axes = self.architecture.sample_shape, self.architecture.open_axes
        return {name: self.length or shape[axis - 1] for axis, name in axes.items()}

    @property
    def published(self) -> Path | None:
        """The ONNX file that stands in for an export."""
        file = self.weights_file
        return file if file and file.suffix == ".onnx" else None


def find_model(name: str, *, seeded: bool = False) -> ZooModel | Path:
    """The zoo model of this name, pretrained where that is possible, or else a user's file."""
    if name not in ARCHITECTURES and Path(name).is_file():
        return Path(name)
    sized, colon, form = name.partition(":")
    stem, at, size = sized.partition("@")
    if stem not in ARCHITECTURES:
        known = ", ".join(name for table in ARCHITECTURES.maps for name in table)
        raise ValueError(f"{name!r} is neither a file nor a zoo model ({known})")
    if colon and form not in (forms := [*QUANTIZATIONS, DYNAMIC]):
        raise ValueError(f"{name!r} needs one of {', '.join(forms)} after the colon")
    architecture, length = ARCHITECTURES[stem], int(size) if size.isdecimal() else None
    if at and not architecture.text:
        raise ValueError(f"{name!r} gives a sequence length, but {stem} reads no text")
    if at and architecture.text and not 1 <= (length or 0) <= architecture.text.longest:
        raise ValueError(f"{name!r} needs a length from 1 to {architecture.text.longest}")
    repository, weights = architecture.repository, architecture.hub_file
    names = [weights, *["config.json"] * architecture.is_transformer]
    names += [_TOKENIZER] * bool(architecture.text)
    model = ZooModel(stem, length=length, quantization=form or None)
    if repository and not seeded and (files := _download(repository, names)):
        tokenizer = files.get(_TOKENIZER)
        return replace(
            model, weights_file=files[weights], weights="pretrained", tokenizer=tokenizer
        )
    return model


def name_and_weights(model: ZooModel | Path) -> tuple[str, str]:
    if isinstance(model, Path):
        return str(model), "its own"
    name = f"{model.name}@{model.length}" if model.length else model.name
    name += f":{model.quantization}" if model.quantization else ""
    return name if model.attention == ATTENTIONS[0] else f"{name} {model.attention}", model.weights


def slow_imports(models: Sequence[ZooModel | Path]) -> list[str]:
    """What most workers for these models will import."""
    ours = __name__.partition(".")[0]
    modules = ["torch", f"{ours}.graph_rewrites", f"{ours}.ep.tuning.tuner"]
    built = [each for each in models if isinstance(each, ZooModel) and not each.published]
    if built:
        modules += ["torch._dynamo", "torch.onnx", "onnxscript.function_libs.torch_lib.ops"]
    if any(not model.architecture.is_transformer for model in built):
        modules += ["torchvision", "timm"]
    if any(model.architecture.is_transformer or model.architecture.batch for model in built):
        modules += ["transformers.modeling_utils", "transformers.generation.utils"]
    return modules


def require_extra(*modules: str) -> None:
    """Fail early, and in one line, when the `zoo` extra is not installed."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise RuntimeError(
            f"this needs {', '.join(missing)}: run `pip install '.[zoo]'` in ort-triton's folder"
        )


def _download(repository: str, files: Sequence[str]) -> dict[str, Path] | None:
    require_extra("huggingface_hub")
    import huggingface_hub as hub

    def fetch(file: str) -> str:
        if isinstance(cached := hub.try_to_load_from_cache(repository, file), str):
            return cached
        # A download retries for a long time when offline. This question is asked once.
        hub.get_hf_file_metadata(hub.hf_hub_url(repository, file), timeout=10)
        return hub.hf_hub_download(repository, file)

    try:
        return {file: Path(fetch(file)) for file in files}
    except Exception as error:  # Its type depends on which HTTP client the hub library uses.
        cause = type(error).__name__
        print(f"Cannot fetch {repository} ({cause}): using seeded weights.", file=sys.stderr)
        return None
