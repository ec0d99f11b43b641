// AVX-512's vector width and tile shapes in baseline instructions. It is slow, and exists so that
// any CPU can test the logic of the AVX-512 microkernels.
#pragma once

#define ONNXOPT_UNROLL  // unrolling would only make the object files huge

#include "cpu/isa/avx512_tile_shape.h"
#include "cpu/isa/dispatch.h"
#include "cpu/microkernels/simd.h"

namespace onnxopt::cpu {
namespace {

struct InlinedConversions : Avx512TileShape {};

// Not inlined, so that all tiles share one copy of the longest conversion.
struct PortableWide : Avx512TileShape {
  [[gnu::noinline]] static auto upcast_f16(auto halves) {
    return Simd<InlinedConversions>::load<ElementType::kF16>(&halves);
  }
};

using ThisIsa = PortableWide;
constexpr IsaId kThisIsaId = IsaId::kPortableWide;

}  // namespace
}  // namespace onnxopt::cpu
