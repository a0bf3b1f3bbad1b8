"""The zoo's own networks: a YOLO-style detector, a U-Net and a DCGAN generator."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional


def conv_unit(
    inputs: int,
    outputs: int,
    size: int = 1,
    stride: int | tuple[int, int] = 1,
    activation: type[nn.Module] = nn.SiLU,
) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


class CrossStage(nn.Module):
    """Half of the channels pass through residual blocks, and every step's result is kept."""

    def __init__(self, inputs: int, outputs: int, depth: int) -> None:
        super().__init__()
        half = outputs // 2
        self.enter = conv_unit(inputs, outputs)
        self.blocks = nn.ModuleList(
            nn.Sequential(conv_unit(half, half, 3), conv_unit(half, half, 3)) for _ in range(depth)
        )
        self.leave = conv_unit((2 + depth) * half, outputs)

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.enter(x).chunk(2, dim=1))
        for block in self.blocks:
            parts.append(parts[-1] + block(parts[-1]))
        return self.leave(torch.cat(parts, dim=1))


class _PoolPyramid(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.enter = conv_unit(channels, channels // 2)
        self.leave = conv_unit(2 * channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        parts = [self.enter(x)]
        for _ in range(3):
            parts.append(functional.max_pool2d(parts[-1], 5, stride=1, padding=2))
        return self.leave(torch.cat(parts, dim=1))


class Detector(nn.Module):
    """A backbone, a top-down then bottom-up neck, and raw predictions at strides 8, 16 and 32."""

    def __init__(self, width: int = 32, depth: int = 2, predictions: int = 85) -> None:
        super().__init__()

        def stage(inputs: int) -> nn.Sequential:
            outputs = 2 * inputs
            return nn.Sequential(
                conv_unit(inputs, outputs, 3, 2), CrossStage(outputs, outputs, depth)
            )

        fine, middle, coarse = levels = (4 * width, 8 * width, 16 * width)
        self.to_fine = nn.Sequential(conv_unit(3, width, 3, 2), stage(width), stage(2 * width))
        self.to_middle = stage(fine)
        self.to_coarse = nn.Sequential(stage(middle), _PoolPyramid(coarse))
        self.enlarge = nn.Upsample(scale_factor=2)
        self.middle_from_coarse = CrossStage(coarse + middle, middle, 1)
        self.fine_from_middle = CrossStage(middle + fine, fine, 1)
        self.shrink_fine = conv_unit(fine, fine, 3, 2)
        self.middle_from_fine = CrossStage(fine + middle, middle, 1)
        self.shrink_middle = conv_unit(middle, middle, 3, 2)
        self.coarse_from_middle = CrossStage(middle + coarse, coarse, 1)
        self.heads = nn.ModuleList(
            nn.Sequential(conv_unit(level, fine, 3), nn.Conv2d(fine, predictions, 1))
            for level in levels
        )

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        fine = self.to_fine(x)
        middle = self.to_middle(fine)
        coarse = self.to_coarse(middle)
        middle = self.middle_from_coarse(torch.cat([self.enlarge(coarse), middle], dim=1))
        fine = self.fine_from_middle(torch.cat([self.enlarge(middle), fine], dim=1))
        middle = self.middle_from_fine(torch.cat([self.shrink_fine(fine), middle], dim=1))
        coarse = self.coarse_from_middle(torch.cat([self.shrink_middle(middle), coarse], dim=1))
        levels = (fine, middle, coarse)
        return tuple(head(level) for head, level in zip(self.heads, levels, strict=True))


class UNet(nn.Module):
    """Takes any height and width: what pooling drops from an odd size is padded back."""

    def __init__(self, width: int = 32, depth: int = 4, classes: int = 2) -> None:
        super().__init__()

        def block(inputs: int, outputs: int) -> nn.Sequential:
            return nn.Sequential(
                conv_unit(inputs, outputs, 3, activation=nn.ReLU),
                conv_unit(outputs, outputs, 3, activation=nn.ReLU),
            )

        steps = list(pairwise(width << level for level in range(depth + 1)))
        self.enter = block(3, width)
        self.down = nn.ModuleList(nn.Sequential(nn.MaxPool2d(2), block(*step)) for step in steps)
        self.up = nn.ModuleList(nn.ConvTranspose2d(wide, thin, 2, 2) for thin, wide in steps[::-1])
        self.merge = nn.ModuleList(block(wide, thin) for thin, wide in steps[::-1])
        self.leave = nn.Conv2d(width, classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        x, skips = self.enter(x), []
        for down in self.down:
            skips.append(x)
            x = down(x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x, skip = up(x), skips.pop()
            x = functional.pad(x, (0, skip.shape[3] - x.shape[3], 0, skip.shape[2] - x.shape[2]))
            x = merge(torch.cat([skip, x], dim=1))
        return self.leave(x)


def generator(width: int = 64, latent: int = 100) -> nn.Sequential:
    """Turns a latent vector into a 64x64 picture."""
    layers: list[nn.Module] = []
    channels = [latent, 8 * width, 4 * width, 2 * width, width]
    for index, (inputs, outputs) in enumerate(pairwise(channels)):
        stride, padding = (2, 1) if index else (1, 0)
        enlarge = nn.ConvTranspose2d(inputs, outputs, 4, stride, padding, bias=False)
        layers += [enlarge, nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.ConvTranspose2d(width, 3, 4, 2, 1, bias=False), nn.Tanh())
