"""A zoo model's weights: from a file, or seeded so as to behave like trained ones."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from .catalog import ZooModel

DTYPES = {"fp32": torch.float32, "fp16": torch.float16}

_CALIBRATION_BATCH = 4
_BRANCH_SCALE = 0.25
"""For the scales that training starts at or near zero, which would hide their whole branch."""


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

    module.eval()
    norms = [layer for layer in module.modules() if isinstance(layer, nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0
        norm.train()
    if norms:
        module(torch.randn(_CALIBRATION_BATCH, *sample_shape, generator=random))
    return module.eval()


def _draw(layer: nn.Module, name: str, parameter: torch.Tensor, random: torch.Generator) -> None:
    if name == "bias" and isinstance(layer, nn.BatchNorm2d):
        # With activations centred on the ReLU's kink, each random layer amplifies the rounding
        # errors before it by a fifth, which a trained layer does not.
        parameter.uniform_(0.5, 1.5, generator=random).mul_(layer.weight)
    elif name == "bias":
        parameter.normal_(0, 0.1, generator=random)
    elif isinstance(layer, nn.ConvTranspose2d):
        fan_in = parameter[:, 0].numel() / (layer.stride[0] * layer.stride[1])
        parameter.normal_(0, fan_in**-0.5, generator=random)
    elif isinstance(layer, nn.Conv2d | nn.Linear):
        parameter.normal_(0, parameter[0].numel() ** -0.5, generator=random)
    elif parameter.ndim > 1 and parameter.shape[-1] > 1:  # Embeddings, and GPT-2's projections.
        parameter.normal_(0, max(parameter.shape) ** -0.5, generator=random)
    else:
        scale = _BRANCH_SCALE if parameter.abs().max() < 1e-3 else 1.0
        parameter.uniform_(0.5 * scale, 1.5 * scale, generator=random)
