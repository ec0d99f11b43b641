"""LSTMs in standard ONNX, in the pattern variants of PyTorch's exporters and TensorFlow."""

import numpy as np

from tests.support.lstm import INPUT_GAIN


def add_axes_op(b, op_type, x, *axes):
    return b.op(op_type, x, b.ints(*axes)) if b.opset >= 13 else b.op(op_type, x, axes=axes)


def add_slice(b, x, start, end, axis=0):
    return b.op("Slice", x, b.ints(start), b.ints(end), b.ints(axis))


def add_split(b, x, count, axis):
    parts = {"num_outputs": count} if b.opset >= 18 else {}
    return b.multi_output_op("Split", count, x, axis=axis, **parts)


def add_zeros(b, x, axis, *shape):
    """Zeros of `shape`, in which None stands for that axis of x."""
    size = add_slice(b, b.op("Shape", x), axis, axis + 1)
    sizes = b.op("Concat", *(size if n is None else b.ints(n) for n in shape), axis=0)
    return b.op("Expand", 0.0, sizes)


def add_weight(b, *shape, k_size, gain=1.0):
    return b.param(*shape, std=gain / np.sqrt(k_size))


def add_lstm_node(b, x, width, hidden, *others, exporter="ts", direction="forward", **attrs):
    """One layer's three outputs. `others` are its lengths and initial states."""
    direction_count = 1 + (direction == "bidirectional")

    def add_matrix(k_size, gain):
        if exporter == "ts":
            return add_weight(b, direction_count, 4 * hidden, k_size, k_size=k_size, gain=gain)
        stored = [
            add_weight(b, 4 * hidden, k_size, k_size=k_size, gain=gain)
            for _ in range(direction_count)
        ]
        gates = (
            [add_slice(b, w, g * hidden, (g + 1) * hidden) for g in (0, 3, 1, 2)] for w in stored
        )
        per_direction = [
            add_axes_op(b, "Unsqueeze", b.op("Concat", *parts, axis=0), 0) for parts in gates
        ]
        return per_direction[0] if direction_count == 1 else b.op("Concat", *per_direction, axis=0)

    params = (
        add_matrix(width, INPUT_GAIN),
        add_matrix(hidden, 0.7),
        b.param(direction_count, 8 * hidden, std=0.2),
    )
    return b.multi_output_op(
        "LSTM", 3, x, *params, *others, hidden_size=hidden, direction=direction, **attrs
    )


def add_gru_node(b, x, width, hidden, *others, direction="forward", **attrs):
    """One layer's two outputs. `others` are its lengths and initial state."""
    direction_count = 1 + (direction == "bidirectional")
    params = (
        add_weight(b, direction_count, 3 * hidden, width, k_size=width, gain=INPUT_GAIN),
        add_weight(b, direction_count, 3 * hidden, hidden, k_size=hidden, gain=0.7),
        b.param(direction_count, 6 * hidden, std=0.2),
    )
    attrs = {"hidden_size": hidden, "direction": direction, "linear_before_reset": 1} | attrs
    return b.multi_output_op("GRU", 2, x, *params, *others, **attrs)


def merge_directions(b, y, exporter="ts", direction_count=1):
    if exporter == "ts" and direction_count == 1:
        return add_axes_op(b, "Squeeze", y, 1)
    transposed = b.op("Transpose", y, perm=[0, 2, 1, 3])
    if exporter == "ts":
        return b.op("Reshape", transposed, b.ints(0, 0, -1))
    sizes = [add_slice(b, b.op("Shape", transposed), axis, axis + 1) for axis in range(4)]
    return b.op("Reshape", transposed, b.op("Concat", *sizes[:2], b.op("Mul", *sizes[2:]), axis=0))


def add_torch_lstm(
    b, x, width, hidden, layers, exporter, direction="forward", lengths="", states=None
):
    """`torch.nn.LSTM` on a time-major input: the output, and the final hidden and cell states."""
    direction_count, final = 1 + (direction == "bidirectional"), []
    states = states or 2 * [add_zeros(b, x, 1, layers * direction_count, None, hidden)]
    for layer in range(layers):
        layer_states = (
            add_slice(b, state, layer * direction_count, (layer + 1) * direction_count)
            for state in states
        )
        y, *last = add_lstm_node(
            b, x, width, hidden, lengths, *layer_states, exporter=exporter, direction=direction
        )
        x, width = merge_directions(b, y, exporter, direction_count), direction_count * hidden
        final.append(last)
    return x, *(
        b.op("Concat", *per_direction, axis=0) for per_direction in zip(*final, strict=True)
    )


