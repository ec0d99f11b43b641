#!/usr/bin/env python3
"""Export networks of one or two layers for tests/data, so that the tests need no torch.

Each file keeps the exporter's graph, but not the weights: tests draw those at random.
Arguments select the networks.
"""

import gzip
import sys
import tempfile
from pathlib import Path

import onnx
from export_models import export_model
from suite.networks import Weights

DATA_DIRECTORY = Path(__file__).resolve().parent.parent / "tests" / "data"
SIZES: dict[str, Weights] = {
    **dict.fromkeys(("bert_ts", "bert_dynamo_half", "gpt2_ts", "gpt2_dynamo_half"), "two_layers"),
    **dict.fromkeys(("embedder_dynamo_half", "reranker_dynamo_half"), "two_layers"),
    **dict.fromkeys(("vit_dynamo_half", "resnet50_dynamo_half"), "tiny"),
    **dict.fromkeys(
        ("llama_dynamo", "llama_ts", "nomic_bert_dynamo_half", "qwen3_dynamo_half"), "tiny"
    ),
}


def save_without_weights(model: onnx.ModelProto, name: str) -> None:
    for tensor in model.graph.initializer:
        if tensor.data_type != onnx.TensorProto.INT64 and len(tensor.raw_data) > 64:
            tensor.ClearField("raw_data")
    for value in (*model.graph.node, *model.graph.value_info, *model.graph.initializer):
        value.ClearField("metadata_props")
    model.graph.ClearField("metadata_props")
    data = gzip.compress(model.SerializeToString(), mtime=0)
    (DATA_DIRECTORY / f"{name}.graph.gz").write_bytes(data)


def main() -> None:
    with tempfile.TemporaryDirectory() as temp_directory:
        for name in sys.argv[1:] or SIZES:
            export_model(name, SIZES[name], Path(temp_directory))
            save_without_weights(onnx.load(Path(temp_directory) / f"{name}.onnx"), name)


if __name__ == "__main__":
    main()
