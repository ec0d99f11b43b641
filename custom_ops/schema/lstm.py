"""LSTM, which also runs GRUs."""

import math
from dataclasses import dataclass, field
from enum import StrEnum, auto

from .base import PANEL_WIDTH, Shapes, list_enabled, require, require_sizes, stored_as
from .formats import QuantizedLayout, WithWeight
from .types import ElementType, Format, IndexType, Precision, TensorType

LSTM_GATES = 4  # input, output, forget and cell, in that order, as in ONNX
GRU_GATES = 3  # update, reset and candidate
MAX_LAYERS = 1024


class CellType(StrEnum):
    """In upper case, the name of ONNX's op."""

    LSTM = auto()
    GRU = auto()  # with linear_before_reset=1

    @property
    def gate_count(self) -> int:
        return GRU_GATES if self is CellType.GRU else LSTM_GATES

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("hidden",) if self is CellType.GRU else ("hidden", "cell")


class Direction(StrEnum):
    FORWARD = auto()
    REVERSE = auto()
    BIDIRECTIONAL = auto()  # forward, then reverse


class SequenceLayout(StrEnum):
    TIME_MAJOR = auto()  # [steps, batch, features]
    BATCH_MAJOR = auto()  # [batch, steps, features]


@dataclass(frozen=True)
class LSTM(WithWeight):
    """A stack of ONNX's plain LSTMs. Inputs: weight, bias, input, [lengths], [hidden, cell].

    A layer's output has its directions side by side, and is the next layer's input. The node's
    outputs are the last layer's and, with `outputs_states`, the final hidden and cell states.
    States are [layers * directions, batch, hidden_size] in the output's type, and default to zero.

    A sequence with a length ends there, in both directions. Its later outputs are zero, and so are
    the final states of an empty one.

    The weight is [rows, PANEL_WIDTH]. For each layer and direction it holds two matrices in panels:
    the one for the layer's input, then the one for its hidden state. Their columns take the hidden
    units PANEL_WIDTH at a time, padded with zeros, with a panel for each gate. The bias is
    [layers * directions, columns], in float32.

    A GRU has no cell state. Its bias has twice as many columns: the input's, then the hidden
    state's, which the reset gate scales.

    In an integer format, each matrix is stored as a QuantizedLayout of its own. Their values,
    scales and smoothing scales are concatenated, without the panel axis. The last two are the
    node's last inputs.
    """

    SIGNATURE = (
        "lstm-{input_type}-{weight_type}-{output_type}"
        "-k{in_features:d}-h{hidden_size:d}-l{layers:d}-{direction}[cell?-{cell}]"
    )
    OPTIONAL = (*WithWeight.OPTIONAL, "cell")
    PRECISIONS = (Precision.FP16, Precision.BF16, Precision.INT16, Precision.INT8)
    BIAS_INPUT, DATA_INPUT, LENGTHS_INPUT = 2, 3, 4
    MAX_OUTPUT_COUNT = 3

    in_features: int
    hidden_size: int
    layers: int
    input_type: ElementType
    weight_type: ElementType
    output_type: ElementType
    direction: Direction = Direction.FORWARD
    input_layout: SequenceLayout = SequenceLayout.TIME_MAJOR
    output_layout: SequenceLayout = SequenceLayout.TIME_MAJOR
    has_lengths: bool = False
    has_initial_states: bool = False
    outputs_states: bool = field(default=False, metadata=stored_as("keeps_states"))
    format: Format = Format.FLOAT
    cell: CellType = CellType.LSTM

    def __post_init__(self) -> None:
        require_sizes(
            in_features=self.in_features, hidden_size=self.hidden_size, columns=self.columns
        )
        require(
            0 < self.layers <= MAX_LAYERS, f"layers={self.layers} is not between 1 and {MAX_LAYERS}"
        )
        require_sizes(weight_rows=self.weight_rows)
        require(
            self.format in (Format.FLOAT, Format.INT16, Format.INT8),
            f"format={self.format} is not supported by LSTM",
        )

    @property
    def direction_count(self) -> int:
        return 2 if self.direction is Direction.BIDIRECTIONAL else 1

    @property
    def out_features(self) -> int:
        return self.direction_count * self.hidden_size

    @property
    def columns(self) -> int:
        return self.cell.gate_count * PANEL_WIDTH * -(-self.hidden_size // PANEL_WIDTH)

    @property
    def required_opset(self) -> int | None:
        return 4 if self.cell is CellType.GRU else None

    @property
    def gemm_k_sizes(self) -> list[int]:
        """The reduction length of each matrix, in the order in which they are stored."""
        inputs = [self.in_features] + [self.out_features] * (self.layers - 1)
        return [size for k in inputs for size in (k, self.hidden_size) * self.direction_count]

    @property
    def weight_rows(self) -> int:
        return sum(self.gemm_k_sizes) * self.columns // PANEL_WIDTH

    @property
    def quantized_layouts(self) -> list[QuantizedLayout]:
        return [QuantizedLayout(self.format, self.columns, gemm_k) for gemm_k in self.gemm_k_sizes]

    @property
    def input_types(self) -> list[TensorType]:
        is_quantized = self.format is not Format.FLOAT
        return [
            self.output_type,
            self.format if is_quantized else self.weight_type,
            ElementType.F32,
            self.input_type,
            *[IndexType.I32] * self.has_lengths,
            *[self.output_type] * len(self.state_inputs),
            *[ElementType.F32] * (2 * is_quantized),
        ]

    @property
    def output_count(self) -> int:
        return 1 + len(self.cell.state_names) * self.outputs_states

    @property
    def quantized_layout(self) -> QuantizedLayout:
        return QuantizedLayout(self.format, self.columns, self.in_features)

    @property
    def state_inputs(self) -> range:
        first = self.LENGTHS_INPUT + self.has_lengths
        return range(first, first + len(self.cell.state_names) * self.has_initial_states)

    @property
    def scales_input(self) -> int:
        return self.state_inputs.stop

    def count_multiply_adds(self, inputs: Shapes, outputs: Shapes) -> int:
        unit_count = math.prod(outputs[0]) // self.direction_count
        return unit_count * self.cell.gate_count * sum(self.gemm_k_sizes)

    def describe(self) -> list[str]:
        options = {
            "GRU cells": self.cell is CellType.GRU,
            "lengths": self.has_lengths,
            "initial states": self.has_initial_states,
            "final states": self.outputs_states,
            "batch-major input": self.input_layout is SequenceLayout.BATCH_MAJOR,
            "batch-major output": self.output_layout is SequenceLayout.BATCH_MAJOR,
        }
        return [
            f"{self._describe_type()} {self.in_features} -> {self.hidden_size}",
            f"{self.layers} layer{'s' * (self.layers > 1)}",
            self.direction,
            *list_enabled(options),
        ]
