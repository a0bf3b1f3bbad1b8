"""The held-out set's networks that no library has ready, or not ready to be seeded."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from .field_networks import residual, same_size_conv


def mlp_mixer() -> nn.Module:
    mixer: Any = timm.create_model("mixer_b16_224")
    mixer.head.reset_parameters()  # From zero it would be seeded so small as to hide all errors.
    return mixer


class VolumeUNet(nn.Module):
    """Segments a medical scan, as nnU-Net does: strided convolutions down, transposed ones up."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256, 320), organs: int = 14) -> None:
        super().__init__()
        levels = list(pairwise(widths))
        self.enter = _volume_stage(1, widths[0])
        self.down = nn.ModuleList(_volume_stage(thin, wide, stride=2) for thin, wide in levels)
        self.up = nn.ModuleList(nn.ConvTranspose3d(wide, thin, 2, 2) for thin, wide in levels[::-1])
        self.merge = nn.ModuleList(_volume_stage(2 * thin, thin) for thin, _ in levels[::-1])
        self.leave = nn.Conv3d(widths[0], organs, 1)

    def forward(self, x: Tensor) -> Tensor:
        x, skips = self.enter(x), []
        for down in self.down:
            skips.append(x)
            x = down(x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([up(x), skips.pop()], dim=1))
        return self.leave(x)


def _volume_stage(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    stage = nn.Sequential()
    for channels, step in ((inputs, stride), (outputs, 1)):
        stage.append(nn.Conv3d(channels, outputs, 3, step, padding=1))
        stage.extend([nn.InstanceNorm3d(outputs, affine=True), nn.LeakyReLU()])
    return stage


class _Damped(nn.Sequential):
    """Adds a fifth of its layers' result to their input."""

    def forward(self, x: Tensor) -> Tensor:
        return x + 0.2 * super().forward(x)


class _DenseBlock(nn.Module):
    """Each of five convolutions reads the input and the results of all before it."""

    def __init__(self, width: int, growth: int) -> None:
        super().__init__()
        self.grow = nn.ModuleList(same_size_conv(width + n * growth, growth) for n in range(4))
        self.leave = same_size_conv(width + 4 * growth, width)

    def forward(self, x: Tensor) -> Tensor:
        parts = [x]
        for grow in self.grow:
            parts.append(functional.leaky_relu(grow(torch.cat(parts, dim=1)), 0.2))
        return self.leave(torch.cat(parts, dim=1))


def dense_upscaler(width: int = 64, growth: int = 32, depth: int = 4) -> nn.Sequential:
    """Like ESRGAN's generator: residual blocks of three dense ones, and then two doublings."""
    blocks = (
        _Damped(*(_Damped(_DenseBlock(width, growth)) for _ in range(3))) for _ in range(depth)
    )
    model = nn.Sequential(same_size_conv(3, width), residual(*blocks, same_size_conv(width, width)))
    for _ in range(2):
        model.extend([nn.Upsample(scale_factor=2), same_size_conv(width, width), nn.LeakyReLU(0.2)])
    return model.extend([same_size_conv(width, width), nn.LeakyReLU(0.2), same_size_conv(width, 3)])


def _normed_conv(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.GroupNorm(32, inputs), nn.SiLU(), same_size_conv(inputs, outputs))


class _Attention(nn.Module):
    """Among the tokens, or from them to a context."""

    def __init__(self, width: int, context_width: int, head_size: int = 64) -> None:
        super().__init__()
        self.head_size = head_size
        self.norm = nn.LayerNorm(width)
        self.enter = nn.ModuleList(
            nn.Linear(inputs, width, bias=False) for inputs in (width, context_width, context_width)
        )
        self.leave = nn.Linear(width, width)

    def forward(self, tokens: Tensor, context: Tensor | None = None) -> Tensor:
        normed = self.norm(tokens)
        seen = normed if context is None else context
        query, key, value = (
            project(source).unflatten(2, (-1, self.head_size)).transpose(1, 2)
            for project, source in zip(self.enter, (normed, seen, seen), strict=True)
        )
        heads = functional.scaled_dot_product_attention(query, key, value)
        return tokens + self.leave(heads.transpose(1, 2).flatten(2))


class _PixelTransformer(nn.Module):
    """Self-attention, attention to the text, and a GEGLU."""

    def __init__(self, width: int, text_width: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(32, width)
        self.enter, self.leave = nn.Linear(width, width), nn.Linear(width, width)
        self.among_pixels, self.to_text = _Attention(width, width), _Attention(width, text_width)
        self.widen = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 8 * width))
        self.narrow = nn.Linear(4 * width, width)

    def forward(self, x: Tensor, text: Tensor) -> Tensor:
        tokens = self.enter(self.norm(x).flatten(2).mT)
        tokens = self.to_text(self.among_pixels(tokens), text)
        values, gates = self.widen(tokens).chunk(2, dim=-1)
        tokens = tokens + self.narrow(values * functional.gelu(gates))
        return x + self.leave(tokens).mT.reshape_as(x)


