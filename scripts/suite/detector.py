"""A detector with the topology of YOLOv8, and random weights."""

from typing import Any

import torch
from torch import nn

from suite.vision import make_conv_block

STRIDES = 8, 16, 32
BOX_BINS, CLASS_COUNT = 16, 80


def make_silu_conv(inputs: int, outputs: int, size: int = 1, stride: int = 1) -> Any:
    return make_conv_block(inputs, outputs, size, stride, activation=nn.SiLU)


class SplitStage(nn.Module):  # type: ignore[misc]
    """Runs bottlenecks on half of the channels, and concatenates every intermediate result."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1, is_residual: bool = False):
        super().__init__()
        half, self.is_residual = outputs // 2, is_residual
        self.first = make_silu_conv(inputs, outputs)
        self.last = make_silu_conv((2 + depth) * half, outputs)
        self.blocks = nn.ModuleList(
            nn.Sequential(make_silu_conv(half, half, 3), make_silu_conv(half, half, 3))
            for _ in range(depth)
        )

    def forward(self, x: Any) -> Any:
        parts = list(self.first(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(parts[-1] + block(parts[-1]) if self.is_residual else block(parts[-1]))
        return self.last(torch.cat(parts, 1))


class PyramidPooling(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.last = make_silu_conv(width, width // 2), make_silu_conv(2 * width, width)

    def forward(self, x: Any) -> Any:
        parts = [self.first(x)]
        for _ in range(3):
            parts.append(nn.functional.max_pool2d(parts[-1], 5, 1, 2))
        return self.last(torch.cat(parts, 1))


def make_downsampling_stage(inputs: int, depth: int) -> Any:
    stage = SplitStage(2 * inputs, 2 * inputs, depth, is_residual=True)
    return nn.Sequential(make_silu_conv(inputs, 2 * inputs, 3, 2), stage)


def make_head(inputs: int, hidden: int, outputs: int) -> Any:
    convs = make_silu_conv(inputs, hidden, 3), make_silu_conv(hidden, hidden, 3)
    return nn.Sequential(*convs, nn.Conv2d(hidden, outputs, 1))


class Detector(nn.Module):  # type: ignore[misc]
    """Maps images to [batch, 84, anchors]: a box in pixels, then the scores of the classes.

    A `stem_width` of 32 gives YOLOv8s.
    """

    def __init__(self, stem_width: int, image_size: int) -> None:
        super().__init__()
        widths = narrow, medium, wide = [stem_width * factor for factor in (4, 8, 16)]
        stem = make_silu_conv(3, stem_width, 3, 2), make_downsampling_stage(stem_width, 1)
        self.backbone = nn.ModuleList(
            [
                nn.Sequential(*stem, make_downsampling_stage(2 * stem_width, 2)),
                make_downsampling_stage(narrow, 2),
                nn.Sequential(make_downsampling_stage(medium, 1), PyramidPooling(wide)),
            ]
        )
        pairs = (narrow, medium), (medium, wide)
        self.top_down = nn.ModuleList(SplitStage(fine + coarse, fine) for fine, coarse in pairs)
        self.downsample = nn.ModuleList(make_silu_conv(fine, fine, 3, 2) for fine, _ in pairs)
        self.bottom_up = nn.ModuleList(SplitStage(fine + coarse, coarse) for fine, coarse in pairs)
        self.box_heads = nn.ModuleList(make_head(w, 2 * stem_width, 4 * BOX_BINS) for w in widths)
        self.score_heads = nn.ModuleList(make_head(w, narrow, CLASS_COUNT) for w in widths)
        self.expectation = nn.Conv2d(BOX_BINS, 1, 1, bias=False)
        self.expectation.weight.data = torch.arange(float(BOX_BINS)).view(1, -1, 1, 1)
        anchors, strides = [], []
        for stride in STRIDES:
            centers = torch.arange(image_size // stride) + 0.5
            anchors.append(torch.stack(torch.meshgrid(centers, centers, indexing="xy")).flatten(1))
            strides.append(torch.full((1, len(centers) ** 2), float(stride)))
        self.register_buffer("anchors", torch.cat(anchors, 1)[None])
        self.register_buffer("strides", torch.cat(strides, 1))

    def extract_features(self, x: Any) -> list[Any]:
        levels = [x := stage(x) for stage in self.backbone]
        for index in 1, 0:
            coarse = nn.functional.interpolate(levels[index + 1], scale_factor=2)
            levels[index] = self.top_down[index](torch.cat([coarse, levels[index]], 1))
        for index in 0, 1:
            fine = self.downsample[index](levels[index])
            levels[index + 1] = self.bottom_up[index](torch.cat([fine, levels[index + 1]], 1))
        return levels

    def forward(self, images: Any) -> Any:
        levels = zip(self.extract_features(images), self.box_heads, self.score_heads, strict=True)
        predictions = [torch.cat([box(x), score(x)], 1).flatten(2) for x, box, score in levels]
        bins, scores = torch.cat(predictions, 2).split((4 * BOX_BINS, CLASS_COUNT), 1)
        anchor_count = self.strides.shape[1]
        distribution = bins.view(-1, 4, BOX_BINS, anchor_count).transpose(2, 1).softmax(1)
        before, after = self.expectation(distribution).view(-1, 4, anchor_count).chunk(2, 1)
        low, high = self.anchors - before, self.anchors + after
        boxes = torch.cat([(low + high) / 2, high - low], 1) * self.strides
        return torch.cat([boxes, scores.sigmoid()], 1)
