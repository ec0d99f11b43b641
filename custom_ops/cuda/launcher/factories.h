// Creates the CUDA kernel of each op.
#pragma once

#include "library/region/executor.h"
#include "schema_ops.h"

namespace onnxopt {

#define ONNXOPT_DECLARE(Spec) KernelPtr<Spec> make_cuda_kernel(const Spec&, const NodeInfo&);
ONNXOPT_FOR_EACH_SPEC(ONNXOPT_DECLARE)
#undef ONNXOPT_DECLARE

DownloadFunction download_constant;
ExecutorFactory make_cuda_executor;

}  // namespace onnxopt
