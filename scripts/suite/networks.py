"""The suite's networks, as torch modules ready to export."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
import transformers

from suite import processing, vision
from suite.detector import Detector

# Random weights serve an offline host. Tiny ones also shrink the network, for dry runs.
Weights = Literal["pretrained", "random", "tiny", "two_layers"]

TEXT_AXES = {0: "batch", 1: "seq"}
BATCH_AXIS = {0: "batch"}
SPATIAL_AXES = {2: "height", 3: "width"}  # only of inputs
TINY_ENCODER = {
    "hidden_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 128,
}
TINY_BERT = TINY_ENCODER | {"vocab_size": 1000}
MINILM_REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
MINILM_SIZES = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}


@dataclass(frozen=True)
class Network:
    module: Any
    inputs: dict[str, Any]  # examples, by name
    output: str
    dynamic_axes: dict[int, str] = field(default_factory=dict)
    other_outputs: tuple[str, ...] = ()  # the suite computes them, but checks only `output`
    # Writes the file instead of torch's exporter.
    export: Callable[[Path], None] | None = None
    # Rewrites the exported file, given the examples as arrays.
    postprocess: Callable[[Path, dict[str, Any]], None] | None = None


class FirstOutput(torch.nn.Module):  # type: ignore[misc]
    """Takes tensors by position and returns one: the exporters accept nothing richer."""

    def __init__(self, model: Any, names: list[str], **fixed: object) -> None:
        super().__init__()
        self.model, self.names, self.fixed = model, names, fixed

    def forward(self, *tensors: Any) -> Any:
        return self.model(**dict(zip(self.names, tensors, strict=True)), **self.fixed)[0]


class MeanPooledEmbedding(FirstOutput):
    """Masked mean pooling and L2 normalization, with the ops that sentence-transformers uses."""

    def forward(self, *tensors: Any) -> Any:
        tokens = super().forward(*tensors)
        mask = tensors[self.names.index("attention_mask")]
        weights = mask.unsqueeze(-1).expand(tokens.size()).to(tokens.dtype)
        mean = (tokens * weights).sum(1) / weights.sum(1).clamp(min=1e-9)
        return torch.nn.functional.normalize(mean, dim=1)


class LogitsAndBoxes(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Any) -> tuple[Any, Any]:
        outputs = self.model(pixel_values)
        return outputs.logits, outputs.pred_boxes


def load_model(
    model_class: Any,
    repository: str | None,
    weights: Weights,
    sizes: dict[str, Any],
    tiny_sizes: dict[str, Any],
    **options: object,
) -> Any:
    """`sizes` are where the published model differs from its configuration class's defaults.

    Without a `repository`, the weights are always random.
    """
    if repository and weights == "pretrained":
        return model_class.from_pretrained(repository, dtype=torch.float32, **options)
    changes = {"tiny": tiny_sizes, "two_layers": {"num_hidden_layers": 2, "vocab_size": 1000}}
    model = model_class(model_class.config_class(**sizes | changes.get(weights, {})), **options)
    return perturb_vectors(model)


def perturb_vectors(model: Any) -> Any:
    """Exporters drop or merge biases that are all zero."""
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.02 * torch.randn_like(parameter)
    return model


def make_text_inputs() -> dict[str, Any]:
    # An axis of size 1 would be fixed at 1, and a mask of all ones could be traced away.
    mask = torch.ones(2, 16, dtype=torch.long)
    mask[1, 11:] = 0
    return {"input_ids": torch.randint(100, 1000, (2, 16)), "attention_mask": mask}


def make_bert_network(model: Any, output: str, wrapper: Any = FirstOutput) -> Network:
    inputs = make_text_inputs()
    inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])
    return Network(wrapper(model, list(inputs)), inputs, output, TEXT_AXES)


def load_encoder(repository: str, weights: Weights, sizes: dict[str, int]) -> Any:
    model_class = transformers.BertModel
    return load_model(model_class, repository, weights, sizes, TINY_BERT, add_pooling_layer=False)


def make_encoder_factory(repository: str, **sizes: int) -> Callable[[Weights], Network]:
    return lambda weights: make_bert_network(
        load_encoder(repository, weights, sizes), "last_hidden_state"
    )


def make_embedder(weights: Weights) -> Network:
    model = load_encoder(MINILM_REPOSITORY, weights, MINILM_SIZES)
    return make_bert_network(model, "sentence_embedding", MeanPooledEmbedding)


def make_reranker(weights: Weights) -> Network:
    model_class, sizes = transformers.BertForSequenceClassification, {"num_labels": 1}
    repository = "cross-encoder/ms-marco-MiniLM-L6-v2"
    model = load_model(model_class, repository, weights, MINILM_SIZES | sizes, TINY_BERT)
    return make_bert_network(model, "logits")


def make_o3_reranker(weights: Weights) -> Network:
    network = make_reranker(weights)
    return replace(network, export=partial(processing.export_with_optimum_o3, network.module.model))


def make_gpt2(weights: Weights) -> Network:
    tiny = {"n_layer": 1, "n_embd": 64, "n_head": 2, "vocab_size": 1000}
    model_class = transformers.GPT2LMHeadModel
    model = load_model(model_class, "distilbert/distilgpt2", weights, {"n_layer": 6}, tiny)
    inputs = make_text_inputs()
    return Network(FirstOutput(model, list(inputs), use_cache=False), inputs, "logits", TEXT_AXES)


def make_random_encoder(model_class: Any, weights: Weights, sizes: dict[str, Any]) -> Network:
    model, inputs = load_model(model_class, None, weights, sizes, TINY_ENCODER), make_text_inputs()
    return Network(FirstOutput(model, list(inputs)), inputs, "last_hidden_state", TEXT_AXES)


def make_deberta(weights: Weights) -> Network:
    """DeBERTa-v3-base, with BERT's vocabulary."""
    sizes = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12}
    sizes |= {"intermediate_size": 3072, "vocab_size": 30522, "position_buckets": 256}
    options = {
        "relative_attention": True,
        "norm_rel_ebd": "layer_norm",
        "share_att_key": True,
        "pos_att_type": ["p2c", "c2p"],
        "position_biased_input": False,
    }
    return make_random_encoder(transformers.DebertaV2Model, weights, sizes | options)


