"""The sizes and mask patterns of generated inputs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto

from onnxopt.inputs.axis_roles import AxisRole

SAMPLES_PER_FRAME = 320  # as speech models reduce a waveform
IMAGE_SIDE_MULTIPLES = 8, 64
MIN_LENGTH, SHORT_LENGTH = 7, 16


class Padding(Enum):
    NONE = auto()
    RIGHT = auto()
    LEFT = auto()
    GAPS = auto()


@dataclass(frozen=True)
class InputConfig:
    """Sizes for the axes that vary, and the pattern of the masks."""

    batch: int
    length: int
    image_side: int
    padding: Padding
    past: int = 0  # the length of a key-value cache
    image_width: int | None = None  # if the image is not square
    varies_integers: bool = False  # integers of unknown meaning are 1 or a mask without this

    def get_size(self, role: AxisRole) -> int:
        return {
            AxisRole.BATCH: self.batch,
            AxisRole.LENGTH: self.length,
            AxisRole.PAST: self.past,
            AxisRole.HEIGHT: self.image_side,
            AxisRole.WIDTH: self.image_width or self.image_side,
            AxisRole.AUDIO: self.length * SAMPLES_PER_FRAME,
        }[role]

    def halve_sizes(self) -> "InputConfig":
        """A side stays a multiple of 8, as the downsampling in a latent U-Net needs."""

        def halve_side(side: int) -> int:
            return min(side, max(side // 16 * 8, 8))

        return replace(
            self,
            length=min(self.length, max(self.length // 2 + 1, MIN_LENGTH)),
            image_side=halve_side(self.image_side),
            image_width=self.image_width and halve_side(self.image_width),
        )

    def iter_fallbacks(self) -> Iterator["InputConfig"]:
        """Itself, then ever more conservative ones for a model that rejects it."""
        yield self
        yield (config := replace(self, varies_integers=False))
        # Skip connections need sides that halve evenly.
        longer_side = max(self.image_side, self.get_size(AxisRole.WIDTH))
        for multiple in IMAGE_SIDE_MULTIPLES:
            side = -(-longer_side // multiple) * multiple
            yield replace(config, image_side=side, image_width=None)
        # A position table may be short.
        while config.length > SHORT_LENGTH:
            yield (config := replace(config, length=config.halve_sizes().length))


INPUT_CONFIGS = (
    InputConfig(1, 7, 224, Padding.NONE),
    InputConfig(2, 10, 64, Padding.RIGHT, past=5, image_width=96, varies_integers=True),
    InputConfig(3, 11, 96, Padding.LEFT, image_width=32),
    # The length is past tiles and attention windows of up to 256.
    InputConfig(1, 259, 45, Padding.GAPS, past=21, image_width=37, varies_integers=True),
)
# A model with a key-value cache also takes this step of one token.
DECODE_CONFIG = InputConfig(3, 1, 32, Padding.LEFT, past=70)
# The emulator's time is all arithmetic. This length is still past every attention tile.
EMULATOR_CONFIGS = tuple(replace(c, length=min(c.length, 130)) for c in INPUT_CONFIGS)
TYPICAL_REQUEST = InputConfig(batch=1, length=128, image_side=224, padding=Padding.NONE)
