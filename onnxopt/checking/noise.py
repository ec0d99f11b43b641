"""The noise floor: how far outputs move when a rounding error perturbs weights and inputs."""

from typing import Any

import numpy as np
import onnx

from onnxopt.checking.comparison import FLOAT32_TOLERANCE, TOLERANCES
from onnxopt.inputs.samples import Feed, is_float
from onnxopt.rewrites.ir import protos
from onnxopt.rewrites.ir.constants import to_array
from onnxopt.rewrites.ir.weight_store import get_store, make_tensor
from onnxopt.runtime.upcast import upcast_model

# By default tolerance: the maximum relative perturbation, which moves one layer's result about as
# far as its kernel's rounding does. In float32 that comes from accumulation, not from the operands.
PERTURBATIONS = {
    FLOAT32_TOLERANCE: 2.0**-20,
    TOLERANCES["float16"]: 2.0**-10,
    TOLERANCES["bfloat16"]: 2.0**-7,
}
QUANTIZED_OPS = "DequantizeLinear", "DynamicQuantizeLinear", "MatMulInteger", "MatMulNBits"
TRIAL_COUNT = 2
NOISE_ALLOWANCE = 4  # noise varies from one trial to the next


def is_quantized(model: onnx.ModelProto) -> bool:
    return any(node.op_type in QUANTIZED_OPS for node in protos.iter_nodes(model))


def perturb_model(
    source: onnx.ModelProto, perturbation: float, rng: np.random.Generator
) -> onnx.ModelProto:
    model, store = protos.copy(upcast_model(source)), get_store(source)
    for tensor in protos.iter_weights(model):
        if tensor.data_type == onnx.TensorProto.FLOAT and len(tensor.dims) > 1:
            tensor.CopyFrom(
                make_tensor(
                    tensor.name, _perturb_values(to_array(tensor), perturbation, rng), store
                )
            )
    return model


def perturb_feed(feed: Feed, perturbation: float, rng: np.random.Generator) -> Feed:
    return {name: _perturb_values(value, perturbation, rng) for name, value in feed.items()}


def _perturb_values(values: Any, perturbation: float, rng: np.random.Generator) -> Any:
    """Vectors and integer values are unchanged, since they may be settings, masks or indices."""
    if not isinstance(values, np.ndarray) or values.ndim < 2 or not is_float(values.dtype):
        return values
    if values.dtype == np.float64:
        return values  # no kernel of ours rounds it
    float32_values = values.astype(np.float32)
    multipliers = 1 + np.float32(perturbation) * (
        2 * rng.random(float32_values.shape, np.float32) - 1
    )
    return np.where(
        float32_values == np.round(float32_values), float32_values, float32_values * multipliers
    )
