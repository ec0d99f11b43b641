"""What the suite measures: whole models at fixed shapes, and single layers."""

import fnmatch
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

Shape = tuple[int, ...]

DEFAULT, OURS = "onnxruntime", "onnxopt"  # the two runtimes of every case


@dataclass(frozen=True)
class ModelCase:
    network: str  # a name that scripts/export_models.py knows
    shape: Shape  # of every input
    size: str
    label: str
    optimizer_type: str | None = None  # its name in onnxruntime's transformer optimizer
    tokenizer: str | None = None  # the repository that has it
    has_lower_precisions: bool = True  # also runs at lower precisions
    exporter: str | None = None  # if the suite has only one export of it
    has_half_export: bool = True
    gpu_only: bool = False

    @property
    def title(self) -> str:
        return f"{self.label}, {self.size if 'x' in self.size else f'batch {self.size}'}"

    @property
    def is_convolutional(self) -> bool:
        return len(self.shape) == 4 and not self.optimizer_type

    @property
    def name(self) -> str:
        return f"{self.network}-{self.size}"

    def make_tiny(self) -> Self:
        """Text gets shorter. The other inputs' sizes are fixed, apart from the batch."""
        if len(self.shape) == 2:
            return replace(self, shape=(1, 8), size="1x8")
        return replace(self, shape=(1, *self.shape[1:]), size="1") if self.shape else self


@dataclass(frozen=True)
class PaddedCase(ModelCase):
    """Batches of passages of natural length. `shape` is the batch size and the maximum length."""

    has_query: bool = False  # before each passage
    padded_outputs: Literal["keep", "zero"] = "keep"
    cpu_tolerances: tuple[float, ...] = ()  # at which it also runs with lower precisions

    @property
    def title(self) -> str:
        return f"{self.label}, {self.shape[0]} passages"

    def make_tiny(self) -> Self:
        return replace(self, shape=(2, 8))


@dataclass(frozen=True)
class LinearCase:
    """`x @ weight + bias`; the gelu kind then applies GELU and adds a residual."""

    rows: Shape
    in_features: int
    out_features: int
    kind: Literal["bias", "gelu"]
    gpu_only = False

    @property
    def name(self) -> str:
        sizes = "x".join(map(str, (*self.rows, self.in_features, self.out_features)))
        return f"linear-{sizes}-{self.kind}"

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.rows) * self.in_features * self.out_features

    def make_tiny(self) -> Self:
        return replace(self, rows=(8,), in_features=64, out_features=64)


@dataclass(frozen=True)
class BatchedCase:
    """`relu(left @ right * scale)`, for batches of two square activations."""

    batch: int
    size: int
    gpu_only = False

    @property
    def name(self) -> str:
        return f"batched-{self.batch}x{self.size}x{self.size}x{self.size}"

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.size**3

    def make_tiny(self) -> Self:
        return replace(self, batch=2, size=32)


@dataclass(frozen=True)
class AttentionCase:
    """Self-attention with no mask, decomposed into standard ops."""

    batch: int
    heads: int
    length: int
    head_size: int
    gpu_only = False

    @property
    def shape(self) -> Shape:
        return self.batch, self.heads, self.length, self.head_size

    @property
    def name(self) -> str:
        return f"attention-{'x'.join(map(str, self.shape))}"

    @property
    def flops(self) -> int:
        return 4 * math.prod(self.shape) * self.length

    def make_tiny(self) -> Self:
        return replace(self, heads=2, length=16)


@dataclass(frozen=True)
class DecoderCase:
    """SmolLM2-135M at batch size 1: a prompt of `length` tokens, or one step after it."""

    phase: Literal["prefill", "decode"]
    length: int
    gpu_only = False

    @property
    def name(self) -> str:
        return f"smollm2-{self.phase}-{self.length}"

    @property
    def title(self) -> str:
        return (
            f"{self.phase.capitalize()}, {self.length:,}{' past' * (self.phase == 'decode')} tokens"
        )

    def make_tiny(self) -> Self:
        return replace(self, length=8)


