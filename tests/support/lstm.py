"""One-node LSTM models with float64 reference results."""

from dataclasses import dataclass

import numpy as np

from onnxopt.custom_ops.lstm_weights import pack_lstm_bias, pack_lstm_weight, quantize_lstm_weight
from onnxopt.custom_ops.schema import LSTM, CellType, Direction, ElementType, Format, SequenceLayout
from tests.support.single_node import make_random_values, make_single_node_model, upcast_bfloat16

INPUT_GAIN = 2.5  # with less, the input attenuates across a deep stack
QUANTIZED_INPUTS = "weight", "scales", "smoothing_scales"


def make_lstm_spec(
    in_features,
    hidden_size,
    layers=1,
    direction="forward",
    dtype="f32",
    weight=None,
    output=None,
    input_layout="time_major",
    output_layout="time_major",
    format="float",
    cell="lstm",
    **flags,
):
    types = map(ElementType, (dtype, weight or dtype, output or dtype))
    layouts = map(SequenceLayout, (input_layout, output_layout))
    return LSTM(
        in_features,
        hidden_size,
        layers,
        *types,
        Direction(direction),
        *layouts,
        format=Format(format),
        cell=CellType(cell),
        **flags,
    )


def _swap_to_time_major(values, layout):
    """The transpose is its own inverse."""
    return values if layout is SequenceLayout.TIME_MAJOR else values.swapaxes(0, 1)


def _sigmoid(x):
    return 0.5 + 0.5 * np.tanh(0.5 * x)


@dataclass
class LstmCase:
    """Its model reads x, [lengths], [initial_hidden, initial_cell] and writes y, [hidden, cell]."""

    spec: LSTM
    seed: int = 0

    def __post_init__(self):
        self._rng = rng = np.random.default_rng(self.seed)
        spec, width = self.spec, self.spec.cell.gate_count * self.spec.hidden_size
        gains = (INPUT_GAIN, 0.7) * (spec.layers * spec.direction_count)
        self.matrices = [
            make_random_values(rng, (k_size, width), spec.weight_type, gain / np.sqrt(k_size))
            for k_size, gain in zip(spec.gemm_k_sizes, gains, strict=True)
        ]
        self.bias = make_random_values(
            rng, (spec.layers * spec.direction_count, width), ElementType.F32, 0.2
        )
        self.recurrent_bias = self.bias[:, ::-1] * (spec.cell is CellType.GRU)
        self.initial_names = [f"initial_{name}" for name in spec.cell.state_names]

    def make_constants(self):
        constants = {
            "weight": pack_lstm_weight(self.matrices, self.spec.cell),
            "bias": pack_lstm_bias(np.stack([self.bias, self.recurrent_bias], 1), self.spec.cell),
        }
        if self.spec.format is not Format.FLOAT:
            constants |= zip(
                QUANTIZED_INPUTS,
                quantize_lstm_weight(constants["weight"], self.spec),
                strict=True,
            )
        return constants

    def make_model(self):
        names = ["weight", "bias", "x"] + ["lengths"] * self.spec.has_lengths
        names += self.initial_names * self.spec.has_initial_states
        names += QUANTIZED_INPUTS[1:] * (self.spec.format is not Format.FLOAT)
        return make_single_node_model(
            self.spec, names, self.make_constants(), ("y", "hidden", "cell")
        )

    def make_feed(self, steps, batch, lengths=None):
        """Unless given, lengths are sequence_lengths from 0 to `steps`."""
        spec, rng = self.spec, self._rng
        x = make_random_values(rng, (steps, batch, spec.in_features), spec.input_type)
        feed = {"x": np.ascontiguousarray(_swap_to_time_major(x, spec.input_layout))}
        if spec.has_lengths:
            sequence_lengths = rng.integers(0, steps + 1, batch) if lengths is None else lengths
            feed["lengths"] = np.asarray(sequence_lengths, np.int32)
        for name in self.initial_names * spec.has_initial_states:
            shape = spec.layers * spec.direction_count, batch, spec.hidden_size
            feed[name] = make_random_values(rng, shape, spec.output_type, 0.5)
        return upcast_bfloat16(feed)

    def compute_expected(self, feed):
        """A list with each of the node's outputs."""
        spec, states = self.spec, []
        x = _swap_to_time_major(feed["x"], spec.input_layout).astype(np.float64)
        for layer in range(spec.layers):
            directions = [
                self._run_direction(feed, x, layer, direction)
                for direction in range(spec.direction_count)
            ]
            x = np.concatenate([direction[0] for direction in directions], axis=-1)
            states += [direction[1:] for direction in directions]
        outputs = [_swap_to_time_major(x, spec.output_layout), *np.stack(states, axis=1)]
        return outputs[: spec.output_count]

    def _run_direction(self, feed, x, layer, direction):
        spec, (steps, batch, _) = self.spec, x.shape
        index = layer * spec.direction_count + direction
        input_weight, recurrent_weight = (
            m.astype(np.float64) for m in self.matrices[2 * index :][:2]
        )
        zeros = np.zeros((spec.layers * spec.direction_count, batch, spec.hidden_size))
        h, c = (feed.get(f"initial_{n}", zeros)[index].astype(float) for n in ("hidden", "cell"))
        lengths = feed.get("lengths", np.full(batch, steps))[:, None]
        y = np.zeros((steps, batch, spec.hidden_size))
        backwards = direction == 1 or spec.direction is Direction.REVERSE
        for t in range(steps)[:: -1 if backwards else 1]:
            input_terms = x[t] @ input_weight + self.bias[index]
            hidden_terms = h @ recurrent_weight + self.recurrent_bias[index]
            if spec.cell is CellType.GRU:
                z, r, _ = np.split(_sigmoid(input_terms + hidden_terms), 3, axis=-1)
                candidate = slice(2 * spec.hidden_size, None)
                n = np.tanh(input_terms[:, candidate] + r * hidden_terms[:, candidate])
                h = np.where(t < lengths, (1 - z) * n + z * h, h)
            else:
                i, o, f, g = np.split(input_terms + hidden_terms, 4, axis=-1)
                c = np.where(t < lengths, _sigmoid(f) * c + _sigmoid(i) * np.tanh(g), c)
                h = np.where(t < lengths, _sigmoid(o) * np.tanh(c), h)
            y[t] = np.where(t < lengths, h, 0)
        return y, np.where(lengths > 0, h, 0), np.where(lengths > 0, c, 0)
