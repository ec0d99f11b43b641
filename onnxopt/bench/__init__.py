"""`onnxopt bench`: latency, memory and per-node times, side by side."""

from onnxopt.bench.benchmark import BenchResult, Comparison, Measurement, bench
from onnxopt.bench.footprint import Footprint
from onnxopt.bench.generation import GenerationComparison, GenerationMeasurement, TokenRate
from onnxopt.bench.roofline import NodeTime
from onnxopt.profiling.hardware import Hardware
from onnxopt.profiling.timing import Latency

__all__ = [
    "BenchResult",
    "Comparison",
    "Footprint",
    "GenerationComparison",
    "GenerationMeasurement",
    "Hardware",
    "Latency",
    "Measurement",
    "NodeTime",
    "TokenRate",
    "bench",
]
