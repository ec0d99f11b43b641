"""Convolutional networks that transformers lacks, with random weights."""

from typing import Any

import torch
from torch import nn


def make_conv_block(
    inputs: int, outputs: int, size: int, stride: int = 1, activation: Any = nn.ReLU
) -> Any:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


def make_classifier(*features: Any, width: int) -> Any:
    return nn.Sequential(*features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000))


class Inception(nn.Module):  # type: ignore[misc]
    def __init__(self, inputs: int, widths: tuple[int, ...]) -> None:
        super().__init__()
        direct, reduce3, conv3, reduce5, conv5, pooled = widths
        self.branches = nn.ModuleList(
            [
                make_conv_block(inputs, direct, 1),
                nn.Sequential(
                    make_conv_block(inputs, reduce3, 1), make_conv_block(reduce3, conv3, 3)
                ),
                nn.Sequential(
                    make_conv_block(inputs, reduce5, 1), make_conv_block(reduce5, conv5, 5)
                ),
                nn.Sequential(nn.MaxPool2d(3, 1, 1), make_conv_block(inputs, pooled, 1)),
            ]
        )

    def forward(self, x: Any) -> Any:
        return torch.cat([branch(x) for branch in self.branches], 1)


def make_googlenet() -> Any:
    """As in table 1 of Szegedy et al., "Going deeper with convolutions"."""
    stages = [
        [(64, 96, 128, 16, 32, 32), (128, 128, 192, 32, 96, 64)],
        [
            (192, 96, 208, 16, 48, 64),
            (160, 112, 224, 24, 64, 64),
            (128, 128, 256, 24, 64, 64),
            (112, 144, 288, 32, 64, 64),
            (256, 160, 320, 32, 128, 128),
        ],
        [(256, 160, 320, 32, 128, 128), (384, 192, 384, 48, 128, 128)],
    ]
    halve = nn.MaxPool2d(3, 2, ceil_mode=True)
    layers = [
        make_conv_block(3, 64, 7, 2),
        halve,
        make_conv_block(64, 64, 1),
        make_conv_block(64, 192, 3),
    ]
    width = 192
    for stage in stages:
        layers.append(halve)
        for widths in stage:
            layers.append(Inception(width, widths))
            width = widths[0] + widths[2] + widths[4] + widths[5]
    return make_classifier(*layers, width=width)


class UNet(nn.Module):  # type: ignore[misc]
    """Its deepest level grows by a transposed convolution, and the others by interpolation."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256)) -> None:
        super().__init__()

        def make_double_conv(inputs: int, outputs: int) -> Any:
            return nn.Sequential(
                make_conv_block(inputs, outputs, 3), make_conv_block(outputs, outputs, 3)
            )

        self.down = nn.ModuleList(map(make_double_conv, (3, *widths), widths))
        pairs = list(zip(widths[:0:-1], widths[-2::-1], strict=True))
        self.up = nn.ModuleList(make_double_conv(deep + skip, skip) for deep, skip in pairs)
        self.grow = nn.ModuleList([nn.ConvTranspose2d(widths[-1], widths[-1], 2, 2)])
        self.grow.extend(nn.Upsample(scale_factor=2, mode="bilinear") for _ in pairs[1:])
        self.head = nn.Conv2d(widths[0], 4, 1)

    def forward(self, x: Any) -> Any:
        skips = [self.down[0](x)]
        for level in self.down[1:]:
            skips.append(level(nn.functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for grow, level in zip(self.grow, self.up, strict=True):
            x = level(torch.cat([skips.pop(), grow(x)], 1))
        return self.head(x)


def calibrate_batch_norm(module: Any, example: Any) -> Any:
    """Give each normalization the statistics of its input, or the signal fades with depth."""
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.weight.data.uniform_(0.4, 1.0)
            layer.bias.data.normal_(0.5, 0.1)
    with torch.no_grad():
        module.train()(example)
    return module.eval()
