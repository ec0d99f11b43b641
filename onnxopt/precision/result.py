"""The result of a precision search."""

from dataclasses import dataclass


@dataclass(frozen=True)
class NodePrecision:
    name: str
    op: str
    precision: str  # the model's own is f32, f16 or bf16
    error: float | None  # of the model's outputs with only this node lowered, if measured
    reason: str  # why its precision is not lower


@dataclass(frozen=True)
class PrecisionResult:
    requested: str
    nodes: tuple[NodePrecision, ...]
    searched_samples: int
    searched_error: float
    confirming_samples: int
    confirming_error: float
    top1_agreement: dict[
        str, float
    ]  # for outputs that are scores, on the user's samples or their variants
    generated_samples: int = 0  # of the searched and confirming ones: synthetic, or perturbed
