"""The rules, in the order in which they run."""

from .fusions.attention import (
    decomposed,
    head_norm,
    interleaved_heads,
    kv_cache,
    rotary,
    rotary_tables,
    shared_cache,
    standard_op,
    window_mask,
)
from .fusions.contrib import rule as contrib
from .fusions.conv import (
    boundaries,
    channels_last,
    patches,
    pointwise,
    resize_last,
    simplify,
    tokens,
)
from .fusions.epilogue import extend
from .fusions.gemm import (
    batched_matmul,
    embedding,
    gate,
    gate_halves,
    half_operands,
    horizontal,
    linear,
    matmul_nbits,
    pack_weights,
    reshape_first,
)
from .fusions.lstm import stack, steps, unrolled
from .fusions.norm import (
    group_norm,
    guard_layer_norm,
    input_norm,
    normalization,
    prologue_epilogue,
    rows_as_channels,
    sample_addend,
)
from .fusions.quantized import lowering, nan_guards, roundings
from .fusions.small_ops import (
    cast,
    copies,
    gather_rows,
    mask_rows,
    pool_first,
    prepend_tokens,
    token_pool,
    view,
)
from .fusions.small_ops.normalization import L2_RULE, SOFTMAX_RULE
from .normalize import (
    decomposed_einsum,
    drop_branches,
    drop_no_ops,
    einsum,
    fold_constants,
    fold_expressions,
    fold_pad,
    fold_shapes,
    outer_product,
)

BEFORE_SHAPES = (fold_constants.RULE, *lowering.RULES)
ON_SHAPES = (
    fold_shapes.RULE,
    drop_branches.RULE,
    drop_no_ops.RULE,
    fold_constants.RULE,  # scales that were computed from a head size
)
AFTER_SHAPES = (
    *roundings.NORMALIZING_RULES,
    nan_guards.RULE,
    fold_expressions.MASK_RULE,
    contrib.RULE,
    einsum.RULE,
    decomposed_einsum.RULE,
    outer_product.RULE,
    unrolled.RULE,
    *steps.RULES,
    stack.RULE,
    fold_expressions.PROJECTION_RULE,  # after LSTM cells, whose first state may be a constant
    fold_pad.RULE,
    rows_as_channels.RULE,  # or `group-norm` would match its InstanceNormalization
    group_norm.RULE,
    channels_last.RULE,
    boundaries.ROUND_TRIPS,
    patches.RULE,
    sample_addend.RULE,
    # Attention and norms go first, or an epilogue would take the scales that belong to them.
    interleaved_heads.RULE,
    head_norm.RULE,
    rotary.RULE,  # before attention, which then reads its merged result
    rotary_tables.RULE,
    standard_op.SPLIT_HEADS,
    standard_op.RULE,
    window_mask.RULE,
    window_mask.EXPANDED_RULE,
    decomposed.RULE,
    normalization.RULE,
    prologue_epilogue.EPILOGUE_RULE,
    linear.RULE,
    matmul_nbits.RULE,
    roundings.DROP_RULE,  # before an epilogue can take the rounding
    batched_matmul.RULE,
    extend.RULE,
    reshape_first.RULE,  # after the bias, which stands between a MatMul and its Reshape
    tokens.EPILOGUE_RULE,
    gate_halves.RULE,
    extend.RULE,
    gate.RULE,
    embedding.TIED_RULE,  # or a Norm would read the weight in place, which prevents packing it
    prologue_epilogue.PROLOGUE_RULE,  # takes the sums that no epilogue did
    pointwise.RULE,  # and this takes the rest
    rotary.NORM_RULE,  # after the norm has absorbed its casts
    kv_cache.RULE,  # before `siblings`, which then sees that the values are read in place
    extend.RULE,
    simplify.FOLD_SCALE,
    boundaries.TRANSPOSES,
    simplify.AS_LINEAR,
    resize_last.RULE,
    horizontal.RULE,
    horizontal.BYPASS_SPLIT,
    horizontal.MERGE_ROTARIES,
    fold_constants.RULE,
    # These take only what the rules above left. A cast or a view needs its neighbors fused first.
    embedding.RULE,
    prepend_tokens.RULE,
    token_pool.RULE,
    mask_rows.RULE,
    L2_RULE,
    SOFTMAX_RULE,
    half_operands.RULE,
    input_norm.RESIDUAL_RULE,
    roundings.POINTWISE_RULE,
    roundings.RESTORE_RULE,
    pointwise.BETWEEN_RULE,
    gather_rows.RULE,
    copies.SLICE_RULE,
    copies.CONCAT_RULE,  # after the Slices, which it may join again
    cast.RULE,
    view.RULE,
    pool_first.RULE,
    embedding.PACK_RULE,
    shared_cache.RULE,  # after every layer has dropped its mask's nodes, which read cache lengths
    pack_weights.RULE,  # needs to see every consumer of a weight in its final form
    input_norm.RULE,  # last, so that no other rule sees a Linear with a norm
    guard_layer_norm.RULE,
)
RULE_NAMES = tuple(dict.fromkeys(rule.name for rule in BEFORE_SHAPES + ON_SHAPES + AFTER_SHAPES))
