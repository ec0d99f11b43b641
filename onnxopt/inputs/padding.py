"""Measures the padding in a feed."""

from collections.abc import Iterable

import numpy as np
import onnx

from onnxopt.custom_ops.nodes import read_spec
from onnxopt.custom_ops.schema import Attention
from onnxopt.inputs.samples import Feed
from onnxopt.rewrites.ir.protos import iter_fused_nodes


def compute_padding_share(feed: Feed, models: Iterable[onnx.ModelProto]) -> float | None:
    """The fraction of zeros in the [batch, length] masks, or None if the feed has none.

    Those are the inputs that a fused attention reads as its key mask, or else go by their names.
    """
    names = {
        node.input[spec.mask_input]
        for model in models
        for node in iter_fused_nodes(model)
        if isinstance(spec := read_spec(node), Attention) and spec.has_key_mask
    }
    arrays = {name: x for name, x in feed.items() if isinstance(x, np.ndarray) and x.ndim == 2}
    masks = [array for name, array in arrays.items() if name in names] or [
        array for name, array in arrays.items() if "attention_mask" in name.lower()
    ]
    size = sum(mask.size for mask in masks)
    return sum(int((mask == 0).sum()) for mask in masks) / size if size else None
