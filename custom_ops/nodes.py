"""Reads the specs of fused ONNX nodes, and packs weights."""

from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from .schema import (
    DOMAIN,
    OPS,
    PANEL_WIDTH,
    ElementType,
    Linear,
    Op,
    TensorType,
    parse_attributes,
)
from .support.errors import OnnxoptError


def to_numpy_dtype(element_type: TensorType) -> np.dtype[Any]:
    return onnx.helper.tensor_dtype_to_np_dtype(element_type.onnx_type)


def to_element_type(dtype: np.dtype[Any]) -> ElementType | None:
    """None for a type that no kernel handles."""
    return next((member for member in ElementType if to_numpy_dtype(member) == dtype), None)


def is_fused(node: onnx.NodeProto) -> bool:
    return node.domain == DOMAIN


def read_spec(node: onnx.NodeProto) -> Op:
    """Validate a fused node's attributes; nothing else from a model reaches a kernel's source."""
    try:
        values = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
        spec = parse_attributes(
            OPS[node.op_type],
            {name: v.decode() if isinstance(v, bytes) else v for name, v in values.items()},
        )
        if (len(node.input), len(node.output)) != (len(spec.input_types), spec.output_count):
            raise ValueError(
                f"{len(node.input)} inputs and {len(node.output)} outputs, "
                f"expected {len(spec.input_types)} and {spec.output_count}"
            )
        return spec
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise make_malformed_error(node, error) from error


def make_malformed_error(node: onnx.NodeProto, cause: Exception) -> OnnxoptError:
    return OnnxoptError(
        f"The {DOMAIN} node {node.name!r} is malformed or from a newer release ({cause}).\n"
        "Upgrade onnxopt, or optimize the original model again."
    )


def pack_panels(weight: NDArray[Any]) -> NDArray[Any]:
    """Rearrange a [K, N] weight as WeightLayout.PANELS."""
    in_features, out_features = weight.shape
    if padding := -out_features % PANEL_WIDTH:
        weight = np.pad(weight, ((0, 0), (0, padding)))
    return np.ascontiguousarray(weight.reshape(in_features, -1, PANEL_WIDTH).transpose(1, 0, 2))


def unpack_panels(panels: NDArray[Any], out_features: int) -> NDArray[Any]:
    """The inverse of `pack_panels`."""
    return panels.transpose(1, 0, 2).reshape(panels.shape[1], -1)[:, :out_features]


def pack_gated_panels(first: NDArray[Any], second: NDArray[Any]) -> NDArray[Any]:
    """The weight of a gated Linear, from the [K, N] weights of its two GEMMs."""
    pairs = np.stack([pack_panels(first), pack_panels(second)], axis=1)
    return pairs.reshape(-1, *pairs.shape[2:])


def pack_rows(matrices: list[NDArray[Any]]) -> NDArray[Any]:
    """Panels, from the [N, K] matrix of one GEMM or of each of a gated Linear's two."""
    columns = [matrix.T for matrix in matrices]
    return pack_gated_panels(*columns) if len(columns) == 2 else pack_panels(*columns)


def get_panels_shape(spec: Linear) -> tuple[int, int, int]:
    panels = -(-spec.out_features // PANEL_WIDTH)
    return panels * (1 + spec.is_gated), spec.in_features, PANEL_WIDTH
