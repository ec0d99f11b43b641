"""Plans LSTM: each block takes few enough hidden units that the most layers run concurrently."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from ....schema import (
    LSTM,
    LSTM_GATES,
    CellType,
    ElementType,
    Linear,
    SequenceLayout,
    Shapes,
    WeightLayout,
)
from ...gpu_spec import GpuSpec
from ..constants import (
    LSTM_BATCH_TILE,
    LSTM_CHUNK_BYTES,
    LSTM_GROUP_UNITS,
    VECTOR_BYTES,
)
from ..gemm_variants import ceil_div
from ..launch_plan import (
    UNTUNED,
    WARP_SIZE,
    Kernel,
    LaunchPlan,
    Route,
    TunedChoices,
    apply_tuned_choices,
    generate_entry_point,
)

_MAX_SPLITS = 8  # warps, which leaves each thread 255 registers
_BLOCK_UNITS = (8, 16, 24, 32)  # a thread for each unit of each sequence of a tile
_MAX_K_TILES = 16
_FREE_REGISTERS = 176  # of a thread, beside those for addresses and the gates
_3XTF32_REGISTERS = 32  # for the high and low parts of operands in use
_CHEAP_INPUT_BYTES = 1024  # whose GEMM takes less time than an inter-block exchange
_SETUP_SYMBOL = "onnxopt_lstm_setup"
_SETUP_THREADS = 256

_PROBLEM = """
struct Problem {{
  using Element = {element};
  using Output = {output};
  static constexpr bool kHasInputProjection = {projects:d};
  static constexpr bool kIsGru = {is_gru:d};
}};
"""


@dataclass(frozen=True)
class LstmConfig:
    """The kernel's compile-time configuration. Each warp takes one chunk of a K tile."""

    units: int  # hidden units per thread block
    split_count: int
    hidden_k_tiles: int  # whose weights are resident on chip
    input_k_tiles: int
    register_k_tiles: int  # the other resident K tiles are in shared memory
    streams_weights: bool  # there are more hidden K tiles, whose weights are loaded at each step
    is_3xtf32: bool

    @property
    def name(self) -> str:
        suffix = "_streaming" * self.streams_weights + "_exact" * self.is_3xtf32
        return f"mma_{self.units}_units{suffix}"

    @property
    def threads(self) -> int:
        return max(self.split_count * WARP_SIZE, self.units * LSTM_BATCH_TILE)

    @property
    def shared_bytes(self) -> int:
        k_tiles = self.hidden_k_tiles + self.input_k_tiles - self.register_k_tiles
        weights = k_tiles * self.units * LSTM_GATES * LSTM_CHUNK_BYTES
        return self.split_count * (weights + LSTM_BATCH_TILE * (self.units + 1) * VECTOR_BYTES)


def make_plan(spec: LSTM, gpu: GpuSpec, tuned: TunedChoices = UNTUNED) -> LaunchPlan:
    fused_bytes = select_fused_bytes(spec, gpu)
    configs = list_candidates(spec, gpu)
    configs_3xtf32 = (
        list_configs(spec, gpu, fused_bytes, is_3xtf32=True)
        if spec.weight_type is ElementType.F32
        else []
    )
    routes = apply_tuned_choices({1: configs[0]}, configs, tuned)
    fallbacks = _list_fallbacks(spec, gpu, [*routes.values(), *configs_3xtf32[:1]])
    return replace(
        assemble_plan(
            spec, gpu, fused_bytes, routes, {1: configs_3xtf32[0]} if configs_3xtf32 else {}
        ),
        fallbacks=fallbacks,
    )


def list_candidates(spec: LSTM, gpu: GpuSpec) -> list[LstmConfig]:
    return list_configs(spec, gpu, select_fused_bytes(spec, gpu))


def get_route_size(spec: LSTM, inputs: Shapes, outputs: Shapes) -> int:
    return outputs[0][spec.output_layout is SequenceLayout.TIME_MAJOR]