class Cell:
    """One layer's weights. A call adds a step, and returns its hidden and cell states.

    The styles are `torch` (LSTMCell), `tensorflow` (BasicLSTMCell), `gates` (a MatMul for each
    gate and operand) and `keras` (the same, from slices of two weights).
    """

    def __init__(self, b, width, hidden, style):
        self.b, self.size, self.style = b, hidden, style
        gains = (width, INPUT_GAIN), (hidden, 0.7)
        if style == "torch":
            self.weights = [add_weight(b, 4 * hidden, k, k_size=k, gain=gain) for k, gain in gains]
        elif style == "tensorflow":
            rows = [b.random(k, 4 * hidden, std=gain / np.sqrt(k)) for k, gain in gains]
            self.weights = [b.const(np.concatenate(rows))]
        elif style == "keras":
            whole = [add_weight(b, k, 4 * hidden, k_size=k, gain=gain) for k, gain in gains]
            bounds = [(g * hidden, (g + 1) * hidden) for g in range(4)]
            self.weights = [[add_slice(b, w, *bound, 1) for w in whole] for bound in bounds]
        else:
            self.weights = [
                [add_weight(b, k, hidden, k_size=k, gain=gain) for k, gain in gains]
                for _ in range(4)
            ]
        size = 4 * hidden if style in ("torch", "tensorflow") else hidden
        count = {"torch": 2, "tensorflow": 1}.get(style, 4)
        self.biases = [b.param(size, std=0.2) for _ in range(count)]

    def add_gates(self, x, h):
        """The input, forget, candidate and output gates, before their activations."""
        b = self.b
        if self.style == "torch":
            terms = zip((x, h), self.weights, self.biases, strict=True)
            return add_split(b, b.op("Add", *(b.op("Gemm", *t, transB=1) for t in terms)), 4, 1)
        if self.style == "tensorflow":
            matmul = b.op("MatMul", b.op("Concat", x, h, axis=1), self.weights[0])
            i, g, f, o = add_split(b, b.op("Add", matmul, self.biases[0]), 4, 1)
            return i, b.op("Add", f, 1.0), g, o
        return [
            b.op("Add", b.op("Add", b.op("MatMul", x, w), bias), b.op("MatMul", h, r))
            for (w, r), bias in zip(self.weights, self.biases, strict=True)
        ]

    def __call__(self, x, h, c):
        b = self.b
        i, f, g, o = self.add_gates(x, h)
        order = -1 if self.style == "tensorflow" else 1
        retained = b.op("Mul", *(b.op("Sigmoid", f), c)[::order])
        c = b.op("Add", *(retained, b.op("Mul", b.op("Sigmoid", i), b.op("Tanh", g)))[::order])
        return b.op("Mul", *(b.op("Sigmoid", o), b.op("Tanh", c))[::order]), c


def unstack(b, x, steps, axis=0, style="torch"):
    if style == "torch":
        return [b.op("Gather", x, b.const(t, np.int64), axis=axis) for t in range(steps)]
    return [add_axes_op(b, "Squeeze", part, axis) for part in add_split(b, x, steps, axis)]


def stack(b, steps, axis=0):
    return b.op("Concat", *(add_axes_op(b, "Unsqueeze", step, axis) for step in steps), axis=axis)


def unroll(b, cells, inputs, states=None):
    """The top layer's output at each step, and each layer's final hidden and cell states."""
    states = states or [2 * [add_zeros(b, inputs[0], 0, None, cell.size)] for cell in cells]
    states, outputs = list(states), []
    for x in inputs:
        for layer, cell in enumerate(cells):
            states[layer] = cell(x, *states[layer])
            x = states[layer][0]
        outputs.append(x)
    return outputs, states


def add_unrolled_lstm(b, x, width, hidden, layers, steps, style, axis=0):
    cells = [Cell(b, hidden if layer else width, hidden, style) for layer in range(layers)]
    return stack(b, unroll(b, cells, unstack(b, x, steps, axis, style))[0], axis)
