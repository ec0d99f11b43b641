#include "cuda/launcher/program.h"

#include <algorithm>
#include <cstdlib>
#include <limits>

namespace onnxopt::cuda {
namespace {

constexpr int kGatherBlocksPerSm = 8;

}  // namespace

bool is_feature_enabled(const std::string& name) {
  const char* text = std::getenv(name.c_str());
  const std::string value = text && *text ? text : "1";
  if (value != "0" && value != "1") {
    throw Error(name + "=" + value + " is invalid; set it to 0 or 1, or unset it");
  }
  return value == "1";
}

Program::Program(const std::string& signature, const NodeInfo& node, bool has_3xtf32_routes)
    : arena_(node.get_arena()),
      device_(arena_.get_device_id()),
      plan_(find_plan(signature, device_.arch(), device_.sm_count())),
      uses_pdl_(is_feature_enabled("ONNXOPT_CUDA_DEPENDENT_LAUNCH") && plan_.uses_pdl),
      cooperative_block_limit_(is_feature_enabled("ONNXOPT_CUDA_COOPERATIVE_LAUNCH") &&
                                       device_.has_cooperative_launch()
                                   ? std::numeric_limits<int64_t>::max()
                                   : 0),
      use_tf32_(node.get_configured_use_tf32()) {
  if (plan_.routes_3xtf32.empty() == has_3xtf32_routes) {
    throw Error("the launch plan for " + signature +
                (has_3xtf32_routes ? " lacks exact_route; " : " has an unexpected exact_route; ") +
                kCompileHint);
  }
  const Device::Scope scope(device_);
  module_ = Module::load(device_, plan_.fatbin_path, plan_.fatbin_bytes);
  gather_ = {.function = module_->get_function(plan_.gather_kernel, 0),
             .blocks = device_.sm_count() * kGatherBlocksPerSm,
             .threads = kGatherThreads,
             .uses_pdl = uses_pdl_};
  for (const KernelPlan& kernel : plan_.kernels) {
    functions_.push_back(module_->get_function(kernel.name, kernel.shared_bytes));
    if (!kernel.is_persistent) prefer_shared_memory_to_l1(functions_.back());
    resident_blocks_.push_back(device_.sm_count() * get_max_blocks_per_sm(functions_.back(),
                                                                          kernel.threads,
                                                                          kernel.shared_bytes));
  }
}

Buffer Program::upload(std::span<const std::byte> bytes) const {
  const Device::Scope scope(device_);
  Buffer buffer = arena_.allocate(bytes.size());
  cuda::upload(buffer.get(), bytes.data(), bytes.size());
  return buffer;
}

int64_t Program::max_cooperative_blocks(size_t kernel) const {
  return std::min(resident_blocks_[kernel], cooperative_block_limit_.load());
}

const std::vector<Route>& Program::select_routes(const RunContext& context) const {
  if (plan_.routes_3xtf32.empty()) return plan_.routes;
  if (const auto reported = context.query_use_tf32(); reported && *reported != use_tf32_) {
    use_tf32_ = *reported;
  }
  return use_tf32_ ? plan_.routes : plan_.routes_3xtf32;
}

KernelLauncher::KernelLauncher(const Program& program, const RunContext& context)
    : program_(program),
      routes_(program.select_routes(context)),
      queue_(context.get_launch_recorder()
                 ? static_cast<LaunchQueue&>(*context.get_launch_recorder())
                 : stream_queue_.emplace(context, program.device_, program.arena_)),
      staging_(queue_, program.gather_) {}

size_t KernelLauncher::select_kernel(int64_t size) const {
  return std::prev(std::ranges::upper_bound(routes(), size, {}, &Route::first_size))->kernel;
}

LaunchParams KernelLauncher::make_params(size_t index, int64_t clusters, bool uses_pdl) const {
  const KernelPlan& kernel = program_.plan_.kernels[index];
  if (kernel.is_persistent) {
    const int64_t max_clusters = program_.device_.sm_count() / kernel.cluster_size;
    clusters = std::clamp<int64_t>(max_clusters, 1, clusters);
  }
  return {program_.functions_[index],
          clusters * kernel.cluster_size,
          kernel.threads,
          kernel.shared_bytes,
          kernel.cluster_size,
          uses_pdl};
}

void KernelLauncher::launch(size_t index, int64_t clusters, KernelArguments arguments,
                            int unused_shared_bytes) const {
  LaunchParams params = make_params(index, clusters, program_.uses_pdl_);
  params.shared_bytes -= unused_shared_bytes;
  queue_.launch(params, arguments);
}

void KernelLauncher::launch_without_pdl(size_t index, int64_t clusters,
                                        KernelArguments arguments) const {
  queue_.launch(make_params(index, clusters, false), arguments);
}

bool KernelLauncher::try_cooperative_launch(size_t index, int64_t blocks,
                                            KernelArguments arguments) const {
  const KernelPlan& kernel = program_.plan_.kernels[index];
  const LaunchParams launch{program_.functions_[index], blocks, kernel.threads,
                            kernel.shared_bytes};
  if (queue_.try_cooperative_launch(launch, arguments)) return true;
  // The driver does not report how many blocks would fit.
  const int64_t reduced_limit = blocks * 3 / 4;
  std::atomic<int64_t>& limit = program_.cooperative_block_limit_;
  for (int64_t current = limit;
       current > reduced_limit && !limit.compare_exchange_weak(current, reduced_limit);) {
  }
  return false;
}

}  // namespace onnxopt::cuda
