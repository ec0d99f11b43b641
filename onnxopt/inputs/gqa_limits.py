"""Restricts generated inputs to those on which onnxruntime's GroupQueryAttention is defined."""

from dataclasses import dataclass, replace

import onnx

from onnxopt.inputs.configs import InputConfig, Padding
from onnxopt.rewrites.ir.protos import iter_nodes


@dataclass(frozen=True)
class GqaLimits:
    has_window: bool  # its kernels then disagree at a prompt's padded positions
    min_past: int  # fills each `sliding_window_cache`, whose present is otherwise uninitialized

    def restrict(self, config: InputConfig) -> InputConfig:
        """A sequence's length is its mask's sum, and only a single one may extend a past by more
        than one token.
        """
        if self.min_past:
            config = replace(config, past=max(config.past, self.min_past), padding=Padding.NONE)
        if config.past and config.batch > 1:
            return replace(config, length=1)
        return replace(config, padding=Padding.NONE) if config.past or self.has_window else config


def find_gqa_limits(model: onnx.ModelProto) -> GqaLimits | None:
    nodes = (node for node in iter_nodes(model) if node.op_type == "GroupQueryAttention")
    if not (attributes := [{item.name: item.i for item in node.attribute} for node in nodes]):
        return None
    windows = [(a.get("local_window_size", 0), a.get("sliding_window_cache")) for a in attributes]
    return GqaLimits(
        any(size > 0 for size, _ in windows),
        max((size for size, is_bounded in windows if is_bounded), default=0),
    )
