// Winograd convolution of Format::kAffine8, in integers that give the direct convolution's sums.
#pragma once

#include "cpu/microkernels/conv_table.h"
#include "cpu/microkernels/quantized_table.h"

namespace onnxopt::cpu {

// With these points, transformed inputs and weights fit int16.
inline constexpr int kIntegerWinogradPoints[][2] = {{1}, {1, 2}};

// G times `multiplier` has only integers, so each result is multiplier^2 times its sum, modulo
// 2^32. The odd factor of that has an inverse, and the even one costs `shift` bits of range.
struct IntegerWinogradScaling {
  int multiplier, shift;
  uint32_t odd_inverse;
  int infinity_factor;  // of G's last row; the output transform applies it, to keep weights small
};
inline constexpr IntegerWinogradScaling kIntegerWinogradScalings[] = {{2, 2, 1, 1},
                                                                      {24, 6, 0x38e38e39, 4}};

// `quantize_rows` writes int16 values with the zero point subtracted, and `gemm` stores its int32
// sums as they are. The input transform's `channels` counts words.
struct AffineWinogradKernels : QuantizedKernels {
  WinogradTransformKernels transforms[kWinogradVariantCount];
};

// Null where the direct convolution has dot products that int16 ones would not beat.
const AffineWinogradKernels* select_affine_winograd_kernels();

}  // namespace onnxopt::cpu
