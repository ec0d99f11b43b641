// What Pointwise's launcher shares with the ops whose last kernel is Pointwise with another loader.
#pragma once

#include "cuda/launcher/nhwc.h"
#include "library/ops/epilogue.h"

namespace onnxopt::cuda {

// Sets the row count, the epilogue's parameters and operands, and the output. The caller then
// launches the kernel, and passes `arguments.output` to Staging::copy_back.
void stage_epilogue(Staging& staging, const std::vector<EpilogueOp>& epilogue,
                    const EpilogueOperands& operands, void* output, const Matrix& output_matrix,
                    int64_t output_row_stride, PointwiseArguments& arguments);

}  // namespace onnxopt::cuda
