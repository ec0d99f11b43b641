#include "cpu/gemm/small_gemm.h"

#include "cpu/partition.h"

namespace onnxopt::cpu {

void Prefetcher::add(const MatrixView& matrix) {
  const bool is_contiguous = matrix.stride == matrix.columns;
  if (is_contiguous || matrix.rows <= 0 || queue_.end == PrefetchQueue::kCapacity) return;
  const int64_t element_bytes = get_element_size(matrix.type);
  queue_.matrices[queue_.end++] = {reinterpret_cast<uintptr_t>(matrix.data),
                                   matrix.stride * element_bytes, matrix.columns * element_bytes,
                                   matrix.rows};
}

void Prefetcher::set_rate(int64_t mac_count) {
  constexpr float kMaxBytesPerMac = 1.f / 6;  // faster prefetches only queue up
  int64_t bytes = 0;
  for (int i = 0; i < queue_.end; ++i)
    bytes += queue_.matrices[i].count * queue_.matrices[i].row_bytes;
  bytes_per_mac_ = std::min(kMaxBytesPerMac, float(bytes) / mac_count);
  pending_bytes_ = 0;
}

void Prefetcher::advance(int64_t mac_count) {
  if (queue_.begin == queue_.end) return;
  pending_bytes_ += int64_t(mac_count * bytes_per_mac_);
  while (pending_bytes_ > 0 && queue_.begin < queue_.end) pending_bytes_ -= queue_.prefetch_row();
}

void run_small_gemm(const BaseKernels& kernels, const SmallGemmArgs& gemm, Prefetcher& prefetcher) {
  const EvenPartition m_tiles(gemm.m, ceil_div(gemm.m, kernels.mr));
  const int64_t panel_count = ceil_div(gemm.n, kPanelWidth);
  const EvenPartition n_tiles(panel_count,
                              ceil_div(panel_count, kernels.nr_panels[m_tiles.size(0)]));
  GemmArgs args{};
  args.lda = gemm.lda;
  args.panel_bytes = gemm.packed_k * kPanelWidth * sizeof(float);
  args.k_size = gemm.k;
  args.b_scale_stride = kPanelWidth;
  args.output_scale = gemm.output_scale;
  args.ldc = gemm.ldc;
  args.prefetch.address = reinterpret_cast<uintptr_t>(&args);  // B needs no prefetch
  for (int64_t n_tile = 0; n_tile < n_tiles.part_count(); ++n_tile) {
    const int64_t column = n_tiles.begin(n_tile) * kPanelWidth,
                  width = n_tiles.size(n_tile) * kPanelWidth;
    const int panels =
        get_panel_index(gemm.quantized_kernels ? width : std::min(width, gemm.n - column));
    if (gemm.quantized_kernels) args.b_scales = gemm.b_scales + column;
    args.b = reinterpret_cast<const char*>(gemm.packed_b + column * gemm.packed_k);
    for (int64_t m_tile = 0, row = 0; m_tile < m_tiles.part_count();
         row += m_tiles.size(m_tile++)) {
      args.a = gemm.a + row * gemm.lda;
      args.c = gemm.c + row * gemm.ldc + column;
      if (gemm.should_accumulate) args.partial_sums = {args.c, gemm.ldc};
      prefetcher.advance(m_tiles.size(m_tile) * width * gemm.k);
      (gemm.quantized_kernels
           ? gemm.quantized_kernels->gemm[m_tiles.size(m_tile)][panels]
           : kernels.gemm[m_tiles.size(m_tile)][panels][int(ElementType::kF32)])(args);
    }
  }
}

}  // namespace onnxopt::cpu