LayerCase = LinearCase | BatchedCase | AttentionCase
Case = ModelCase | LayerCase


_WORDPIECE = "sentence-transformers/all-MiniLM-L6-v2"  # BERT's uncased vocabulary


def _make_text_case(network: str, label: str, batch: int, length: int) -> ModelCase:
    optimizer_type, tokenizer = (
        ("gpt2", "distilbert/distilgpt2") if network == "gpt2" else ("bert", _WORDPIECE)
    )
    size, is_large = f"{batch}x{length}", network == "bert_large"
    return ModelCase(
        network, (batch, length), size, label, optimizer_type, tokenizer, gpu_only=is_large
    )


def _make_padded_case(network: str, label: str) -> PaddedCase:
    return PaddedCase(
        network, (32, 256), "padded", label, "bert", _WORDPIECE, has_lower_precisions=False
    )


def _make_image_case(network: str, label: str, batch: int) -> ModelCase:
    case = ModelCase(network, (batch, 3, 224, 224), str(batch), label)
    return (
        case if network == "resnet50" else replace(case, has_lower_precisions=False, exporter="ts")
    )


def _make_deployed_case(case: ModelCase, has_half_export: bool = True) -> ModelCase:
    """A model as users deploy it: one export, at its own precision."""
    return replace(
        case,
        optimizer_type=None,
        has_lower_precisions=False,
        exporter="ts",
        has_half_export=has_half_export,
    )


DEPLOYED = "deployed"  # selects these models, and names their section of the results
DEPLOYED_CASES = (
    *map(
        _make_deployed_case,
        (
            ModelCase("yolo", (1, 3, 640, 640), "1", "YOLO"),
            ModelCase("detr", (1, 3, 256, 320), "1", "DETR"),
            ModelCase("diffusion", (), "2", "Diffusion UNet"),
            *(_make_image_case("mobilenetv2", "MobileNetV2", batch) for batch in (1, 8)),
            _make_image_case("efficientnet", "EfficientNet-B0", 1),
            _make_image_case("convnext", "ConvNeXt-T", 1),
            *(_make_image_case("swin", "Swin-T", batch) for batch in (1, 8)),
            _make_text_case("deberta", "DeBERTa-v3", 1, 128),
            _make_text_case("modernbert", "ModernBERT", 1, 128),
            ModelCase("gru", (), "100x1", "GRU"),
        ),
    ),
    *(
        _make_deployed_case(case, has_half_export=False)
        for case in (
            _make_text_case("reranker_o3", "Reranker after O3", 8, 128),
            _make_text_case("minilm_int8", "MiniLM in dynamic int8", 1, 32),
            _make_text_case("minilm_int8", "MiniLM in dynamic int8", 8, 128),
            _make_image_case("resnet50_int8", "ResNet-50 in QDQ int8", 1),
            _make_image_case("resnet50_int8", "ResNet-50 in QDQ int8", 8),
            _make_image_case("resnet50_uint8", "ResNet-50 in QDQ uint8", 1),
        )
    ),
)

LARGE_BATCH_CASES = tuple(
    replace(case, gpu_only=True)
    for case in (
        _make_text_case("bert", "BERT-base", 32, 128),
        _make_text_case("bert", "BERT-base", 32, 512),
        _make_image_case("resnet50", "ResNet-50", 64),
    )
)

PADDED_CASES = (
    replace(_make_padded_case("reranker", "Reranker"), has_query=True, cpu_tolerances=(1e-3,)),
    _make_padded_case("embedder", "MiniLM with mean pooling"),
    replace(_make_padded_case("bert", "BERT-base with zeroed padding"), padded_outputs="zero"),
)

