"""Fuses ONNX graphs into checked custom ops that run inside onnxruntime."""

from importlib import import_module
from pkgutil import extend_path
from typing import TYPE_CHECKING, Any

# Python started in a checkout finds this directory first; the subpackages are installed elsewhere.
__path__ = extend_path(__path__, __name__)

if TYPE_CHECKING:
    from onnxopt import bench, testing
    from onnxopt.api.build import Build, build, check_build
    from onnxopt.api.directory import optimize_directory
    from onnxopt.api.explain import Explanation, FusedNode, explain
    from onnxopt.api.latency import LatencyComparison, LatencyResult
    from onnxopt.api.optimize import OptimizeResult, optimize
    from onnxopt.api.unfuse import UnfuseResult, unfuse
    from onnxopt.checking.checker import check
    from onnxopt.checking.comparison import Difference
    from onnxopt.checking.result import CheckFailed, CheckResult, Evidence, OutputResult
    from onnxopt.custom_ops.support.errors import OnnxoptError
    from onnxopt.decoding.decoder import Decoder, generate
    from onnxopt.precision.result import NodePrecision, PrecisionResult
    from onnxopt.profiling.coverage import Coverage, StandardOp, UnfusedNode
    from onnxopt.rewrites.ir.rule import NearMiss
    from onnxopt.rewrites.regions.conversion import RegionReport
    from onnxopt.runtime.graph_session import GraphSession
    from onnxopt.runtime.sessions import library_path, session, session_options
    from onnxopt.tuning.harness import Trial, Tuning
    from onnxopt.tuning.tuner import TuneResult, tune

__all__ = [
    "Build",
    "CheckFailed",
    "CheckResult",
    "Coverage",
    "Decoder",
    "Difference",
    "Evidence",
    "Explanation",
    "FusedNode",
    "GraphSession",
    "LatencyComparison",
    "LatencyResult",
    "NearMiss",
    "NodePrecision",
    "OnnxoptError",
    "OptimizeResult",
    "OutputResult",
    "PrecisionResult",
    "RegionReport",
    "StandardOp",
    "Trial",
    "TuneResult",
    "Tuning",
    "UnfuseResult",
    "UnfusedNode",
    "bench",
    "build",
    "check",
    "check_build",
    "explain",
    "generate",
    "library_path",
    "optimize",
    "optimize_directory",
    "session",
    "session_options",
    "testing",
    "tune",
    "unfuse",
]

_MODULES = {
    "Build": "api.build",
    "CheckFailed": "checking.result",
    "CheckResult": "checking.result",
    "Decoder": "decoding.decoder",
    "Difference": "checking.comparison",
    "Evidence": "checking.result",
    "Explanation": "api.explain",
    "FusedNode": "api.explain",
    "GraphSession": "runtime.graph_session",
    "LatencyComparison": "api.latency",
    "LatencyResult": "api.latency",
    "Coverage": "profiling.coverage",
    "StandardOp": "profiling.coverage",
    "UnfusedNode": "profiling.coverage",
    "NearMiss": "rewrites.ir.rule",
    "NodePrecision": "precision.result",
    "OnnxoptError": "custom_ops.support.errors",
    "OptimizeResult": "api.optimize",
    "OutputResult": "checking.result",
    "PrecisionResult": "precision.result",
    "RegionReport": "rewrites.regions.conversion",
    "Trial": "tuning.harness",
    "TuneResult": "tuning.tuner",
    "Tuning": "tuning.harness",
    "UnfuseResult": "api.unfuse",
    "build": "api.build",
    "check": "checking.checker",
    "check_build": "api.build",
    "explain": "api.explain",
    "generate": "decoding.decoder",
    "library_path": "runtime.sessions",
    "optimize": "api.optimize",
    "optimize_directory": "api.directory",
    "session": "runtime.sessions",
    "session_options": "runtime.sessions",
    "tune": "tuning.tuner",
    "unfuse": "api.unfuse",
}


def __getattr__(name: str) -> Any:
    """Import on first use: onnx and onnxruntime take longer to load than `--help` may."""
    if name in ("bench", "testing"):
        return import_module(f"onnxopt.{name}")
    if name in _MODULES:
        return getattr(import_module(f"onnxopt.{_MODULES[name]}"), name)
    raise AttributeError(f"module 'onnxopt' has no attribute {name!r}")
