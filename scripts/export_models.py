#!/usr/bin/env python3
"""Export the suite's models to ONNX. Needs onnxopt's `suite` extra.

A name is NETWORK_EXPORTER, with _half appended for float16: minilm_dynamo, bert_ts_half.
The networks are minilm, embedder, reranker, bert, bert_large, gpt2, vit, whisper_enc and resnet50,
which have published weights, and resnet18, mobilenetv2, googlenet, unet, efficientnet, convnext,
swin, yolo, detr, diffusion, lstm, lstm_unrolled, gru, deberta, modernbert, llama, qwen3 and
nomic_bert, with random ones.
minilm_int8, resnet50_int8 and resnet50_uint8 then go through onnxruntime's quantizer. reranker_o3
goes through Optimum's optimizer, which is installed into onnxopt's cache.
The exporters are dynamo and ts (TorchScript). Models that already exist are kept.
"""

import argparse
import re
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import onnx
import torch
import transformers
from suite.cases import MODEL_CASES, get_export_name
from suite.networks import NETWORKS, SPATIAL_AXES, Network, Weights

DEFAULT_DIRECTORY = Path(__file__).resolve().parent.parent / "models"
DEFAULT_NAMES = list({get_export_name(c, "dynamo"): c for c in MODEL_CASES if not c.gpu_only})
NAME = re.compile(rf"({'|'.join(NETWORKS)})_(dynamo|ts)(_half)?")


def export_model(name: str, weights: Weights, directory: Path) -> None:
    network_name, exporter, half = NAME.findall(name)[0]
    torch.manual_seed(0)
    network = NETWORKS[network_name](weights)
    with tempfile.TemporaryDirectory(dir=directory, prefix=".exporting-") as temp_directory:
        path = Path(temp_directory) / f"{name}.onnx"
        if network.export:
            network.export(path)
        else:
            export_with_torch(network, exporter, bool(half), path)
        if network.postprocess:
            network.postprocess(path, {key: x.numpy() for key, x in network.inputs.items()})
        path.rename(directory / path.name)


def export_with_torch(network: Network, exporter: str, is_half: bool, path: Path) -> None:
    module, examples = network.module.eval(), list(network.inputs.values())
    if is_half:
        module = module.half()
        examples = [tensor.half() if tensor.is_floating_point() else tensor for tensor in examples]
        if exporter == "ts" and hasattr(getattr(module, "model", None), "set_attn_implementation"):
            # This exporter gives sdpa's mask float32 constants, and the graph is then invalid.
            module.model.set_attn_implementation("eager")
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, tuple(examples), path, **get_exporter_options(network, exporter))
    if exporter == "dynamo":
        strip_stack_traces(path)
    onnx.checker.check_model(path, full_check=True)


def get_exporter_options(network: Network, exporter: str) -> dict[str, Any]:
    names, axes = list(network.inputs), network.dynamic_axes
    output_names = [network.output, *network.other_outputs]
    options: dict[str, Any] = {"input_names": names, "output_names": output_names}
    if exporter == "ts":
        output_axes = {index: name for index, name in axes.items() if index not in SPATIAL_AXES}
        dynamic = dict.fromkeys(names, axes) | dict.fromkeys(output_names, output_axes)
        return options | {"dynamo": False, "dynamic_axes": dynamic if axes else None}
    shapes = (tuple(dict(axes) for _ in names),) if axes else None  # nested, for forward(*tensors)
    return options | {
        "dynamo": True,
        "dynamic_shapes": shapes,
        "external_data": False,
        "verbose": False,
    }


def strip_stack_traces(path: Path) -> None:
    """They hold the exporting machine's file paths."""
    model = onnx.load(path)
    for node in [*model.graph.node, *(node for body in model.functions for node in body.node)]:
        for entry in [entry for entry in node.metadata_props if "stack_trace" in entry.key]:
            node.metadata_props.remove(entry)
    onnx.save(model, path)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=DEFAULT_NAMES, help="default: the CPU suite")
    parser.add_argument("--folder", type=Path, default=DEFAULT_DIRECTORY, help="default: models/")
    parser.add_argument(
        "--weights",
        choices=["pretrained", "random", "tiny"],
        default="pretrained",
        help="random needs no download; tiny also shrinks the network",
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if not NAME.fullmatch(name)]:
        parser.error(f"no model is named {unknown[0]}; --help lists the names")

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.names:
        path = arguments.folder / f"{name}.onnx"
        if not path.exists():
            try:
                export_model(name, arguments.weights, arguments.folder)
            except OSError as error:
                cause = str(error).splitlines()[0]
                sys.exit(f"{name}: {cause}\nIf its weights are out of reach, use --weights random.")
        print(path, flush=True)


if __name__ == "__main__":
    main()
