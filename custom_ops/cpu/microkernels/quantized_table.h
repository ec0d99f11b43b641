// The int16 and int8 microkernels. Their GEMMs have the tile shapes of BaseKernels::gemm, with a
// 32-bit word of two or four integers in place of each float.
#pragma once

#include "cpu/microkernels/base_table.h"

namespace onnxopt::cpu {

// A quantized row is a sequence of 32-bit words, typed as floats. Each block holds its integers and
// then their scale. An int8 block starts with a compensation word that cancels the weights' zero
// point. All-zero bytes encode a row of zeros. A row is valid only for the table that quantized it.
template <Format kFormat>
struct QuantizedBlockLayout {
  static constexpr bool kIsInt8 = kFormat == Format::kInt8;
  static constexpr int kValuesPerWord = kIsInt8 ? 4 : 2;
  static constexpr int kBlockSize = kIsInt8 ? kInt8Block : kInt16Block;
  static constexpr int kBlockWords = kBlockSize / kValuesPerWord;
  static constexpr int kCompensationWords = kIsInt8;
  static constexpr int kMetadataWords = kCompensationWords + 1;
};

struct QuantizeArgs {
  const float* src;
  int64_t src_stride, rows, features;
  const float* smoothing_scales;  // one multiplier per feature; in affine8, see affine_table.h
  float* dst;
  int64_t dst_stride;
};

struct QuantizedKernels {
  int values_per_word, block_words, metadata_words;
  int header_words;  // at the start of a row; only affine8 has any

  // Indexed by row count and panel count, without kHalfPanel. `k_size` counts the weight's words,
  // and each segment starts a new block.
  GemmMicrokernel gemm[kMaxMr + 1][kMaxNrPanels + 1];
  // A block with a non-finite element gets a NaN scale. Single-block rows may be quantized in
  // place.
  void (*quantize_rows)(const QuantizeArgs&);
  // Quantizes float32 panels to the stored weight layout, without smoothing, possibly in place.
  // This and the next two are null for int8.
  void (*quantize_panels)(const float* panels, int64_t panel_count, int64_t features, float* dst,
                          float* scales);
  // Divides each feature by its absmax over all panels. Writes those values to `absmax`, padded to
  // a whole panel.
  void (*equalize_panels)(float* panels, int64_t panel_count, int64_t features, float* absmax);
  // Fuses BaseKernels::exponentiate_scores and quantize_rows, for single-block rows. The rows and
  // the smoothing scales are padded to whole panels, and the padding scores must be -infinity.
  void (*exponentiate_and_quantize)(const QuantizeArgs& scores, float* row_maxima, float* row_sums);

  // Microkernels must not call these three; see isa/dispatch.h.
  int64_t count_words(int64_t features) const {
    return (features + values_per_word - 1) / values_per_word;
  }
  int64_t count_blocks(int64_t words) const { return (words + block_words - 1) / block_words; }
  int64_t get_row_length(int64_t words) const {
    return words ? header_words + words + count_blocks(words) * metadata_words : 0;
  }
};

struct QuantizedKernelVariants {
  const QuantizedKernels *int16[2], *int8[2];  // indexed by whether the CPU has VNNI
};

// `format` must be int16 or int8.
const QuantizedKernels& select_quantized_kernels(Format format);

}  // namespace onnxopt::cpu
