"""The field's networks that no library has ready, or not with one tensor as their result."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional

from . import hugging_face
from .networks import CrossStage, conv_unit


class _Then(nn.Module):
    """A module, and a function of its input and its result."""

    def __init__(self, module: nn.Module, finish: Callable[[Tensor, Any], Tensor]) -> None:
        super().__init__()
        self.module, self.finish = module, finish

    def forward(self, x: Tensor) -> Tensor:
        return self.finish(x, self.module(x))


def residual(*layers: nn.Module) -> nn.Module:
    return _Then(nn.Sequential(*layers), torch.add)


def deeplab() -> nn.Module:
    model = torchvision.models.get_model("deeplabv3_resnet50", weights_backbone=None)
    # Random pictures all have one mean, and normalising that would magnify only rounding errors.
    model.classifier[0].convs[-1][2].eps = 1.0
    return _Then(model, lambda _, maps: maps["out"])


class _ClearWinners(nn.Module):
    """Spreads the best scores apart. Among random ones, rounding would decide which are chosen."""

    def __init__(self, cells: int, winners: int) -> None:
        super().__init__()
        self.lead = nn.Buffer(torch.zeros(cells, 1))
        self.lead[:: cells // winners, 0] = 32 * torch.arange(1, winners + 1)

    def forward(self, scores: Tensor) -> Tensor:
        return scores + self.lead


def rt_detr() -> nn.Module:
    detector = hugging_face.create("RTDetrForObjectDetection", {})
    inner, cells = detector.model.model, 80**2 + 40**2 + 20**2
    winners = _ClearWinners(cells, inner.config.num_queries)
    inner.enc_score_head = nn.Sequential(inner.enc_score_head, winners)
    return detector


def whisper_encoder(**config: int) -> nn.Module:
    return hugging_face.Transformer(hugging_face.create("WhisperModel", config).model.encoder)


class SplitDetector(nn.Module):
    """Decodes its boxes, as recent YOLOs do: each side is the mean of a distribution over bins."""

    def __init__(self, width: int = 32, bins: int = 16, classes: int = 80) -> None:
        super().__init__()
        widths, inner = [width << level for level in range(5)], 4 * width
        self.sizes = [4 * bins, classes]
        self.stem = conv_unit(3, width, 3, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(conv_unit(thin, wide, 3, 2), CrossStage(wide, wide, depth))
            for (thin, wide), depth in zip(pairwise(widths), (1, 2, 2, 1), strict=True)
        )
        self.heads = nn.ModuleList(
            nn.Sequential(
                conv_unit(level, inner, 3),
                conv_unit(inner, inner, 3),
                nn.Conv2d(inner, sum(self.sizes), 1),
            )
            for level in widths[2:]
        )
        self.distances = nn.Buffer(torch.arange(float(bins)).reshape(1, bins, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        x, cells = self.stages[0](self.stem(x)), []
        for stage, head in zip(self.stages[1:], self.heads, strict=True):
            x = stage(x)
            cells.append(head(x).flatten(2))
        boxes, scores = torch.cat(cells, dim=2).split(self.sizes, dim=1)
        shares = boxes.unflatten(1, (4, -1)).transpose(1, 2).softmax(1)
        sides = functional.conv2d(shares, self.distances).squeeze(1)
        return torch.cat([sides, scores.sigmoid()], dim=1)


class LineReader(nn.Module):
    """A CRNN: from a line of text, 32 pixels high, to the odds of each letter in each column."""

    def __init__(self, width: int = 64, letters: int = 6625) -> None:
        super().__init__()
        channels = 1, width, 2 * width, 4 * width, 4 * width
        strides = (2, 2), (2, 2), (2, 1), (2, 1)
        layers = zip(pairwise(channels), strides, strict=True)
        self.look = nn.Sequential(*(conv_unit(*sizes, 3, stride) for sizes, stride in layers))
        self.read = nn.LSTM(8 * width, 4 * width, num_layers=2, bidirectional=True)
        self.name = nn.Linear(8 * width, letters)

    def forward(self, x: Tensor) -> Tensor:
        states = self._states(self.look(x).flatten(1, 2).permute(2, 0, 1))
        return self.name(states).softmax(-1)

    def _states(self, columns: Tensor) -> Tensor:
        """Dynamo compiles nothing of a function that names an LSTM, so this is one by itself."""
        return self.read(columns)[0]


class _SpatialAttention(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.enter = nn.ModuleList(nn.Linear(channels, channels) for _ in "qkv")
        self.leave = nn.Linear(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        pixels = x.flatten(2).mT.unsqueeze(1)
        head = functional.scaled_dot_product_attention(*(each(pixels) for each in self.enter))
        return self.leave(head.squeeze(1)).mT.reshape_as(x)


def latent_decoder(width: int = 128) -> nn.Sequential:
    """Like a diffusion model's: it makes a picture eight times as wide as its four channels."""

    def step(inputs: int, outputs: int) -> nn.Sequential:
        return nn.Sequential(nn.GroupNorm(32, inputs), nn.SiLU(), same_size_conv(inputs, outputs))

    widest = 4 * width
    model = nn.Sequential(same_size_conv(4, widest))
    model.append(residual(nn.GroupNorm(32, widest), _SpatialAttention(widest)))
    for wide, thin in pairwise((widest, widest, 2 * width, width)):
        model.extend(residual(step(wide, wide), step(wide, wide)) for _ in range(2))
        model.extend([nn.Upsample(scale_factor=2), same_size_conv(wide, thin)])
    return model.append(step(width, 3))


def stylizer(width: int = 32, depth: int = 5) -> nn.Sequential:
    """Fast style transfer, with reflected borders and instance norms."""

    def step(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Sequential:
        return nn.Sequential(
            nn.ReflectionPad2d(size // 2),
            nn.Conv2d(inputs, outputs, size, stride),
            nn.InstanceNorm2d(outputs, affine=True),
            nn.ReLU(),
        )

    levels, widest = list(pairwise((width, 2 * width, 4 * width))), 4 * width
    model = nn.Sequential(step(3, width, 9), *(step(*level, stride=2) for level in levels))
    model.extend(residual(step(widest, widest), step(widest, widest)[:-1]) for _ in range(depth))
    for thin, wide in reversed(levels):
        model.extend([nn.Upsample(scale_factor=2), step(wide, thin)])
    return model.append(step(width, 3, 9)[:2])


def upscaler(width: int = 64, depth: int = 16, scale: int = 4) -> nn.Sequential:
    """Super-resolution by plain convolutions, whose last channels become pixels."""
    model = nn.Sequential()
    for inputs in (3, *[width] * depth):
        model.extend([same_size_conv(inputs, width), nn.PReLU(width)])
    return model.extend([same_size_conv(width, 3 * scale**2), nn.PixelShuffle(scale)])


def same_size_conv(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1)