def make_rotary_embedder_factory(class_name: str, **sizes: Any) -> Callable[[Weights], Network]:
    """Two small layers with rotary position embeddings, always with random weights."""

    def make_network(weights: Weights) -> Network:
        config = TINY_BERT | {"num_hidden_layers": 2, "num_attention_heads": 4, "use_cache": False}
        model = load_model(getattr(transformers, class_name), None, "random", config | sizes, {})
        inputs = make_text_inputs()
        module = MeanPooledEmbedding(model, list(inputs))
        return Network(module, inputs, "sentence_embedding", TEXT_AXES)

    return make_network


def make_image_classifier(model: Any) -> Network:
    inputs = {"pixel_values": torch.randn(2, 3, 224, 224)}
    return Network(FirstOutput(model, list(inputs)), inputs, "logits", BATCH_AXIS)


def make_vit(weights: Weights) -> Network:
    model_class, sizes = transformers.ViTForImageClassification, {"num_labels": 1000}
    return make_image_classifier(
        load_model(model_class, "google/vit-base-patch16-224", weights, sizes, TINY_ENCODER)
    )


def make_resnet50(weights: Weights) -> Network:
    model_class, sizes = transformers.ResNetForImageClassification, {"num_labels": 1000}
    tiny = {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 1]}
    return make_image_classifier(
        load_model(model_class, "microsoft/resnet-50", weights, sizes, tiny)
    )


def make_resnet18(weights: Weights) -> Network:
    config = {"layer_type": "basic", "num_labels": 1000, "depths": [2] * 4}
    config |= {"hidden_sizes": [64, 128, 256, 512]}
    if weights == "tiny":
        config |= {"embedding_size": 16, "hidden_sizes": [16, 32], "depths": [1, 1]}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**config))
    return make_random_network(FirstOutput(model, ["pixel_values"]))


