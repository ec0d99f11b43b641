// The supported ISAs, and access to the microkernel tables that exist once per ISA.
//
// Every microkernels/*.cpp is compiled once per ISA, after the header in isa/ that defines ThisIsa
// and kThisIsaId, and specializes get_isa_table. The linker keeps one arbitrary copy of each inline
// function, so those files must not call an inline function that other files share, including the
// standard library's, and all their own templates must depend on ThisIsa.
#pragma once

namespace onnxopt::cpu {

enum class IsaId { kAvx512, kAvx2, kNeonDot, kPortable, kPortableWide };

// Returns the ISA that ONNXOPT_CPU_ISA names, or else the best one for this CPU. Throws if the CPU
// does not support the requested ISA.
IsaId select_isa();

template <class Table, IsaId>
const Table& get_isa_table();

template <class Table>
const Table& get_kernel_table(IsaId isa = select_isa()) {
#ifdef __x86_64__
  if (isa == IsaId::kAvx512) return get_isa_table<Table, IsaId::kAvx512>();
  if (isa == IsaId::kAvx2) return get_isa_table<Table, IsaId::kAvx2>();
#elif defined(__aarch64__)
  if (isa == IsaId::kNeonDot) return get_isa_table<Table, IsaId::kNeonDot>();
#endif
  return isa == IsaId::kPortable ? get_isa_table<Table, IsaId::kPortable>()
                                 : get_isa_table<Table, IsaId::kPortableWide>();
}

}  // namespace onnxopt::cpu
