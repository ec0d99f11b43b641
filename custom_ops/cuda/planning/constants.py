"""Constants that the planners share with the launcher and the kernels.

BLOCK_K_BYTES is `onnxopt::cuda::kBlockKBytes` in C++. The launcher gets the integers and the enums
from the generated schema.h, and kernels get the integers at the top of their plan's source. The
build runs this file on its own, so it imports only the standard library.
"""

from enum import IntEnum

PLAN_VERSION = 9
MAX_FILE_NAME_LENGTH = 200  # a longer signature is split into directories

BLOCK_K_BYTES = 128  # a K block is one cache line, which is also TMA's widest swizzle
VECTOR_BYTES = 16  # the widest per-thread access, and the row alignment of TMA and cp.async
GATHER_THREADS = 256
LAUNCH_ROW_ALIGNMENT = 256  # keeps tiles whole and pointers aligned when Linear splits its rows

# In the LSTM kernel, the weights are the GEMM's A operand and the batch is N. A warp's tile has:
LSTM_BATCH_TILE = 8  # this many sequences,
LSTM_GROUP_UNITS = 8  # the four gates of this many hidden units,
LSTM_CHUNK_BYTES = 64  # and this much of K, one vector per lane.


class ConvAlgorithm(IntEnum):
    """The `method` setting of a Conv's plan, which decides how its weight is packed."""

    IMPLICIT_GEMM = 0
    PATCHES = 1
    EXPLICIT_IM2COL = 2
    DEPTHWISE = 3
