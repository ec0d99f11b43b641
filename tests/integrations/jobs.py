"""Runs in Optimum's environment: exports tiny random models, optimizes their directories, and runs
both versions through each library. The results go to DIRECTORY/results.json.
"""

import json
import sys
from pathlib import Path

import torch
import transformers
from optimum.exporters.onnx import onnx_export_from_model
from optimum.onnxruntime import ORTModelForCausalLM, ORTModelForSpeechSeq2Seq
from sentence_transformers import SentenceTransformer

import onnxopt

PROMPTS = [[5, 17, 3, 42, 8], [11, 60]]
NEW_TOKEN_COUNT = 12
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 100,
    "initializer_range": 0.15,  # so that the tokens depend on the context
}


def compare_versions(directory, run):
    """`run` takes a model directory and session options, and returns outputs and the sessions."""
    onnxopt.optimize_directory(
        directory / "original", directory / "optimized", device="cpu", threads=1, measure=False
    )
    results = {}
    for version in "original", "optimized":
        options = onnxopt.session_options(directory / version)
        options.intra_op_num_threads = 1
        options.enable_profiling = True
        options.profile_file_prefix = str(directory / "profile")
        outputs, sessions = run(directory / version, options)
        op_types = []
        for session in sessions:
            events = json.loads(Path(session.end_profiling()).read_text())
            op_types.append(sorted({e["args"]["op_name"] for e in events if e["cat"] == "Node"}))
        results[version] = {"outputs": outputs, "op_types": op_types}
    return results


def run_causal_lm(directory):
    config = transformers.LlamaConfig(**SIZES, num_key_value_heads=2, eos_token_id=None)
    module = transformers.LlamaForCausalLM(config).eval()
    onnx_export_from_model(
        module, directory / "original", task="text-generation-with-past", do_validation=False
    )
    ids = torch.tensor([[0] * (5 - len(prompt)) + prompt for prompt in PROMPTS])

    def run(path, options):
        outputs = {
            "onnxopt": onnxopt.generate(
                path / "model.onnx", PROMPTS, max_new_tokens=NEW_TOKEN_COUNT
            )
        }
        for use_io_binding in False, True:
            model = ORTModelForCausalLM.from_pretrained(
                path, session_options=options, use_io_binding=use_io_binding
            )
            tokens = model.generate(
                ids, attention_mask=(ids != 0).long(), max_new_tokens=NEW_TOKEN_COUNT
            )
            outputs[f"use_io_binding={use_io_binding}"] = tokens[:, 5:].tolist()
        return outputs, [model.session]

    return compare_versions(directory, run)


def run_speech_seq2seq(directory):
    special_ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    config = transformers.WhisperConfig(
        **{f"{side}_{key}": v for side in ("encoder", "decoder") for key, v in sizes.items()},
        **special_ids,
        d_model=32,
        vocab_size=100,
        init_std=0.3,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
    )
    module = transformers.WhisperForConditionalGeneration(config).eval()
    task = "automatic-speech-recognition-with-past"
    onnx_export_from_model(module, directory / "original", task=task, do_validation=False)
    for name in (
        "decoder_model.onnx",
        "decoder_with_past_model.onnx",
    ):  # Optimum loads the merged one
        (directory / "original" / name).unlink()
    features = torch.randn(2, 80, 3000) + 3 * torch.randn(2, 80, 1)

    def run(path, options):
        model = ORTModelForSpeechSeq2Seq.from_pretrained(path, session_options=options)
        states = model.encoder(features, None).last_hidden_state.numpy()
        tokens = onnxopt.generate(
            path / "decoder_model_merged.onnx",
            [[1], [1]],
            max_new_tokens=NEW_TOKEN_COUNT,
            extra_inputs={"encoder_hidden_states": states},
        )
        expected = model.generate(features, max_new_tokens=NEW_TOKEN_COUNT).tolist()
        return {"onnxopt": tokens, "optimum": expected}, [
            model.encoder.session,
            model.decoder.session,
        ]

    return compare_versions(directory, run)


def run_sentence_transformer(directory):
    checkpoint = directory / "checkpoint"
    transformers.BertModel(transformers.BertConfig(**SIZES)).save_pretrained(checkpoint)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "train", "leaves", "at", "ten"]
    (checkpoint / "vocab.txt").write_text("\n".join(words))
    transformers.BertTokenizerFast(checkpoint / "vocab.txt").save_pretrained(checkpoint)
    SentenceTransformer(str(checkpoint), backend="onnx").save(str(directory / "original"))

    def run(path, options):
        model = SentenceTransformer(
            str(path), backend="onnx", model_kwargs={"session_options": options}
        )
        embeddings = model.encode(["the train leaves at ten", "ten"])
        return embeddings.tolist(), [model[0].auto_model.session]

    return compare_versions(directory, run)


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    root, jobs = Path(sys.argv[1]), (run_causal_lm, run_speech_seq2seq, run_sentence_transformer)
    results = {job.__name__: job(root / job.__name__) for job in jobs}
    (root / "results.json").write_text(json.dumps(results))
