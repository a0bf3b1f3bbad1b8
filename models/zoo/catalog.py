"""The tables of the zoo and of the field. Reading them imports no framework."""

from __future__ import annotations

import sys
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from ..feeds import MASK
from .text import Text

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
    batch: int | None = None
    """The one at which a field model is deployed."""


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


def _ours(name: str, **sizes: int) -> Callable[..., Any]:
    return _from(f".field_networks.{name}", **sizes)


def _library(class_name: str, **config: Any) -> Callable[..., Any]:
    return _hugging_face(class_name, config)


def _deployed(
    title: str, create: Callable[..., Any], batch: int, *shape: int, **open_axes: int
) -> Architecture:
    names = {axis: name for name, axis in open_axes.items()}
    return Architecture(title, create, shape, names, batch=batch)


def _on_ids(title: str, create: Callable[..., Any], batch: int, length: int) -> Architecture:
    text = Text(("input_ids",), vocabulary=30000, longest=length)
    return Architecture(title, create, (length,), {1: "sequence"}, text=text, batch=batch)


_WHISPER = _ours(
    "whisper_encoder",
    d_model=512,
    encoder_layers=6,
    encoder_attention_heads=8,
    encoder_ffn_dim=2048,
    decoder_attention_heads=8,
)
_LLAMA = _library(
    "LlamaModel",
    hidden_size=1024,
    intermediate_size=2816,
    num_hidden_layers=8,
    num_attention_heads=16,
    num_key_value_heads=4,
)
_DEBERTA = _library(
    "DebertaV2Model",
    vocab_size=32000,
    hidden_size=768,
    intermediate_size=3072,
    num_hidden_layers=6,
    num_attention_heads=12,
    relative_attention=True,
    position_buckets=256,
    pos_att_type=["p2c", "c2p"],
    share_att_key=True,
)
_SEGFORMER = _library("SegformerForSemanticSegmentation", num_labels=150)
_DEPTH_ANYTHING = _library("DepthAnythingForDepthEstimation")

FIELD = {
    "swin_t": _deployed("Swin-T", _timm("swin_tiny_patch4_window7_224"), 8, 3, 224, 224),
    "mobilevit_s": _deployed("MobileViT-S", _timm("mobilevit_s"), 8, 3, 256, 256),
    "shufflenet": _deployed("ShuffleNetV2", _torchvision("shufflenet_v2_x1_0"), 32, 3, 224, 224),
    "deeplabv3": _deployed("DeepLabV3", _ours("deeplab"), 2, 3, 512, 512),
    "segformer": _deployed("SegFormer-B0", _SEGFORMER, 4, 3, 512, 512, height=2, width=3),
    "depth_anything": _deployed("Depth Anything-S", _DEPTH_ANYTHING, 1, 3, 518, 518),
    "rt_detr": _deployed("RT-DETR", _ours("rt_detr"), 1, 3, 640, 640),
    "split_detector": _deployed(
        "Split detector", _ours("SplitDetector"), 8, 3, 640, 640, height=2, width=3
    ),
    "latent_decoder": _deployed("Latent decoder", _ours("latent_decoder"), 1, 4, 64, 64),
    "stylizer": _deployed("Stylizer", _ours("stylizer"), 1, 3, 512, 512),
    "upscaler": _deployed("Upscaler", _ours("upscaler"), 1, 3, 360, 640),
    "r3d_18": _deployed("R3D-18", _torchvision("r3d_18"), 4, 3, 16, 112, 112),
    "line_reader": _deployed("Line reader", _ours("LineReader"), 16, 1, 32, 320, width=3),
    "whisper_encoder": _deployed("Whisper-base encoder", _WHISPER, 4, 80, 3000),
    "wav2vec2": _deployed("wav2vec 2.0", _library("Wav2Vec2Model"), 1, 160000, samples=1),
    "hifigan": _deployed("HiFi-GAN", _library("SpeechT5HifiGan"), 1, 600, 80),
    "llama_prefill": _on_ids("Llama prefill", _LLAMA, 1, 2048),
    "modernbert": _on_ids("ModernBERT", _library("ModernBertModel", num_hidden_layers=6), 8, 1024),
    "deberta": _on_ids("DeBERTa", _DEBERTA, 8, 256),
    "t5_encoder": _on_ids("T5-small encoder", _library("T5EncoderModel"), 8, 512),
}
"""Architectures that people deploy, which move data in many more ways than the zoo's."""

EVERYDAY = (
    *("resnet50", "bert", "swin_t", "segformer", "depth_anything", "rt_detr", "split_detector"),
    *("whisper_encoder", "wav2vec2", "deberta", "modernbert", "line_reader"),
)
"""A cross-section of both, with large inputs and outputs among them."""

ARCHITECTURES = ChainMap(ZOO, FIELD)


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
        known = ", ".join([*ZOO, *FIELD])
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
    if any(model.architecture.is_transformer or model.name in FIELD for model in built):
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
