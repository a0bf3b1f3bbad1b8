"""A zoo model's weights: from a file, or seeded so as to behave like trained ones."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from .catalog import ZooModel

DTYPES = {"fp32": torch.float32, "fp16": torch.float16}

_BATCH_NORM = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d
_CALIBRATION_BATCH = 4
_BRANCH_SCALE = 0.25
"""For the scales that training starts at or near zero, which would hide their whole branch."""
_UNNORMED_BRANCH_SCALE = 0.02
"""For a branch that grows through many sums of its own, with no norm among them."""
_STEERING_SCALE = 0.02
"""For the matrices that it starts at zero. They say where to sample, which magnifies errors."""


def build(model: ZooModel) -> nn.Module:
    """The fp32 torch module, ready for inference."""
    if model.architecture.is_transformer:
        folder = model.weights_file and model.weights_file.parent
        module = model.architecture.create(attention=model.attention, folder=folder)
        return module if folder else seed(module, model.architecture.sample_shape)
    module = model.architecture.create()
    if model.weights_file is None:
        return seed(module, model.architecture.sample_shape)
    try:
        module.load_state_dict(load_file(model.weights_file))
    except (SafetensorError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise ValueError(f"{model.weights_file} holds no {model.name} weights: {cause}") from None
    return module.eval()


@torch.no_grad()
def seed(module: nn.Module, sample_shape: Sequence[int]) -> nn.Module:
    """Draw every parameter afresh, then measure BatchNorm's statistics on random inputs."""
    random = torch.Generator().manual_seed(0)
    for layer in module.modules():
        for name, parameter in layer.named_parameters(recurse=False):
            _draw(layer, name, parameter, random)
    for layer in module.modules():
        _rescale(layer)
    for buffer in module.buffers():
        if buffer.is_floating_point():  # Far positions magnify the rounding of a rotary frequency.
            buffer.copy_(buffer.half())

    module.eval()
    norms = [layer for layer in module.modules() if isinstance(layer, _BATCH_NORM)]
    for norm in norms:
        norm.momentum = 1.0
        norm.train()
    if norms:
        module(torch.randn(_CALIBRATION_BATCH, *sample_shape, generator=random))
    return module.eval()


def _rescale(layer: nn.Module) -> None:
    """Where a model leaves it to training to keep its values in range."""
    if head_size := getattr(layer, "key_value_proj_dim", None):
        layer.get_parameter("q.weight").mul_(head_size**-0.5)  # T5 does not scale its scores.
    # MobileBERT has no norms, to lift its words above the biases or to hold its sums down.
    if hasattr(layer, "trigram_input"):
        words = layer.get_parameter("word_embeddings.weight")
        words.div_(words.std())
    if hasattr(layer, "bottleneck") and hasattr(layer, "dense"):
        layer.get_parameter("bottleneck.dense.weight").mul_(_UNNORMED_BRANCH_SCALE)


def _draw(layer: nn.Module, name: str, parameter: torch.Tensor, random: torch.Generator) -> None:
    if name == "bias" and isinstance(layer, _BATCH_NORM):
        # With activations centred on the ReLU's kink, each random layer amplifies the rounding
        # errors before it by a fifth, which a trained layer does not.
        parameter.uniform_(0.5, 1.5, generator=random).mul_(layer.weight)
    elif name.startswith("bias"):
        parameter.normal_(0, 0.1, generator=random)
    elif isinstance(layer, nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d):
        fan_in = parameter[:, 0].numel() / math.prod(layer.stride)
        parameter.normal_(0, fan_in**-0.5, generator=random)
    elif isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.Linear):
        scale = 1.0 if parameter.any() else _STEERING_SCALE
        parameter.normal_(0, scale * parameter[0].numel() ** -0.5, generator=random)
    elif parameter.ndim > 1 and parameter.shape[-1] > 1:  # Embeddings, and GPT-2's projections.
        parameter.normal_(0, max(parameter.shape) ** -0.5, generator=random)
    else:
        scale = _BRANCH_SCALE if parameter.abs().max() < 1e-3 else 1.0
        parameter.uniform_(0.5 * scale, 1.5 * scale, generator=random)
