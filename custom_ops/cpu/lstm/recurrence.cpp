#include "cpu/lstm/recurrence.h"

#include <bit>

#include "cpu/microkernels/quantized_table.h"

namespace onnxopt::cpu {
namespace {

// About a microsecond, several times the cost of the barrier at the end of a time step.
constexpr int64_t kMinThreadMacs = 32 * 1024;
constexpr int64_t kTargetItemCount = 16;
constexpr int64_t kMinBlockRows = 12;
// A weight this small fits in each core's cache, so blocks of sequences run with no barrier.
constexpr int64_t kMaxHiddenSizeForBatchSplit = 128, kMinRowsForBatchSplit = 4;

// Inlined because GCC drops calls to functions that only prefetch.
[[gnu::always_inline]] inline void prefetch_rows(const float* row, int64_t stride, int64_t rows,
                                                 int64_t columns) {
  for (; rows > 0; --rows, row += stride) {
    for (int64_t i = 0; i < columns; i += kPanelWidth) __builtin_prefetch(row + i);
  }
}

}  // namespace

RecurrenceSchedule::RecurrenceSchedule(const LstmSpec& spec, int64_t batch, Threading threading) {
  const int64_t groups = spec.group_count(), direction_count = spec.direction_count();
  const bool is_parallel = threading == Threading::kThreadPool;
  const bool is_batch_split = is_parallel && spec.hidden_size <= kMaxHiddenSizeForBatchSplit &&
                              (batch >= 2 * kMinRowsForBatchSplit || direction_count > 1);
  const int64_t blocks_for_threads =
      is_batch_split
          ? std::min<int64_t>(std::bit_floor<uint64_t>(batch / kMinRowsForBatchSplit),
                              kTargetTaskCount)
          : std::min(ceil_div(kTargetItemCount, groups * direction_count), batch / kMinBlockRows);
  const EvenPartition blocks(
      batch, std::max(ceil_div(batch, kMaxCellGroups), is_parallel * blocks_for_threads));
  for (int direction = 0; direction < direction_count; ++direction) {
    for (int64_t block = 0; block < blocks.part_count(); ++block) {
      for (int64_t group = 0; group < groups; ++group) {
        items.push_back({direction, blocks.begin(block), group, int(blocks.size(block)), 1});
      }
    }
  }
  const int64_t item_macs = blocks.size(0) * spec.group_columns() * spec.hidden_size;
  const int64_t count = is_batch_split ? groups : items.size();
  const int64_t useful_threads = std::clamp<int64_t>(count * item_macs / kMinThreadMacs, 1, count);
  loop_plan = {.item_count = count,
               .max_claim_count =
                   std::min(ceil_div(kMinTaskMacs, item_macs), kMaxCellGroups / blocks.size(0)),
               .max_threads =
                   is_parallel && !is_batch_split ? std::min(useful_threads, kTargetTaskCount) : 1};
}

Recurrence::Recurrence(const LstmRunContext& run, Threading threading)
    : LstmRunContext(run),
      plan_(spec, call.batch, threading),
      stride_((spec.group_count() | 1) *
              kPanelWidth),  // an odd line count avoids cache set conflicts
      states_(context, arena, count_elements({spec.direction_count() * 3, call.batch, stride_})) {}

void Recurrence::load_states(int64_t layer) {
  std::fill(states_.data(), get_state(spec.direction_count(), 0, 0), 0.f);
  if (!call.initial_hidden) return;
  const int64_t size = spec.hidden_size;
  const ElementType type = spec.output_type;
  int64_t index = layer * spec.direction_count() * call.batch * size;
  for (int direction = 0; direction < spec.direction_count(); ++direction) {
    for (int64_t row = 0; row < call.batch; ++row, index += size) {
      if (step_count == 0 || !is_active(row, 0)) continue;  // an empty sequence ends with zeros
      kernels.upcast(type, get_element_ptr(call.initial_hidden, type, index), size,
                     get_hidden_before(0, direction, row));
      if (!call.initial_cell) continue;
      kernels.upcast(type, get_element_ptr(call.initial_cell, type, index), size,
                     get_cell(direction, row));
    }
  }
}

void Recurrence::store_states(int64_t layer) const {
  if (!call.final_hidden) return;
  const int64_t size = spec.hidden_size;
  const ElementType type = spec.output_type;
  int64_t index = layer * spec.direction_count() * call.batch * size;
  for (int direction = 0; direction < spec.direction_count(); ++direction) {
    for (int64_t row = 0; row < call.batch; ++row, index += size) {
      kernels.downcast(type, get_hidden_before(step_count, direction, row), size,
                       get_element_ptr(call.final_hidden, type, index));
      if (!call.final_cell) continue;
      kernels.downcast(type, get_cell(direction, row), size,
                       get_element_ptr(call.final_cell, type, index));
    }
  }
}

void Recurrence::run_time_steps(int64_t first_step, int64_t count,
                                const DirectionInputs* direction_inputs, float* output) {
  parallel_for(context, plan_.team_count(), [&](int64_t team) {
    run_team(first_step, first_step + count, &plan_.items[team * plan_.loop_plan.item_count],
             direction_inputs, output);
  });
}

void Recurrence::run_team(int64_t begin, int64_t end, const WorkItem* items,
                          const DirectionInputs* direction_inputs, float* output) const {
  const PackedWeight& weight = direction_inputs[0].weight.packed;
  const QuantizedKernels* quantized_kernels = weight.scales.kernels;
  const int64_t quantized_size =
      quantized_kernels ? items[0].rows * quantized_kernels->get_row_length(weight.k_size) : 0;
  BarrierLoop::run(context, begin, end, plan_.loop_plan, [&] {
    return [&, input = GemmInput{{context, arena, quantized_size}}](int64_t step, int64_t index,
                                                                    int64_t count) mutable {
      for (const int64_t stop = index + count; index < stop;) {
        WorkItem item = items[index];  // merged with the block's following groups
        index += item.groups = std::min(stop - index, spec.group_count() - item.group);
        run_item(item, step, direction_inputs[item.direction], input, output);
      }
    };
  });
}

void Recurrence::run_item(WorkItem item, int64_t step, const DirectionInputs& inputs,
                          GemmInput& input, float* output) const {
  const int direction = item.direction;
  const int64_t time = spec.is_reverse(direction) ? step_count - 1 - step : step;
  const int64_t unit = item.group * kPanelWidth, first = item.row, end = first + item.rows;
  const int64_t units = std::min<int64_t>(item.groups * kPanelWidth, spec.hidden_size - unit);
  const int64_t width = spec.out_features();
  float* const dst_rows =
      output + (time * call.batch + first) * width + direction * spec.hidden_size + unit;
  prefetch_rows(dst_rows, width, item.rows, units);

  // Batches are often sorted by length, so the sequences that have ended are contiguous.
  while (item.rows && !is_active(item.row, time)) ++item.row, --item.rows;
  while (item.rows && !is_active(item.row + item.rows - 1, time)) --item.rows;
  alignas(kCacheLineBytes) float gates[kMaxCellGroups * kLstmGates * kPanelWidth];
  const int64_t columns = item.groups * spec.group_columns(),
                first_column = item.group * spec.group_columns();
  const float* projected =
      inputs.projected + first_column +
      ((time - inputs.first_time_index) * call.batch + item.row) * spec.columns();
  const GateAddend addend = spec.is_gru() ? GateAddend{inputs.recurrent_bias + first_column, 0}
                                          : GateAddend{projected, spec.columns()};
  if (step == 0 && !call.initial_hidden) {
    for (int row = 0; row < item.rows; ++row) {
      std::copy_n(addend.data + row * addend.stride, columns, gates + row * columns);
    }
  } else if (item.rows) {
    prepare_gemm_input(item, step, inputs.weight, input);
    if (spec.is_gru()) prefetch_rows(projected, spec.columns(), item.rows, columns);
    run_gemm(item, input, inputs.weight.packed.slice_panels(first_column / kPanelWidth, columns),
             BarrierLoop::is_reversed(step), addend, gates);
  }
  for (int64_t row = item.row, next; row < item.row + item.rows; row = next + 1) {
    for (next = row; next < end && is_active(next, time);) ++next;
    if (next == row) continue;
    float* const state =
        spec.is_gru() ? get_hidden_before(step, direction, row) : get_cell(direction, row);
    lstm_kernels.update_cells[int(spec.cell)](
        {gates + (row - item.row) * columns, int(next - row), item.groups, state + unit,
         get_hidden_before(step + 1, direction, row) + unit, stride_,
         projected + (row - item.row) * spec.columns(), spec.columns()});
  }

  for (int64_t row = first; row < end; ++row) {
    float* hidden = get_hidden_before(step + 1, direction, row) + unit;
    float* dst = dst_rows + (row - first) * width;
    if (is_active(row, time)) {
      std::copy_n(hidden, units, dst);
    } else {
      std::copy_n(get_hidden_before(step, direction, row) + unit, units, hidden);
      std::fill_n(dst, units, 0.f);
    }
  }
}

// Runs once per time step for all the consecutive groups that a thread processes.
void Recurrence::prepare_gemm_input(const WorkItem& item, int64_t step, const LstmWeight& weight,
                                    GemmInput& input) const {
  const float* hidden = get_hidden_before(step, item.direction, item.row);
  if (input.src == hidden && input.step == step) return;
  input.src = input.data = hidden;
  input.step = step;
  input.stride = stride_;
  // Other cores have just written the state, and the microkernel would take the misses serially.
  prefetch_rows(hidden, stride_, std::min(item.rows, kernels.mr), spec.hidden_size);
  if (const QuantizedKernels* quantized_kernels = weight.packed.scales.kernels) {
    input.data = input.quantized.data();
    input.stride = quantized_kernels->get_row_length(weight.packed.k_size);
    quantized_kernels->quantize_rows({hidden, stride_, item.rows, spec.hidden_size,
                                      weight.smoothing_scales, input.quantized.data(),
                                      input.stride});
  }
}

void Recurrence::run_gemm(const WorkItem& item, const GemmInput& input, const PackedWeight& weight,
                          bool is_reversed, GateAddend addend, float* acc) const {
  const EvenPartition m_tiles(item.rows, ceil_div(item.rows, kernels.mr));
  const int panels = weight.panel_count(), nr_panels = kernels.nr_panels[m_tiles.size(0)];
  const int panel_step = is_reversed ? -nr_panels : nr_panels;

  GemmArgs args{};
  args.lda = input.stride;
  args.panel_bytes = weight.panel_bytes();
  args.b_scale_stride = weight.scale_stride();
  args.k_size = weight.k_size;
  args.segment_count = 1;
  args.ldc = weight.columns;
  for (int panel = is_reversed ? (panels - 1) / nr_panels * nr_panels : 0;
       0 <= panel && panel < panels; panel += panel_step) {
    const int count = std::min(nr_panels, panels - panel);
    args.b = static_cast<const char*>(weight.data) + panel * args.panel_bytes;
    args.b_scales = weight.scales.data + panel * args.b_scale_stride;
    // The M tiles share the prefetch of the next N tile. A single one leaves it to the hardware.
    args.prefetch.address = reinterpret_cast<uintptr_t>(args.b);
    if (m_tiles.part_count() > 1) {
      args.prefetch.address += panel_step * args.panel_bytes;
      args.prefetch.panel_bytes = args.panel_bytes;
      args.prefetch.increment =
          ceil_div(kPrefetchInterval * weight.k_stride_bytes(), m_tiles.part_count());
    }
    for (int64_t tile = 0; tile < m_tiles.part_count(); ++tile) {
      const int64_t row = m_tiles.begin(tile), rows = m_tiles.size(tile);
      args.a = input.data + row * input.stride;
      args.partial_sums = {addend.data + row * addend.stride + panel * kPanelWidth, addend.stride};
      args.c = acc + row * weight.columns + panel * kPanelWidth;
      prefetch_rows(args.partial_sums.data, addend.stride, rows, count * kPanelWidth);
      select_microkernel(weight, rows, count)(args);
      advance_prefetch(args);
    }
  }
}

GemmMicrokernel Recurrence::select_microkernel(const PackedWeight& weight, int rows,
                                               int panels) const {
  if (weight.scales.kernels) return weight.scales.kernels->gemm[rows][panels];
  if (rows == 1 && panels == kLstmGates) return lstm_kernels.gemv_gates[int(weight.type)];
  return kernels.gemm[rows][panels][int(weight.type)];
}

}  // namespace onnxopt::cpu