MODEL_CASES = (
    _make_text_case("minilm", "MiniLM", 1, 32),
    _make_text_case("minilm", "MiniLM", 8, 128),
    _make_text_case("bert", "BERT-base", 1, 128),
    _make_text_case("bert", "BERT-base", 8, 128),
    _make_text_case("bert_large", "BERT-large", 1, 128),
    _make_text_case("bert_large", "BERT-large", 8, 128),
    _make_text_case("gpt2", "distilgpt2", 1, 128),
    ModelCase("vit", (1, 3, 224, 224), "1", "ViT-base", "vit"),
    ModelCase("whisper_enc", (1, 80, 3000), "1", "Whisper encoder", "bart"),
    _make_image_case("resnet50", "ResNet-50", 1),
    _make_image_case("resnet50", "ResNet-50", 8),
    _make_image_case("resnet18", "ResNet-18", 1),
    _make_image_case("resnet18", "ResNet-18", 8),
    _make_image_case("googlenet", "GoogLeNet", 1),
    _make_image_case("unet", "U-Net", 1),
    # All of their sizes are fixed.
    ModelCase("lstm", (), "100x1", "LSTM"),
    ModelCase(
        "lstm_unrolled", (), "8x1", "Unrolled LSTM", has_lower_precisions=False, exporter="ts"
    ),
    *DEPLOYED_CASES,
    *LARGE_BATCH_CASES,
    *PADDED_CASES,
)

_LINEAR_SHAPES: tuple[tuple[Shape, int, int], ...] = (
    *(((size,), size, size) for size in (512, 1024, 2048)),
    ((32,), 2048, 1000),
    ((32,), 768, 3072),
    ((32,), 3072, 768),
    ((32,), 1280, 1000),
    ((512,), 77, 512),
    *(((batch, 512), 512, 512) for batch in (8, 32)),
)

LAYER_CASES: tuple[LayerCase, ...] = (
    *(LinearCase(*shape, "bias") for shape in _LINEAR_SHAPES),
    *(LinearCase(*shape, "gelu") for shape in _LINEAR_SHAPES),
    *(BatchedCase(batch, 512) for batch in (1, 2, 8, 32)),
    *(AttentionCase(2, heads, 512, 64) for heads in (12, 16, 20)),
)


@dataclass(frozen=True)
class DecoderExport:
    prefix: str  # of its backends' names
    stems: dict[str, str]  # names that scripts/export_decoders.py knows, by activation type
    runtimes: tuple[str, ...]

    @property
    def backend_names(self) -> list[str]:
        return [self.prefix + runtime for runtime in self.runtimes]


DECODER_EXPORTS = (
    DecoderExport("", {"float32": "smollm2", "float16": "smollm2_fp16"}, (DEFAULT, OURS)),
    DecoderExport(
        "genai, ", {"float32": "smollm2_genai_fp32", "float16": "smollm2_genai_fp16"}, (DEFAULT,)
    ),
    DecoderExport(
        "genai int4, ",
        {"float32": "smollm2_genai_int4", "float16": "smollm2_genai_int4_fp16"},
        (DEFAULT, OURS),
    ),
)

DECODER_CASES = (
    *(DecoderCase("decode", length) for length in (128, 2048)),
    *(DecoderCase("prefill", length) for length in (128, 512)),
)

GROUPS: dict[str, Sequence[Case | DecoderCase]] = {
    "models": MODEL_CASES,
    "decoders": DECODER_CASES,
    "layers": LAYER_CASES,
}


def is_first_of_its_network(case: Case) -> bool:
    """What does not depend on the shape is measured once."""
    return case in {other.network: other for other in reversed(MODEL_CASES)}.values()


def get_export_name(case: ModelCase, export: str) -> str:
    """Such as bert_dynamo_half, for the export dynamo_half."""
    exporter, separator, precision = export.partition("_")
    suffix = (separator + precision) * case.has_half_export
    return f"{case.network}_{case.exporter or exporter}{suffix}"


def match_cases(pattern: str, device: str) -> list[Case | DecoderCase]:
    """The cases of a group, or those whose names match a shell pattern."""
    return [
        case
        for group, cases in GROUPS.items()
        for case in cases
        if (
            pattern in (group, DEPLOYED if case in DEPLOYED_CASES else None)
            or fnmatch.fnmatchcase(case.name, pattern)
        )
        and (device == "cuda" or not case.gpu_only)
    ]
