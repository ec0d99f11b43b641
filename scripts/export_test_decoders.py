#!/usr/bin/env python3
"""Export two-layer decoders with a key-value cache for tests/data, as export_test_graphs.py does.

Arguments select the graphs. Those of Optimum are exported in a cached environment of their own.
"""

import importlib.util
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx
import torch
import transformers
from export_test_graphs import save_without_weights

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 1000}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 96}
MLP = {"intermediate_size": 128}
GQA = MLP | {"num_key_value_heads": 2}
GEMMA = GQA | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
WHISPER: dict[str, Any] = {"encoder_layers": 1, "decoder_layers": 2, "decoder_attention_heads": 4}
WHISPER |= {"decoder_ffn_dim": 128, "decoder_start_token_id": 1, "begin_suppress_tokens": None}
MODERNBERT = MLP | {"local_attention": 4, "global_attn_every_n_layers": 2}
DEBERTA: dict[str, Any] = MLP | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}
DEBERTA |= {"position_buckets": 32, "norm_rel_ebd": "layer_norm", "share_att_key": True}
DEBERTA |= {"position_biased_input": False, "type_vocab_size": 0}


@dataclass(frozen=True)
class Export:
    model_type: str
    config: dict[str, Any] = field(default_factory=dict)
    dtype: str = "fp32"
    # These two are for Optimum, and the others for dynamo.
    task: str = "text-generation-with-past"
    model_class: Any = transformers.AutoModelForCausalLM
    opset: int | None = None
    has_positions: bool = True


EXPORTS = {
    "llama_cache_optimum": Export("llama", GQA),
    "llama_cache_optimum_half": Export("llama", GQA, "fp16"),
    "gemma3_cache_optimum": Export("gemma3_text", GEMMA | {"head_dim": 32}),
    "gpt2_cache_optimum": Export("gpt2"),
    "gptj_cache_optimum": Export("gptj", {"rotary_dim": 8}),
    "neox_cache_optimum": Export("gpt_neox", MLP),
    "whisper_cache_optimum": Export(
        "whisper",
        WHISPER,
        task="automatic-speech-recognition-with-past",
        model_class=transformers.AutoModelForSpeechSeq2Seq,
    ),
    "modernbert_optimum": Export(
        "modernbert", MODERNBERT, task="feature-extraction", model_class=transformers.AutoModel
    ),
    "deberta_optimum": Export(
        "deberta-v2", DEBERTA, task="feature-extraction", model_class=transformers.AutoModel
    ),
    "llama_cache_dynamo": Export("llama", MLP),
    "qwen3_cache_dynamo": Export("qwen3", GQA | {"head_dim": 16}, opset=24),
    "gemma2_cache_dynamo": Export(
        "gemma2", GEMMA | {"head_dim": 256, "attn_implementation": "eager"}, has_positions=False
    ),
    "gpt2_cache_dynamo": Export("gpt2"),
}


class DecoderStep(torch.nn.Module):  # type: ignore[misc]
    """Takes the named inputs and then each layer's past keys and values."""

    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors: Any) -> Any:
        cache, pasts = transformers.DynamicCache(), tensors[len(self.names) :]
        for layer, (key, value) in enumerate(zip(pasts[::2], pasts[1::2], strict=True)):
            cache.update(key[:, :, :0], value[:, :, :0], layer)  # creates the layer
            cache.layers[layer].keys, cache.layers[layer].values = key, value
        inputs = dict(zip(self.names, tensors, strict=False))
        logits = self.model(**inputs, past_key_values=cache, use_cache=True).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def export_with_dynamo(model: Any, export: Export) -> onnx.ModelProto:
    inputs = {
        "input_ids": torch.ones(2, 3).long(),
        "attention_mask": torch.ones(2, 8).tril(6).long(),
    }
    axes = [{0: "batch", 1: "length"}, {0: "batch", 1: "total"}]
    if export.has_positions:
        inputs["position_ids"] = torch.arange(5, 8).repeat(2, 1)
        axes.append(axes[0])
    module = DecoderStep(model, list(inputs)).eval()
    caches = [f"{layer}.{role}" for layer in range(2) for role in ("key", "value")]
    shape = 2, export.config.get("num_key_value_heads", 4), 5, export.config.get("head_dim", 16)
    inputs |= {f"past_key_values.{name}": torch.randn(shape) for name in caches}
    axes += [{0: "batch", 2: "past"}] * len(caches)
    program = torch.onnx.export(
        module,
        tuple(inputs.values()),
        input_names=list(inputs),
        output_names=["logits", *(f"present.{name}" for name in caches)],
        dynamic_shapes=(tuple(axes),),
        opset_version=export.opset,
        verbose=False,
    )
    assert program
    exported: onnx.ModelProto = program.model_proto
    return exported


def export_with_optimum(model: Any, export: Export) -> onnx.ModelProto:
    from optimum.exporters.onnx import main_export

    with tempfile.TemporaryDirectory() as directory:
        output = Path(directory, "output")
        model.save_pretrained(directory)
        main_export(directory, output, export.task, do_validation=False, dtype=export.dtype)
        return onnx.load(next(output.glob("*_merged.onnx"), output / "model.onnx"))


def main() -> None:
    for name in sys.argv[1:] or EXPORTS:
        uses_optimum, export = "optimum" in name, EXPORTS[name]
        if uses_optimum and not importlib.util.find_spec("optimum"):
            from environments import OPTIMUM_REQUIREMENTS, create_environment

            subprocess.run([create_environment(OPTIMUM_REQUIREMENTS), __file__, name], check=True)
            continue
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(export.model_type, **SIZES | export.config)
        model = export.model_class.from_config(config).eval()
        for parameter in model.parameters():
            if parameter.dim() == 1:  # exporters merge equal scales
                parameter.data += 0.02 * torch.randn_like(parameter)
        exporter = export_with_optimum if uses_optimum else export_with_dynamo
        save_without_weights(exporter(model, export), name)


if __name__ == "__main__":
    main()
