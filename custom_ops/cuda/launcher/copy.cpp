// The ops that only copy bytes, on CUDA. One launch runs up to kMaxCopyParts copies.
#include "cuda/kernels/tokens/arguments.h"
#include "cuda/launcher/factories.h"
#include "cuda/launcher/program.h"

namespace onnxopt::cuda {
namespace {

CopyPart make_part(const RowCopy& copy, int64_t first_block) {
  const int access_bytes = select_access_bytes(
      {copy.source, copy.destination}, {copy.row_bytes, copy.source_pitch, copy.destination_pitch});
  return {copy.source,
          copy.destination,
          first_block,
          copy.rows * copy.row_bytes / access_bytes,
          copy.row_bytes / access_bytes,
          copy.source_pitch / access_bytes,
          copy.destination_pitch / access_bytes,
          access_bytes};
}

class CudaCopy : public Kernel<CopyCall> {
 public:
  CudaCopy(const std::string& signature, const NodeInfo& node) : program_(signature, node, false) {}

  void run(const RunContext& context, const CopyCall& call) const override {
    KernelLauncher launcher(program_, context);
    for (auto copy = call.copies.begin(); copy != call.copies.end();) {
      CopyArguments arguments{};
      int64_t block_count = 0;
      while (copy != call.copies.end() && arguments.part_count < kMaxCopyParts) {
        const CopyPart& part = arguments.parts[arguments.part_count++] =
            make_part(*copy++, block_count);
        block_count += ceil_div(part.access_count, program_.plan().kernels[0].threads);
      }
      launcher.launch(0, block_count, &arguments);
    }
  }

 private:
  const Program program_;
};

}  // namespace
}  // namespace onnxopt::cuda

namespace onnxopt {

#define ONNXOPT_DEFINE_COPY(Spec)                                            \
  KernelPtr<Spec> make_cuda_kernel(const Spec& spec, const NodeInfo& node) { \
    return std::make_unique<cuda::CudaCopy>(spec.signature, node);           \
  }
ONNXOPT_FOR_EACH_COPY_SPEC(ONNXOPT_DEFINE_COPY)

}  // namespace onnxopt
