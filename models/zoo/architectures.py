"""The tables of the zoo, the field and the held-out set. Reading them imports no framework."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import Any

from ..feeds import MASK
from .text import Text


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
    """The one at which a model of the field or the held-out set is deployed."""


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

_CLIP = _library("CLIPVisionModelWithProjection")
_CONFORMER = _library(
    "Wav2Vec2ConformerModel",
    hidden_size=512,
    intermediate_size=2048,
    num_hidden_layers=6,
    num_attention_heads=8,
    hidden_act="swish",
)

HELD_OUT = {
    "regnety": _deployed("RegNetY-3.2GF", _timm("regnety_032"), 16, 3, 224, 224),
    "efficientnetv2_s": _deployed("EfficientNetV2-S", _timm("efficientnetv2_s"), 8, 3, 384, 384),
    "maxvit_t": _deployed("MaxViT-T", _timm("maxvit_tiny_tf_224"), 8, 3, 224, 224),
    "mlp_mixer": _deployed("MLP-Mixer B/16", _from(".held_out_networks.mlp_mixer"), 8, 3, 224, 224),
    "clip_image": _deployed("CLIP ViT-B/32", _CLIP, 16, 3, 224, 224),
    "mobilebert": _on_ids("MobileBERT", _library("MobileBertModel"), 8, 128),
    "conformer": _deployed("Conformer", _CONFORMER, 2, 160000),
    "volume_unet": _deployed("3-D U-Net", _from(".held_out_networks.VolumeUNet"), 1, 1, 96, 96, 96),
    "dense_upscaler": _deployed(
        "ESRGAN-style", _from(".held_out_networks.dense_upscaler"), 1, 3, 256, 256
    ),
    "denoiser": _deployed("Diffusion U-Net", _from(".held_out_networks.Denoiser"), 2, 4, 64, 64),
}
"""Run as the field is. They show the speed on unseen models, so nothing may be tuned for them."""

EVERYDAY = (
    *("resnet50", "bert", "swin_t", "segformer", "depth_anything", "rt_detr", "split_detector"),
    *("whisper_encoder", "wav2vec2", "deberta", "modernbert", "line_reader"),
)
"""A cross-section of the zoo and the field, with large inputs and outputs among them."""

ARCHITECTURES = ChainMap(ZOO, FIELD, HELD_OUT)