def make_mobilenetv2(weights: Weights) -> Network:
    width = 0.25 if weights == "tiny" else 1.0
    config = transformers.MobileNetV2Config(
        num_labels=1000, tf_padding=False, depth_multiplier=width
    )
    model = transformers.MobileNetV2ForImageClassification(config)
    return make_random_network(FirstOutput(model, ["pixel_values"]))


def make_swin(weights: Weights) -> Network:
    tiny = {"embed_dim": 32, "depths": [2, 1], "num_heads": [1, 2]}
    model_class = transformers.SwinForImageClassification
    return make_image_classifier(load_model(model_class, None, weights, {"num_labels": 1000}, tiny))


def make_convnext(weights: Weights) -> Network:
    # The default layer scale, 1e-6, would hide the blocks' errors.
    sizes = {"num_labels": 1000, "layer_scale_init_value": 0.3}
    tiny = {"num_stages": 2, "hidden_sizes": [16, 32], "depths": [1, 1]}
    model_class = transformers.ConvNextForImageClassification
    return make_image_classifier(load_model(model_class, None, weights, sizes, tiny))


def make_efficientnet(weights: Weights) -> Network:
    scale = 0.25 if weights == "tiny" else 1.0
    config = transformers.EfficientNetConfig(
        width_coefficient=scale,
        depth_coefficient=scale,
        image_size=224,
        hidden_dim=int(1280 * scale),
        num_labels=1000,
    )
    model = perturb_vectors(transformers.EfficientNetForImageClassification(config))
    return make_random_network(FirstOutput(model, ["pixel_values"]))


def make_detr(weights: Weights) -> Network:
    """A shallow ResNet, two encoder layers and two decoder layers, for images of any size."""
    backbone: dict[str, Any] = {"depths": [1] * 4, "out_features": ["stage4"]}
    if weights == "tiny":
        backbone |= {"embedding_size": 16, "hidden_sizes": [32] * 4}
    sizes = {"backbone_config": transformers.ResNetConfig(**backbone)}
    sizes |= {"encoder_layers": 2, "decoder_layers": 2}
    tiny = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
    model = load_model(transformers.DetrForObjectDetection, None, weights, sizes, tiny)
    inputs = {"pixel_values": torch.randn(2, 3, 256, 320)}
    axes = BATCH_AXIS | SPATIAL_AXES
    return Network(LogitsAndBoxes(model), inputs, "logits", axes, other_outputs=("pred_boxes",))


def make_yolo(weights: Weights) -> Network:
    return make_random_network(Detector(8 if weights == "tiny" else 32, 640), image_size=640)


def make_diffusion_unet(weights: Weights) -> Network:
    """Two narrow levels with cross attention, on the two 32x32 latents of one guided step."""
    from diffusers import UNet2DConditionModel

    widths = (32,) if weights == "tiny" else (64, 128)
    model = UNet2DConditionModel(
        block_out_channels=widths,
        layers_per_block=1,
        cross_attention_dim=768,
        attention_head_dim=2,  # diffusers reads this as the number of heads
        down_block_types=("CrossAttnDownBlock2D",) * len(widths),
        up_block_types=("CrossAttnUpBlock2D",) * len(widths),
    )
    inputs = {
        "sample": torch.randn(2, 4, 32, 32),
        "timestep": torch.tensor([500.0, 500.0]),
        "encoder_hidden_states": torch.randn(2, 77, 768),
    }
    return Network(FirstOutput(perturb_vectors(model), list(inputs)), inputs, "noise")


def make_random_network(module: Any, image_size: int = 224) -> Network:
    inputs = {"pixel_values": torch.randn(2, 3, image_size, image_size)}
    return Network(
        vision.calibrate_batch_norm(module, *inputs.values()), inputs, "logits", BATCH_AXIS
    )


