"""The ai.onnxopt ops: their stored form and their properties, for Python and C++.

Users keep files in this form, so stored names may be added but never changed. The build reads this
package to generate C++ headers, so it imports only itself and the standard library.
"""
# ruff: noqa: F403, F405

from .attention import *
from .attributes import *
from .base import *
from .batched_matmul import *
from .cached_attention import *
from .col2im import *
from .concat import *
from .conv import *
from .dynamic_view import *
from .embedding import *
from .epilogue import *
from .formats import *
from .gather_rows import *
from .group_norm import *
from .linear import *
from .lstm import *
from .mask_rows import *
from .norm import *
from .packing import *
from .pointwise import *
from .pool import *
from .prepend_tokens import *
from .region import *
from .resize import *
from .rotary import *
from .rotary_tables import *
from .slice import *
from .token_pool import *
from .types import *
from .view import *
from .window import *

OPS: dict[str, type[Op]] = {
    op.__name__: op
    for op in (
        *(Linear, BatchedMatMul, Attention, Norm, Conv, Pool, Resize, Pointwise, LSTM),
        *(Concat, Slice),
        *(View, TokenPool, PrependTokens, MaskRows, Rotary, RowMap, PackRows),
        *(CachedAttention, RotaryTables, Embedding),
        *(GroupNorm, Col2Im, DynamicView),
        GatherRows,
    )
}
