"""The table of zoo models. Reading it imports no framework."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..feeds import MASK
from .text import Text

ATTENTIONS = ("sdpa", "eager")
PLAIN = "plain"
"""Attention with a ready-made additive mask or none, which ONNX Runtime's tools can fuse."""
LEAN = "lean"
"""The same masks with PyTorch's SDPA. When it is traced, the library builds full ones instead."""

_TOKENIZER = "tokenizer.json"


@dataclass(frozen=True)
class Architecture:
    title: str
    create: Callable[..., Any]
    """Makes the torch module, with arbitrary weights."""
    sample_shape: tuple[int, ...] = (3, 224, 224)
    open_axes: Mapping[int, str] = field(default_factory=dict)
    """Input axes, besides the batch, that a dynamic export leaves open."""
    repository: str | None = None
    """Where on huggingface.co its pretrained weights are."""
    hub_file: str = "model.safetensors"
    """The weights, or a published ONNX file."""
    is_transformer: bool = False
    """If so, `create` takes the kind of `attention`, and a `folder` to load."""
    text: Text | None = None


def _from(function: str, *args: Any, **kwargs: Any) -> Callable[..., Any]:
    """A call that is made, and whose module is imported, only when the model is built."""
    module, _, name = function.rpartition(".")
    return lambda **more: getattr(import_module(module, __package__), name)(*args, **kwargs, **more)


_timm = partial(_from, "timm.create_model")
_torchvision = partial(_from, "torchvision.models.get_model")
_hugging_face = partial(_from, ".hugging_face.create")
_language_model = partial(
    Architecture, sample_shape=(128,), open_axes={1: "sequence"}, is_transformer=True, text=Text()
)

_MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}

ZOO = {
    "resnet18": Architecture("ResNet-18", _timm("resnet18"), repository="timm/resnet18.a1_in1k"),
    "resnet50": Architecture("ResNet-50", _timm("resnet50"), repository="timm/resnet50.a1_in1k"),
    "resnext50": Architecture(
        "ResNeXt-50", _torchvision("resnext50_32x4d", zero_init_residual=True)
    ),
    "mobilenetv2": Architecture("MobileNetV2", _torchvision("mobilenet_v2")),
    "mobilenetv3": Architecture("MobileNetV3-L", _torchvision("mobilenet_v3_large")),
    "efficientnet_b0": Architecture("EfficientNet-B0", _torchvision("efficientnet_b0")),
    "convnext_tiny": Architecture("ConvNeXt-T", _torchvision("convnext_tiny")),
    "densenet121": Architecture("DenseNet-121", _torchvision("densenet121")),
    "inception_v3": Architecture(
        "Inception-v3",
        _torchvision("inception_v3", aux_logits=False, init_weights=False),
        (3, 299, 299),
    ),
    "cspdarknet53": Architecture("CSPDarknet-53", _timm("cspdarknet53"), (3, 256, 256)),
    "yolo": Architecture("YOLO-style", _from(".networks.Detector"), (3, 320, 320)),
    "unet": Architecture(
        "U-Net", _from(".networks.UNet"), (3, 256, 256), {2: "height", 3: "width"}
    ),
    "dcgan": Architecture("DCGAN generator", _from(".networks.generator"), (100, 1, 1)),
    "bert": _language_model(
        "BERT-base",
        _hugging_face("BertModel", {}, add_pooling_layer=False),
        repository="google-bert/bert-base-uncased",
    ),
    "vit": Architecture(
        "ViT-B/16",
        _hugging_face("ViTForImageClassification", {"num_labels": 1000}),
        repository="google/vit-base-patch16-224",
        is_transformer=True,
    ),
    "gpt2": _language_model(
        "GPT-2",
        _hugging_face("GPT2LMHeadModel", {}),
        repository="openai-community/gpt2",
        text=Text(("input_ids", MASK), vocabulary=50257, padding=50256, longest=1024),
    ),
    "minilm": _language_model(
        "MiniLM-L6",
        _hugging_face("BertModel", _MINILM, add_pooling_layer=False),
        repository="Xenova/all-MiniLM-L6-v2",
        hub_file="onnx/model.onnx",
    ),
}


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

    @property
    def architecture(self) -> Architecture:
        return ZOO[self.name]

    @property
    def published(self) -> Path | None:
        """The ONNX file that stands in for an export."""
        file = self.weights_file
        return file if file and file.suffix == ".onnx" else None


def find_model(name: str, *, seeded: bool = False) -> ZooModel | Path:
    """The zoo model of this name, pretrained where that is possible, or else a user's file."""
    if name not in ZOO and Path(name).is_file():
        return Path(name)
    stem, at, size = name.partition("@")
    if stem not in ZOO:
        raise ValueError(f"{name!r} is neither a file nor a zoo model ({', '.join(ZOO)})")
    architecture, length = ZOO[stem], int(size) if size.isdecimal() else None
    if at and not architecture.text:
        raise ValueError(f"{name!r} gives a sequence length, but {stem} reads no text")
    if at and architecture.text and not 1 <= (length or 0) <= architecture.text.longest:
        raise ValueError(f"{name!r} needs a length from 1 to {architecture.text.longest}")
    repository, weights = architecture.repository, architecture.hub_file
    names = [weights, *["config.json"] * architecture.is_transformer]
    names += [_TOKENIZER] * bool(architecture.text)
    if repository and not seeded and (files := _download(repository, names)):
        return ZooModel(stem, files[weights], "pretrained", files.get(_TOKENIZER), length=length)
    return ZooModel(stem, length=length)


def name_and_weights(model: ZooModel | Path) -> tuple[str, str]:
    if isinstance(model, Path):
        return str(model), "its own"
    name = f"{model.name}@{model.length}" if model.length else model.name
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
    if any(model.architecture.is_transformer for model in built):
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
