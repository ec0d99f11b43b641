"""The base class of every op's schema."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import Field, fields, replace
from enum import StrEnum
from typing import Any, ClassVar, Self

from .types import ElementType, Format, Precision, TensorType

DOMAIN = "ai.onnxopt"
OPSET_VERSION = 4

PANEL_WIDTH = 16  # output features per weight panel: a cache line of float32
MAX_FEATURES = 2**30  # leaves room for padding in 32-bit kernel indices

Shapes = Sequence[Sequence[int]]  # of a node's inputs or outputs, in order


class Op(ABC):
    """An op's attributes are its dataclass fields, stored under their names or `stored_as`.

    Input 0 of every node is an empty tensor of the output's type, because onnxruntime infers
    output types from input types alone. All accumulation is in float32.
    """

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    # The stored attributes that a CUDA kernel may depend on, as a file name. `:d` marks an integer.
    # `[name?text]` is that text if the node stores the optional attribute `name`, or else nothing.
    SIGNATURE: ClassVar[str]
    # Attributes that earlier releases did not write. An absent one takes its field's default.
    OPTIONAL: ClassVar[tuple[str, ...]] = ()
    # The precisions to which the op's GEMMs can be lowered. Empty for an op with no GEMM.
    PRECISIONS: ClassVar[tuple[Precision, ...]]

    # Upper-case integers and booleans, such as input indices, are also constants of the C++ spec.
    TYPE_INPUT: ClassVar[int] = 0
    DATA_INPUT: ClassVar[int]  # an op without one overrides `data_inputs`
    SCALES_INPUT: ClassVar[int]  # of an op that takes a block format
    MAX_OUTPUT_COUNT: ClassVar[int] = 1
    # On CUDA, input 1 stays on the host: sizes, or a weight that is packed before it is uploaded.
    HAS_HOST_INPUT: ClassVar[bool] = False
    # The output has the bytes of the last input, so the two may share a buffer.
    IS_VIEW: ClassVar[bool] = False
    # It copies elements without converting them, so its float inputs have the output's type.
    PRESERVES_TYPE: ClassVar[bool] = False
    # It exists only in the body of a region, and has no definition and no type input.
    IS_INTERNAL: ClassVar[bool] = False

    output_type: ElementType
    format: Format = Format.FLOAT  # an attribute only of the ops that declare it as a field

    @property
    @abstractmethod
    def input_types(self) -> Sequence[TensorType]:
        """The type of each of the node's inputs, in order."""

    @property
    def data_inputs(self) -> Sequence[int]:
        """The indices of the inputs that it computes on, without weights and epilogue operands."""
        return [self.DATA_INPUT]

    @property
    def exact_inputs(self) -> Sequence[int]:
        """The indices of the inputs whose type says nothing of the node's precision: block scales
        have 16 bits only where that rounds none of them.
        """
        return [self.SCALES_INPUT] if self.format.is_block_format else []

    def count_multiply_adds(self, inputs: Shapes, outputs: Shapes) -> int:
        """In the GEMMs of its definition, whatever its kernel saves."""
        assert not self.has_gemm, f"{type(self).__name__} must override count_multiply_adds"
        return 0

    @abstractmethod
    def describe(self) -> list[str]:
        """The parts of `summary`: the type and sizes first, then each option that is in use."""

    @property
    def output_count(self) -> int:
        return 1

    @property
    def required_opset(self) -> int | None:
        """Set where an earlier library would ignore an attribute, and so misread the node."""
        return None

    @property
    def has_gemm(self) -> bool:
        return bool(self.PRECISIONS)

    @property
    def data_type(self) -> TensorType:
        return self.input_types[self.data_inputs[0]]

    @property
    def signature(self) -> str:
        values = {
            get_stored_name(field): to_attribute_value(getattr(self, field.name))
            for field in fields(self)
            if self.is_stored(field)
        }
        segments = self.SIGNATURE.replace("]", "[").split("[")
        for index in range(1, len(segments), 2):
            name, _, text = segments[index].partition("?")
            segments[index] = text * (name in values)
        return "".join(segments).format(**values)

    @property
    def summary(self) -> str:
        """Such as `Linear f32 384 -> 1536, add.column.f32, gelu`."""
        return f"{type(self).__name__} {', '.join(self.describe())}"

    def is_stored(self, field: Field[Any]) -> bool:
        """An optional default is not, so that the node stays as earlier releases wrote it."""
        return field.name not in self.OPTIONAL or getattr(self, field.name) != field.default

    def can_lower_to(self, precision: Precision) -> bool:
        """Whether the op supports `precision`, and that is lower than this node's."""
        if precision not in self.PRECISIONS or self.format is not Format.FLOAT:
            return False
        return not precision.half_type or self._get_operand_type() is ElementType.F32

    def with_types(self, input_types: Sequence[Any], output_type: ElementType) -> Self:
        """The same op on tensors of other float types."""
        if self.PRESERVES_TYPE:
            return replace(self, output_type=output_type)
        changes: Any = {"input_type": input_types[self.data_inputs[0]]}
        return replace(self, output_type=output_type, **changes)

    def _get_operand_type(self) -> TensorType:
        """The type that decides the precision of its GEMMs."""
        return self.data_type

    def _describe_type(self) -> str:
        return self.output_type + f" in {self.format}" * (self.format is not Format.FLOAT)


SIGNED = {"is_signed": True}  # the metadata of an integer field that is not a size


def stored_as(name: str) -> dict[str, str]:
    """The metadata of a field whose attribute has another name."""
    return {"stored_name": name}


def get_stored_name(field: Field[Any]) -> str:
    return str(field.metadata.get("stored_name", field.name))


def to_attribute_value(value: object) -> object:
    """A field as its attribute holds it: lists and enums as text, flags as integers."""
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    if isinstance(value, StrEnum):
        return str(value)
    return int(value) if isinstance(value, bool) else value


def require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


def require_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        require(0 < size <= MAX_FEATURES, f"{name}={size} is not between 1 and {MAX_FEATURES}")


def list_enabled(options: dict[str, bool]) -> list[str]:
    return [text for text, is_enabled in options.items() if is_enabled]


def to_words(value: StrEnum) -> str:
    return value.replace("_", " ")
