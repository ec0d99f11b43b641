#!/usr/bin/env python3
"""Export SmolLM2-135M with Optimum and with onnxruntime-genai's builder.

It installs both into a cached environment of their own. Models that already exist are kept.
"""

import argparse
import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path

import onnx

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
GENAI_REQUIREMENTS = "onnxruntime-genai==0.20.0", "onnx-ir==1.2.0"
DEFAULT_DIRECTORY = Path(__file__).resolve().parent.parent / "models"
TINY_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 1000,
}

OPTIMUM_TYPES = {"smollm2": "fp32", "smollm2_fp16": "fp16"}
GENAI_OPTIONS = {  # the precision and the provider
    "smollm2_genai_fp32": ("fp32", "cpu"),
    "smollm2_genai_int4": ("int4", "cpu"),
    "smollm2_genai_fp16": ("fp16", "cuda"),
    "smollm2_genai_int4_fp16": ("int4", "cuda"),
}
NAMES = [*OPTIMUM_TYPES, *GENAI_OPTIONS]
CPU_NAMES = [name for name in NAMES if not name.endswith("fp16")]


def save_checkpoint(weights: str, directory: Path) -> None:
    import torch
    import transformers

    torch.manual_seed(0)
    if weights == "pretrained":
        model = transformers.AutoModelForCausalLM.from_pretrained(REPOSITORY)
    else:
        sizes = TINY_SIZES if weights == "tiny" else {}
        config = transformers.AutoConfig.from_pretrained(REPOSITORY, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        for parameter in model.parameters():
            if parameter.dim() == 1:  # exporters merge equal scales
                parameter.data += 0.02 * torch.randn_like(parameter)
    model.config.rope_scaling = {"rope_type": "default"}  # the builder fails on None
    model.save_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained(REPOSITORY).save_pretrained(directory)


def export_decoder(name: str, checkpoint: Path, directory: Path) -> None:
    with tempfile.TemporaryDirectory(dir=directory, prefix=".exporting-") as temp_directory:
        output = Path(temp_directory, "output")
        if name in OPTIMUM_TYPES:
            from optimum.exporters.onnx import main_export

            options = {"dtype": OPTIMUM_TYPES[name], "no_post_process": True}
            task = "text-generation-with-past"
            main_export(str(checkpoint), output, task, do_validation=False, **options)
        else:
            precision, provider = GENAI_OPTIONS[name]
            builder = sys.executable, "-m", "onnxruntime_genai.models.builder"
            paths = f"--input={checkpoint}", f"--output={output}", f"--cache_dir={temp_directory}/c"
            target = "-p", precision, "-e", provider, "--extra_options", "hf_token=false"
            subprocess.run([*builder, *paths, *target], check=True)
        onnx.save(onnx.load(output / "model.onnx"), output / "inline.onnx")
        (output / "inline.onnx").rename(directory / f"{name}.onnx")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=CPU_NAMES, help=f"of {NAMES}; default: no fp16")
    parser.add_argument("--folder", type=Path, default=DEFAULT_DIRECTORY, help="default: models/")
    parser.add_argument("--weights", choices=["pretrained", "random", "tiny"], default="pretrained")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in NAMES]:
        parser.error(f"no model is named {unknown[0]}; --help lists the names")
    directory = arguments.folder
    if not (names := [n for n in arguments.names if not (directory / f"{n}.onnx").exists()]):
        return 0
    if not all(map(importlib.util.find_spec, ("optimum", "onnxruntime_genai"))):
        from environments import OPTIMUM_REQUIREMENTS, create_environment

        python = create_environment([*OPTIMUM_REQUIREMENTS, *GENAI_REQUIREMENTS])
        return subprocess.run([python, *sys.argv]).returncode

    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as checkpoint:
        save_checkpoint(arguments.weights, Path(checkpoint))
        for name in names:
            export_decoder(name, Path(checkpoint), directory)
            print(directory / f"{name}.onnx", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
