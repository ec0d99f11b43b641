// Selects the ISA at run time, and exports its name and peak throughput to Python.
#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>

#include "cpu/factories.h"
#include "cpu/microkernels/affine_table.h"
#include "cpu/microkernels/affine_winograd_table.h"
#include "cpu/microkernels/block_table.h"
#include "cpu/microkernels/paired_table.h"
#include "cpu/microkernels/quantized_table.h"

namespace onnxopt::cpu {
namespace {

const char* get_isa_name(IsaId isa) {
  constexpr const char* kNames[] = {"avx512", "avx2", "neon-dot", "portable", "portable-wide"};
  return kNames[static_cast<int>(isa)];
}

// Returns the ISAs that this CPU and its operating system support, best first.
std::vector<IsaId> get_supported_isas() {
  std::vector<IsaId> supported;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("f16c")) {
    if (__builtin_cpu_supports("avx512bw")) supported.push_back(IsaId::kAvx512);
    supported.push_back(IsaId::kAvx2);
  }
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) supported.push_back(IsaId::kNeonDot);
#endif
  supported.push_back(IsaId::kPortable);
  supported.push_back(IsaId::kPortableWide);
  return supported;
}

// On Arm, I8MM has the equivalent instruction.
bool has_vnni([[maybe_unused]] IsaId isa) {
#ifdef __x86_64__
  if (isa == IsaId::kAvx512) return __builtin_cpu_supports("avx512vnni");
  // Not every compiler's __builtin_cpu_supports knows AVX-VNNI.
  unsigned eax, ebx, ecx, edx;
  static const bool has_vex_vnni =
      __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax >> 4 & 1);
  return has_vex_vnni;
#elif defined(__aarch64__) && defined(__linux__)
  constexpr unsigned long kHwcap2I8mm = 1 << 13;  // older C libraries lack HWCAP2_I8MM
  return getauxval(AT_HWCAP2) & kHwcap2I8mm;
#else
  return false;
#endif
}

// Zen 3 and later run two FMAs and two additions in a cycle. On Intel's cores they share ports.
bool has_separate_adders() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd") && __builtin_cpu_supports("vpclmulqdq");  // new in Zen 3
#else
  return false;
#endif
}

// Takes the best of many short trials, since any one may be preempted.
double measure_peak_gflops(const BaseKernels& kernels) {
  constexpr int kTrialCount = 100, kIterationCount = 100'000;
  using Clock = std::chrono::steady_clock;
  double best_gflops = 0;
  for (int trial = 0; trial < kTrialCount; ++trial) {
    const Clock::time_point start = Clock::now();
    const int64_t flop_count = kernels.run_fma_benchmark(kIterationCount);
    const std::chrono::duration<double, std::nano> elapsed = Clock::now() - start;
    best_gflops = std::max(best_gflops, flop_count / elapsed.count());
  }
  return best_gflops;
}

}  // namespace

IsaId select_isa() {
  const std::vector<IsaId> supported = get_supported_isas();
  const char* requested = std::getenv("ONNXOPT_CPU_ISA");
  if (!requested || !*requested) return supported.front();
  std::string names;
  for (IsaId isa : supported) {
    if (get_isa_name(isa) == std::string_view(requested)) return isa;
    names += (names.empty() ? "" : ", ") + std::string(get_isa_name(isa));
  }
  throw Error("ONNXOPT_CPU_ISA is '" + std::string(requested) +
              "', which this CPU does not support. Unset it, or choose from: " + names + ".");
}

const BaseKernels& select_base_kernels() { return get_kernel_table<BaseKernels>(); }

const QuantizedKernels& select_quantized_kernels(Format format) {
  const IsaId isa = select_isa();
  const QuantizedKernelVariants& kernels = get_kernel_table<QuantizedKernelVariants>(isa);
  return *(format == Format::kInt8 ? kernels.int8 : kernels.int16)[has_vnni(isa)];
}

const AffineKernels& select_affine_kernels() {
  const IsaId isa = select_isa();
  return *get_kernel_table<AffineKernelVariants>(isa).kernels[has_vnni(isa)];
}

const AffineWinogradKernels* select_affine_winograd_kernels() {
  const IsaId isa = select_isa();
  const bool is_faster = has_integer_gemm(Format::kInt16) && !has_vnni(isa);
  return is_faster ? &get_kernel_table<AffineWinogradKernels>(isa) : nullptr;
}

const BlockKernels& select_block_kernels(int bits, bool may_quantize_input) {
  const IsaId isa = select_isa();
  const BlockKernelVariants& kernels = get_kernel_table<BlockKernelVariants>(isa);
  // Without a dot product instruction, integers gain too little to be worth their error.
  const bool has_dot_product =
      isa != IsaId::kPortable && has_integer_gemm(bits == 8 ? Format::kInt16 : Format::kInt8);
  if (!may_quantize_input || !has_dot_product) return *kernels.float32[bits == 8];
  return *(has_vnni(isa) ? kernels.vnni : kernels.integer)[bits == 8];
}

const PairedKernels* select_paired_kernels() {
  const char* variable = std::getenv("ONNXOPT_CPU_PAIRED_GEMM");
  const std::string setting = variable ? variable : "";
  if (!setting.empty() && setting != "0" && setting != "1") {
    throw Error("ONNXOPT_CPU_PAIRED_GEMM is '" + setting + "'. Unset it, or set it to 0 or 1.");
  }
  const PairedKernels& kernels = get_kernel_table<PairedKernels>();
  const bool is_enabled = setting.empty() ? has_separate_adders() : setting == "1";
  return is_enabled && kernels.mr ? &kernels : nullptr;
}

bool is_upcast_free([[maybe_unused]] const BaseKernels& kernels) {
#ifdef __x86_64__
  return (kernels.isa == IsaId::kAvx2 || kernels.isa == IsaId::kAvx512) && __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// Writes the selected ISA and its MRxNR tile to `buffer` and returns true, or writes the error
// message and returns false.
ONNXOPT_EXPORT bool onnxopt_cpu_kernel_name(char* buffer, size_t capacity) {
  try {
    const BaseKernels& kernels = select_base_kernels();
    std::snprintf(buffer, capacity, "%s %dx%d", get_isa_name(kernels.isa), kernels.mr,
                  kernels.nr_panels[kernels.mr] * kPanelWidth);
    return true;
  } catch (const std::exception& error) {
    std::snprintf(buffer, capacity, "%s", error.what());
    return false;
  }
}

// Measures the CPU's best ISA, regardless of ONNXOPT_CPU_ISA.
ONNXOPT_EXPORT double onnxopt_cpu_peak_gflops() {
  return measure_peak_gflops(get_kernel_table<BaseKernels>(get_supported_isas().front()));
}

}  // namespace onnxopt::cpu

bool onnxopt::cpu::has_integer_gemm(Format format) {
  if (format != Format::kInt16 && format != Format::kInt8) return false;
#ifdef __x86_64__
  return true;
#else
  // NEON's int16 multiply-add does four products per instruction, as its float32 one does.
  // portable-wide exists for tests.
  const IsaId isa = select_isa();
  return isa == IsaId::kPortableWide || (isa == IsaId::kNeonDot && format == Format::kInt8);
#endif
}