def make_whisper_encoder(weights: Weights) -> Network:
    tiny = {"d_model": 48, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 96}
    model = load_model(transformers.WhisperModel, "openai/whisper-tiny", weights, {}, tiny).encoder
    inputs = {"input_features": torch.randn(2, 80, 3000)}
    return Network(FirstOutput(model, list(inputs)), inputs, "last_hidden_state", BATCH_AXIS)


class UnrolledLstm(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.cells = torch.nn.ModuleList(torch.nn.LSTMCell(width, width) for _ in range(layers))

    def forward(self, x: Any) -> Any:
        states: list[Any] = [None] * len(self.cells)
        outputs = []
        for step in range(x.shape[0]):
            value = x[step]
            for layer, cell in enumerate(self.cells):
                states[layer] = cell(value, states[layer])
                value = states[layer][0]
            outputs.append(value)
        return torch.stack(outputs)


def make_recurrent_network(module: Any, steps: int, width: int) -> Network:
    for name, parameter in module.named_parameters():
        if "weight_ih" in name:  # or the input fades away before the last layer
            parameter.data *= 4
    return Network(module, {"x": torch.randn(steps, 1, width)}, "y")


def make_recurrent_stack(module_class: Any, weights: Weights) -> Network:
    width, layers = (32, 2) if weights == "tiny" else (256, 10)
    return make_recurrent_network(
        FirstOutput(module_class(width, width, layers), ["input"]), 100, width
    )


def make_unrolled_lstm(weights: Weights) -> Network:
    width, layers = (32, 2) if weights == "tiny" else (256, 8)
    return make_recurrent_network(UnrolledLstm(width, layers), 8, width)


NETWORKS: dict[str, Callable[[Weights], Network]] = {
    "minilm": make_encoder_factory(MINILM_REPOSITORY, **MINILM_SIZES),
    "embedder": make_embedder,
    "reranker": make_reranker,
    "bert": make_encoder_factory("google-bert/bert-base-uncased"),
    "bert_large": make_encoder_factory(
        "google-bert/bert-large-uncased",
        hidden_size=1024,
        num_hidden_layers=24,
        num_attention_heads=16,
        intermediate_size=4096,
    ),
    "gpt2": make_gpt2,
    "llama": make_rotary_embedder_factory("LlamaModel", num_key_value_heads=2),
    "qwen3": make_rotary_embedder_factory("Qwen3Model", num_key_value_heads=2, head_dim=16),
    "nomic_bert": make_rotary_embedder_factory("NomicBertModel"),
    "vit": make_vit,
    "whisper_enc": make_whisper_encoder,
    "resnet50": make_resnet50,
    "resnet18": make_resnet18,
    "mobilenetv2": make_mobilenetv2,
    "googlenet": lambda weights: make_random_network(vision.make_googlenet()),
    "unet": lambda weights: make_random_network(vision.UNet()),
    "yolo": make_yolo,
    "detr": make_detr,
    "efficientnet": make_efficientnet,
    "convnext": make_convnext,
    "diffusion": make_diffusion_unet,
    "swin": make_swin,
    "deberta": make_deberta,
    "modernbert": lambda weights: make_random_encoder(transformers.ModernBertModel, weights, {}),
    "minilm_int8": lambda weights: replace(
        NETWORKS["minilm"](weights), postprocess=processing.quantize_dynamically
    ),
    "resnet50_int8": lambda weights: replace(
        make_resnet50(weights), postprocess=processing.quantize_statically
    ),
    "resnet50_uint8": lambda weights: replace(
        make_resnet50(weights), postprocess=partial(processing.quantize_statically, is_signed=False)
    ),
    "reranker_o3": make_o3_reranker,
    "lstm": lambda weights: make_recurrent_stack(torch.nn.LSTM, weights),
    "gru": lambda weights: make_recurrent_stack(torch.nn.GRU, weights),
    "lstm_unrolled": make_unrolled_lstm,
}
