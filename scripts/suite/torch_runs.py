"""The backends that run through torch."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from onnxopt.inputs.samples import Feed
from onnxopt.runtime.devices import DeviceName
from suite.cases import AttentionCase, BatchedCase, LayerCase, LinearCase, ModelCase

WARM_UP_RUNS = 3


class TorchRun:
    """Makes each call in turn; on CUDA they are replayed from a graph."""

    def __init__(self, calls: Sequence[Callable[[], object]], device: DeviceName) -> None:
        import torch

        # These keep their operands alive, of which a graph holds only the addresses.
        self._calls = calls
        self._graph: Any = None
        for _ in range(WARM_UP_RUNS):  # nothing can start up or compile during a capture
            self()
        if device == "cuda":
            graph, self._synchronize = torch.cuda.CUDAGraph(), torch.cuda.synchronize
            with torch.cuda.graph(graph):
                self._outputs = [call() for call in calls]
            self._graph = graph

    def __call__(self) -> None:
        if self._graph is None:
            for call in self._calls:
                call()
        else:
            self._graph.replay()
            self._synchronize()


def configure_torch(threads: int | None) -> None:
    import torch

    torch.set_grad_enabled(False)
    torch.backends.cuda.matmul.allow_tf32 = True  # as onnxruntime does
    if threads:
        torch.set_num_threads(threads)


def make_layer_call(case: LayerCase, dtype: str, device: DeviceName) -> Callable[[], object]:
    """Fused attention, or else the bare GEMM with no epilogue."""
    import torch

    def make_random(*shape: int) -> Any:
        return torch.randn(shape, dtype=getattr(torch, dtype), device=device)

    match case:
        case LinearCase(rows, k, n):
            x, weight = make_random(math.prod(rows), k), make_random(n, k) * k**-0.5
            return partial(torch.nn.functional.linear, x, weight)
        case BatchedCase(batch, size):
            return partial(
                torch.bmm, make_random(batch, size, size), make_random(batch, size, size)
            )
        case AttentionCase():
            operands = [make_random(*case.shape) for _ in range(3)]
            return partial(torch.nn.functional.scaled_dot_product_attention, *operands)


def make_compiled_call(
    case: ModelCase, feed: Feed, dtype: str, device: DeviceName
) -> Callable[[], object]:
    """The network with random weights, compiled for this one shape, with images channels-last."""
    import torch

    from suite.networks import NETWORKS

    module = NETWORKS[case.network]("random").module.eval().to(device, getattr(torch, dtype))
    tensors = [torch.from_numpy(array).to(device) for array in feed.values()]
    if case.is_convolutional:
        module = module.to(memory_format=torch.channels_last)
        tensors = [tensor.contiguous(memory_format=torch.channels_last) for tensor in tensors]
    torch.compiler.reset()  # or it would stop compiling a class after eight shapes
    return partial(torch.compile(module, dynamic=False), *tensors)
