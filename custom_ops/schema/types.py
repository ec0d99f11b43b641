"""Element types, number formats and precisions."""

from enum import StrEnum, auto


class ElementType(StrEnum):
    F32 = auto()
    F16 = auto()
    BF16 = auto()

    @property
    def onnx_type(self) -> int:
        return {"f32": 1, "f16": 10, "bf16": 16}[self]

    @property
    def size(self) -> int:
        return 4 if self is ElementType.F32 else 2


class IndexType(StrEnum):
    """Of indices and masks."""

    BOOL = auto()
    I32 = auto()
    I64 = auto()
    F32 = auto()

    @property
    def onnx_type(self) -> int:
        return {"bool": 9, "i32": 6, "i64": 7, "f32": 1}[self]


class MaskType(StrEnum):
    """Of a mask whose values are weights."""

    BOOL = auto()
    I32 = auto()
    I64 = auto()
    F32 = auto()
    F16 = auto()
    BF16 = auto()

    @property
    def onnx_type(self) -> int:
        is_index_type = self.name in IndexType.__members__
        return (IndexType(self) if is_index_type else ElementType(self)).onnx_type


class Format(StrEnum):
    """Of a GEMM's operands. As the type of an input, it is that of a weight stored so."""

    FLOAT = auto()  # operands keep their element types
    INT16 = auto()
    INT8 = auto()  # stored as uint8, with an offset
    FP8 = auto()  # e4m3, stored as its bits so that any opset can hold it
    BLOCK4 = auto()  # only the weight: unsigned 4-bit values with a scale per block, as MatMulNBits
    BLOCK8 = auto()
    AFFINE8 = auto()  # an int8 file's own arithmetic: 8-bit operands with scales and zero points

    @property
    def is_block_format(self) -> bool:
        return self in (Format.BLOCK4, Format.BLOCK8)

    @property
    def onnx_type(self) -> int:
        return {"float": 1, "int16": 5, "affine8": 3}.get(self, 2)

    @property
    def size(self) -> int:
        """Of an element of the stored tensor."""
        return {"float": 4, "int16": 2}.get(self, 1)


class ZeroPointType(StrEnum):
    """Of a weight in a block format or in AFFINE8."""

    NONE = auto()  # none are stored, and each is 2 ** (bits - 1)
    U8 = auto()
    F32 = auto()

    @property
    def onnx_type(self) -> int:
        return {"none": 0, "u8": 2, "f32": 1}[self]


TensorType = ElementType | IndexType | MaskType | Format | ZeroPointType


class Precision(StrEnum):
    """A value of `--precision`. It is not stored: it sets a node's types or its format."""

    FP16 = auto()
    BF16 = auto()
    FP8 = auto()
    INT16 = auto()
    INT8 = auto()
    INT4 = auto()

    @property
    def gemm_format(self) -> Format:
        if self is Precision.INT4:
            return Format.BLOCK4
        return Format.FLOAT if self.half_type else Format(self.value)

    @property
    def half_type(self) -> ElementType | None:
        return {"fp16": ElementType.F16, "bf16": ElementType.BF16}.get(self.value)
