"""Running the check, and injecting a fault for it to detect."""

from onnx import TensorProto, helper

import onnxopt
from onnxopt.checking.checker import Checker
from onnxopt.custom_ops.nodes import is_fused
from onnxopt.progress import ignore_progress
from onnxopt.rewrites.pipeline import rewrite_model
from onnxopt.runtime.devices import Device

BFLOAT16 = helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16)


def check(reference, candidate, **options):
    return onnxopt.check(reference, candidate, device="cpu", threads=1, **options)


def inject_wrong_epilogue(model, *indices):
    """These nodes now compute Relu, while their stored definitions still say GELU."""
    fused = rewrite_model(model).model
    nodes = [node for node in fused.graph.node if is_fused(node) and node.op_type == "Linear"]
    for index in indices:
        epilogue = next(a for a in nodes[index].attribute if a.name == "epilogue")
        epilogue.s = epilogue.s.replace(b"gelu", b"relu")
    return fused, [node.name for node in nodes]


def get_checked_feeds(model):
    checker = Checker(model, Device(), None, None, None, 1, ignore_progress)
    return checker.reference.feeds
