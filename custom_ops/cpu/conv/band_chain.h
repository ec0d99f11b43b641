// Runs a depthwise convolution and its neighbors band by band. The wide tensors between them then
// stay in one core's cache, and the threads synchronize only once.
#pragma once

#include "library/region/executor.h"

namespace onnxopt::cpu {

// `calls` are those of a band chain, and `contexts` are their nodes'. Returns false, having run
// nothing, if the images have too few rows for `thread_count` threads.
bool try_run_in_bands(std::span<const std::unique_ptr<PreparedCall>> calls,
                      std::span<const InnerRunContext> contexts, const Arena& arena,
                      int thread_count);

}  // namespace onnxopt::cpu