def assemble_plan(
    spec: LSTM,
    gpu: GpuSpec,
    fused_bytes: int,
    configs: Mapping[int, LstmConfig],
    configs_3xtf32: Mapping[int, LstmConfig],
) -> LaunchPlan:
    """Both mappings are keyed by the first batch size that selects a configuration.

    A layer whose input is wider than `fused_bytes` has it projected beforehand, for all steps, by a
    Linear.
    """
    element, columns = spec.weight_type, spec.direction_count * _get_padded_units(spec) * LSTM_GATES
    projections = tuple(
        Linear(pitch // element.size, columns, element, element, ElementType.F32, WeightLayout.NK)
        for pitch in _get_input_pitches(spec)
        if pitch > fused_bytes
    )
    statement = f"initialize_lstm_workspace<{spec.input_type.name}, {element.name}>(arguments)"
    setup = generate_entry_point(_SETUP_SYMBOL, "LstmSetupArguments", statement, _SETUP_THREADS)
    return LaunchPlan(
        spec.signature,
        gpu,
        ("lstm/lstm.cuh",),
        _PROBLEM.format(
            element=element.name,
            output=spec.output_type.name,
            projects=bool(projections),
            is_gru=spec.cell is CellType.GRU,
        ),
        tuple(Route(size, _make_kernel(config)) for size, config in configs.items()),
        tuple(Route(size, _make_kernel(config)) for size, config in configs_3xtf32.items()),
        {"fused_bytes": fused_bytes},
        size_unit="sequences",
        helper_kernels=(Kernel("setup", _SETUP_SYMBOL, setup, _SETUP_THREADS, shared_bytes=0),),
        dependencies=projections,
    )


def select_fused_bytes(spec: LSTM, gpu: GpuSpec) -> int:
    """The widest input that the kernel multiplies itself. Only such layers can join a wavefront."""
    first_pitch, *other_pitches = _get_input_pitches(spec)
    # The slowest layer sets the pace of all.
    is_moderate = first_pitch <= max(2 * _get_hidden_pitch(spec), _MAX_SPLITS * LSTM_CHUNK_BYTES)
    waves = {0: spec.layers}
    for fused_bytes in [max([first_pitch, *other_pitches])] * is_moderate + other_pitches:
        # 3xTF32 kernels have the fewest free registers, and must run on the same weights.
        if configs := list_configs(
            spec, gpu, fused_bytes, is_3xtf32=spec.weight_type is ElementType.F32
        ):
            waves[fused_bytes] = _count_waves(spec, gpu, configs[0], fused_bytes)
    # With equal wave counts, one GEMM over all steps is better, unless it saves almost nothing.
    return min(
        waves,
        key=lambda fused_bytes: (
            waves[fused_bytes],
            fused_bytes > _CHEAP_INPUT_BYTES,
            -fused_bytes,
        ),
    )


def list_configs(
    spec: LSTM, gpu: GpuSpec, fused_bytes: int, is_3xtf32: bool = False
) -> list[LstmConfig]:
    """The configurations that fit the weights for inputs of `fused_bytes`, fastest first."""

    def get_sort_key(config: LstmConfig) -> tuple[int, bool, int]:
        return _count_waves(spec, gpu, config, fused_bytes), config.streams_weights, config.units

    sizes = [units for units in _BLOCK_UNITS if units <= _get_padded_units(spec)]
    configs = [_make_config(spec, gpu, units, fused_bytes, is_3xtf32) for units in sizes]
    return sorted(
        (config for config in configs if not (fused_bytes and config.streams_weights)),
        key=get_sort_key,
    )


def _get_padded_units(spec: LSTM) -> int:
    return ceil_div(spec.hidden_size, LSTM_GROUP_UNITS) * LSTM_GROUP_UNITS


def _get_hidden_pitch(spec: LSTM) -> int:
    return spec.direction_count * _get_padded_units(spec) * spec.weight_type.size


def _get_input_pitches(spec: LSTM) -> list[int]:
    """Of the first layer, and of the others if there are any."""
    first_pitch = ceil_div(spec.in_features * spec.weight_type.size, VECTOR_BYTES) * VECTOR_BYTES
    return [first_pitch, _get_hidden_pitch(spec)][: spec.layers]


def _count_layer_blocks(spec: LSTM, block_units: int) -> int:
    return spec.direction_count * ceil_div(spec.hidden_size, block_units)


def _list_fallbacks(spec: LSTM, gpu: GpuSpec, selected: Iterable[LstmConfig]) -> tuple[range, ...]:
    """The SM counts that cannot hold a layer of `selected`, but can with more units per block.

    They need their own plan, since `select_fused_bytes`, and so the weight packing, may differ.
    """
    block_counts = (_count_layer_blocks(spec, config.units) for config in selected)
    required = max((count for count in block_counts if count <= gpu.sm_count), default=0)
    usable_units = [units for units in _BLOCK_UNITS if units <= _get_padded_units(spec)]
    limits = {_count_layer_blocks(spec, units) for units in usable_units}
    pairs = itertools.pairwise(sorted(limit for limit in limits if limit <= required))
    return tuple(itertools.starmap(range, pairs))


def _count_waves(spec: LSTM, gpu: GpuSpec, config: LstmConfig, fused_bytes: int) -> int:
    """How many launches the stack takes. More than `spec.layers` means one for each step."""
    blocks = _count_layer_blocks(spec, config.units)
    if blocks > gpu.sm_count:
        return spec.layers + 1
    concurrent_layers = gpu.sm_count // blocks if fused_bytes and spec.direction_count == 1 else 1
    return ceil_div(spec.layers, concurrent_layers)


def _make_config(
    spec: LSTM, gpu: GpuSpec, units: int, fused_bytes: int, is_3xtf32: bool
) -> LstmConfig:
    k_bytes = _get_padded_units(spec) * spec.weight_type.size, fused_bytes
    split_count = min(_MAX_SPLITS, ceil_div(max(k_bytes), LSTM_CHUNK_BYTES))
    hidden_k_tiles, input_k_tiles = (
        ceil_div(size, split_count * LSTM_CHUNK_BYTES) for size in k_bytes
    )

    def make_with_resident(resident_k_tiles: int) -> LstmConfig:
        # A thread has an accumulator for each unit, and in each K tile two words of each unit's
        # weights and a vector of operands. Streaming takes the registers of one more K tile. 3xTF32
        # kernels have two parts of each accumulator and weight.
        streams_weights, k_tiles = (
            resident_k_tiles < hidden_k_tiles,
            resident_k_tiles + input_k_tiles,
        )
        gru_registers = units // 4 * (spec.cell is CellType.GRU)  # the candidates' input terms
        free_registers = (
            _FREE_REGISTERS
            - units
            - is_3xtf32 * (units + _3XTF32_REGISTERS)
            - 4 * k_tiles
            - gru_registers
        )
        in_registers = min(
            k_tiles, max(0, free_registers // (2 * units * (1 + is_3xtf32)) - streams_weights)
        )
        return LstmConfig(
            units,
            split_count,
            resident_k_tiles,
            input_k_tiles,
            in_registers,
            streams_weights,
            is_3xtf32,
        )

    shared_budget = gpu.get_shared_budget()
    options = map(
        make_with_resident, range(min(hidden_k_tiles, _MAX_K_TILES - input_k_tiles), 0, -1)
    )
    return next(
        (option for option in options if option.shared_bytes <= shared_budget),
        make_with_resident(0),
    )


def _make_kernel(config: LstmConfig) -> Kernel:
    fields = {
        "kUnits": config.units,
        "kSplits": config.split_count,
        "kHiddenKTiles": config.hidden_k_tiles,
        "kInputKTiles": config.input_k_tiles,
        "kRegisterKTiles": config.register_k_tiles,
        "kStreamsWeights": config.streams_weights,
        "kIs3xTf32": config.is_3xtf32,
        "kThreads": config.threads,
        "kSharedBytes": config.shared_bytes,
    }
    constants = ", ".join(f"{name} = {value:d}" for name, value in fields.items())
    symbol = f"onnxopt_lstm_{config.name}"
    statement = f"Lstm<Problem, {config.name}>(arguments).run()"
    return Kernel(
        config.name,
        symbol,
        f"\nstruct {config.name} {{\n  static constexpr int {constants};\n}};\n"
        + generate_entry_point(symbol, "LstmArguments", statement, config.threads),
        config.threads,
        config.shared_bytes,
        settings={"units": config.units},
    )