class _DenoisingBlock(nn.Module):
    """A residual block that is told the time, and a transformer if it has a text to read."""

    def __init__(self, inputs: int, outputs: int, time_width: int, text_width: int | None) -> None:
        super().__init__()
        self.first, self.second = _normed_conv(inputs, outputs), _normed_conv(outputs, outputs)
        self.shift = nn.Sequential(nn.SiLU(), nn.Linear(time_width, outputs))
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)
        self.transformer = _PixelTransformer(outputs, text_width) if text_width else None

    def forward(self, x: Tensor, time: Tensor, text: Tensor) -> Tensor:
        x = self.shortcut(x) + self.second(self.first(x) + self.shift(time)[:, :, None, None])
        return x if self.transformer is None else self.transformer(x, text)


class Denoiser(nn.Module):
    """A latent diffusion model's U-Net, with attention below its first level, as in SDXL.

    Its time and its text are made from a corner of the input, so that no runtime can fold the
    layers that read them.
    """

    def __init__(
        self, widths: tuple[int, ...] = (128, 256, 512), words: int = 77, text_width: int = 768
    ) -> None:
        super().__init__()
        first, last, time_width = widths[0], widths[-1], 4 * widths[0]

        def block(inputs: int, outputs: int) -> nn.Module:
            attends = outputs != first
            return _DenoisingBlock(inputs, outputs, time_width, text_width if attends else None)

        self.words = words
        self.time = nn.Sequential(
            nn.Linear(4, time_width), nn.SiLU(), nn.Linear(time_width, time_width)
        )
        self.text = nn.Linear(4, text_width)
        self.enter = same_size_conv(4, first)
        self.down = nn.ModuleList(block(*sizes) for sizes in pairwise((first, *widths)))
        self.shrink = nn.ModuleList(nn.Conv2d(each, each, 3, 2, padding=1) for each in widths[:-1])
        self.middle = block(last, last)
        self.grow = nn.ModuleList(
            nn.Sequential(nn.Upsample(scale_factor=2), same_size_conv(each, each))
            for each in widths[:0:-1]
        )
        self.up = nn.ModuleList(
            block(below + width, width) for below, width in pairwise((last, *widths[::-1]))
        )
        self.leave = _normed_conv(first, 4)

    def forward(self, x: Tensor) -> Tensor:
        corner = x.flatten(2)[:, :, : self.words].mT
        time, text = self.time(corner[:, 0]), self.text(corner)
        x, skips = self.enter(x), []
        for level, down in enumerate(self.down):
            x = down(self.shrink[level - 1](x) if level else x, time, text)
            skips.append(x)
        x = self.middle(x, time, text)
        for level, up in enumerate(self.up):
            x = self.grow[level - 1](x) if level else x
            x = up(torch.cat([x, skips.pop()], dim=1), time, text)
        return self.leave(x)
