// A launch plan. launch_plan.py writes it, and docs/internals/cuda-kernels.md describes the format.
#pragma once

#include <cstdint>
#include <filesystem>
#include <istream>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "schema.h"

namespace onnxopt::cuda {

inline constexpr char kCompileHint[] =
    "onnxopt.session(model) or onnxopt.library_path(model) compiles the model's kernels, "
    "and `onnxopt build` deploys them";

// Op-specific integer parameters, which only that op's launcher interprets.
struct Settings {
  std::map<std::string, int64_t> values;

  int64_t get(const std::string& key, int64_t min_value,
              int64_t max_value) const;  // throws if out of range
};

struct KernelPlan {
  std::string name;
  int threads;
  int shared_bytes;
  int cluster_size;
  bool is_persistent;  // at most one block per SM, looping over its tiles
  Settings settings;
};

struct Route {
  int64_t first_size;
  size_t kernel;
};

// GPUs with an SM count in this inclusive range use the plan made for `min_sm_count`.
struct Fallback {
  int64_t min_sm_count;
  int64_t max_sm_count;
};

struct SizeRange {
  int64_t first;
  int64_t last;
};

struct Plan {
  std::filesystem::path fatbin_path;
  size_t fatbin_bytes;
  bool uses_pdl;
  std::string gather_kernel;
  Settings settings;
  std::vector<KernelPlan> kernels;
  std::vector<Route> routes;              // ascending, from size 1 on
  std::vector<Route> routes_3xtf32;       // for float32 with use_tf32=0; otherwise empty
  std::vector<SizeRange> prefetch_sizes;  // at which a GEMM may prefetch the next one's weight
  std::vector<Fallback> fallbacks;
};

// Throws unless `text` is a complete plan for this signature and architecture.
Plan parse_plan(std::istream& text, const std::string& signature, const std::string& arch);

// Searches the `kernels` directory beside this library and then, unless `onnxopt build` deployed
// the library, the user's cache. In each, a plan for `sm_count` precedes the default plan.
Plan find_plan(const std::string& signature, const std::string& arch, int sm_count);

// The index of the kernel `name` in `plan.kernels`. The second throws if there is none.
std::optional<size_t> find_kernel(const Plan& plan, const std::string& name);
size_t require_kernel(const Plan& plan, const std::string& name);

}  // namespace onnxopt::cuda
