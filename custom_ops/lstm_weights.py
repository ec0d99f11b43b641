"""Packs and quantizes an LSTM's weights."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .nodes import pack_panels
from .quantization import QuantizedWeight, quantize_weight
from .schema import LSTM, PANEL_WIDTH, CellType


def interleave_gates(values: NDArray[Any], cell: CellType) -> NDArray[Any]:
    """Reorders the last axis from gate-major to the stored column order."""
    gates = values.reshape(-1, cell.gate_count, values.shape[-1] // cell.gate_count)
    padded = np.pad(gates, ((0, 0), (0, 0), (0, -gates.shape[-1] % PANEL_WIDTH)))
    groups = padded.reshape(len(gates), cell.gate_count, -1, PANEL_WIDTH).swapaxes(1, 2)
    return groups.reshape(*values.shape[:-1], -1)


def pack_lstm_weight(matrices: Iterable[NDArray[Any]], cell: CellType) -> NDArray[Any]:
    """Each matrix is [K, gates * hidden_size], in the order of `LSTM.gemm_k_sizes`."""
    panels = (pack_panels(interleave_gates(matrix, cell)) for matrix in matrices)
    return np.concatenate([part.reshape(-1, PANEL_WIDTH) for part in panels])


def pack_lstm_bias(bias: NDArray[Any], cell: CellType) -> NDArray[Any]:
    """`bias` is [layers * directions, 2, gates * hidden_size]: the input's, then the state's."""
    interleaved = interleave_gates(bias.astype(np.float64), cell)
    rows = interleaved.reshape(len(bias), -1) if cell is CellType.GRU else interleaved.sum(axis=1)
    return rows.astype(np.float32)


def quantize_lstm_weight(
    weight: NDArray[Any], spec: LSTM, activation_rms: NDArray[Any] | None = None
) -> QuantizedWeight:
    """Converts the stored float weight to `spec.format`.

    `activation_rms` has an entry for each input feature. Hidden states need none, since they all
    lie between -1 and 1.
    """
    panels = spec.columns // PANEL_WIDTH
    matrices = np.split(weight, panels * np.cumsum(spec.gemm_k_sizes[:-1]))
    parts = []
    for index, (matrix, layout) in enumerate(zip(matrices, spec.quantized_layouts, strict=True)):
        reads_input = index in range(0, 2 * spec.direction_count, 2)
        stored = matrix.reshape(panels, -1, PANEL_WIDTH)
        values, scales, smoothing_scales = quantize_weight(
            stored, layout, activation_rms if reads_input else None
        )
        parts.append((np.concatenate(values), np.concatenate(scales), smoothing_scales))
    return QuantizedWeight(*map(np.concatenate, zip(*parts, strict=True)))
