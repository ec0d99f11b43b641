// AVX-512's vector width and register tile, which portable_wide.h shares.
#pragma once

namespace onnxopt::cpu {

struct Avx512TileShape {
  static constexpr int kLanes = 16;
  // Of 32 registers, 24 hold accumulators, 3 hold B and 1 holds A.
  static constexpr int kMr = 8;
  static consteval int get_nr_panels(int rows) { return rows <= 2 ? 4 : 3; }
};

}  // namespace onnxopt::cpu
