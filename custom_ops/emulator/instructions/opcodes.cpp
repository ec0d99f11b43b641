// Maps each opcode to its decode function. Unlisted opcodes are rejected.
#include "instructions/instructions.h"

namespace emulator {
namespace {

Handler decode_arithmetic(Decoder& decoder) {
  return decoder.has_float_type() ? decode_float_arithmetic(decoder)
                                  : decode_integer_arithmetic(decoder);
}

Handler decode_trap(Decoder&) {
  return [](Warp&, LaneMask) { fail(CUDA_ERROR_LAUNCH_FAILED, "the kernel trapped"); };
}

Handler decode_sleep(Decoder& decoder) {
  decoder.expect("u32");
  decoder.consume_source();
  return make_nop_handler();
}

struct Family {
  std::string_view opcodes;
  Handler (*decode)(Decoder&);
};

constexpr Family kFamilies[] = {
    {" add sub mul mad div rem abs neg min max ", decode_arithmetic},
    {" fma copysign rcp sqrt rsqrt ex2 lg2 sin cos tanh ", decode_float_arithmetic},
    {" and or xor not shl shr ", decode_logic},
    {" bfe bfi bfind brev clz popc prmt lop3 shf ", decode_bit_field},
    {" setp set ", decode_comparison},
    {" selp ", decode_select},
    {" mov ", decode_move},
    {" cvt ", decode_conversion},
    {" ld ", decode_load},
    {" st ", decode_store},
    {" atom red ", decode_atomic},
    {" cvta ", decode_address_conversion},
    {" mapa ", decode_map_address},
    {" prefetch ", decode_prefetch},
    {" createpolicy ", decode_create_policy},
    {" shfl ", decode_shuffle},
    {" vote ", decode_vote},
    {" redux ", decode_reduction},
    {" elect ", decode_elect},
    {" activemask ", decode_active_mask},
    {" setmaxnreg ", decode_setmaxnreg},
    {" bar barrier ", decode_barrier},
    {" mbarrier ", decode_mbarrier},
    {" fence membar ", decode_fence},
    {" griddepcontrol ", decode_grid_dependency},
    {" cp ", decode_async_copy},
    {" ldmatrix stmatrix ", decode_ldmatrix_stmatrix},
    {" mma ", decode_mma},
    {" wgmma ", decode_wgmma},
    {" trap brkpt ", decode_trap},
    {" nanosleep ", decode_sleep},
};

}  // namespace

Handler decode_handler(Decoder& decoder) {
  const std::string padded_opcode = ' ' + std::string(decoder.opcode()) + ' ';
  for (const Family& family : kFamilies) {
    if (family.opcodes.find(padded_opcode) != family.opcodes.npos) return family.decode(decoder);
  }
  decoder.reject("unsupported instruction");
}

}  // namespace emulator
