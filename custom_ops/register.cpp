// The library's entry point. It joins each op's validation to its CPU and CUDA kernels, so that
// library/ depends on neither backend.
#include <algorithm>

#include "cpu/factories.h"
#include "cuda/launcher/factories.h"
#include "library/ort/file_pages.h"
#include "library/ort/registration.h"
#include "library/region/region.h"

namespace onnxopt {
namespace {

// `Spec` derives from its op's generated attributes, and adds:
//   Call                       the validated arguments of one run
//   validate(node)             checks the attributes and constants, and resolves the input types
//   dispatch(context, kernel)  checks a run's tensors, allocates its outputs and calls the kernel.
//                              It reads no tensor's values, except those of the host input.
//   get_cache_axis(index)      only if the op has a key-value cache; see FusedOp
//   get_axis_copy()            only for Concat and Slice
template <class Spec>
class ValidatedOp : public FusedOp {
 public:
  explicit ValidatedOp(const NodeInfo& node) {
    spec_.read_attributes(node);
    spec_.validate(node);
    kernel_ = node.is_on_cpu() ? make_cpu_kernel(spec_, node) : make_cuda_kernel(spec_, node);
    // The kernel has uploaded its own copy, but onnxruntime never frees a custom op's constant.
    if (!node.is_on_cpu() && Spec::kHasHostInput) {
      release_file_pages(node.get_constant_bytes(kHostInput));
    }
  }

  void run(const RunContext& context) const override { spec_.dispatch(context, *kernel_); }
  std::unique_ptr<PreparedCall> create_call() const override {
    return std::make_unique<StoredCall>(*this);
  }
  ElementType get_output_type() const override { return spec_.output_type; }
  std::span<const std::byte> get_device_weights() const override {
    return kernel_->get_device_weights();
  }
  size_t get_cache_axis([[maybe_unused]] size_t index) const override {
    if constexpr (requires { spec_.get_cache_axis(index); }) return spec_.get_cache_axis(index);
    return 0;
  }
  std::optional<AxisCopy> get_axis_copy() const override {
    if constexpr (requires { spec_.get_axis_copy(); }) return spec_.get_axis_copy();
    return std::nullopt;
  }

 private:
  using Call = typename Spec::Call;

  // Stands in for the kernel during `dispatch`, and keeps the arguments.
  struct CallReceiver : Kernel<Call> {
    void run(const RunContext&, const Call& arguments) const override { call = arguments; }
    mutable std::optional<Call> call;  // empty if there is nothing to compute
  };

  class StoredCall : public PreparedCall {
   public:
    explicit StoredCall(const ValidatedOp& op) : op_(op) {}

    void prepare(const RunContext& context) override {
      receiver_.call.reset();
      op_.spec_.dispatch(context, receiver_);
    }
    void run(const RunContext& context) const override {
      if (receiver_.call) op_.kernel_->run(context, *receiver_.call);
    }
    bool accepts_strided_input([[maybe_unused]] size_t index) const override {
      if constexpr (requires(Call call) { call.strides.input; }) {
        if (!receiver_.call) return false;
        const Call& call = *receiver_.call;
        const StrideSupport support = op_.kernel_->get_stride_support();
        if constexpr (requires { call.input.broadcast; }) {
          if (call.input.broadcast) return false;
        }
        if (index == Spec::kDataInput) return support.input;
        if constexpr (requires { Spec::kParametersInput; }) {
          if (index == Spec::kParametersInput) return false;  // the call has no stride for it
        }
        if constexpr (requires { call.operands; }) {
          const auto is_broadcast = [](const Operand& x) { return x.broadcast.has_value(); };
          return support.operands && std::ranges::none_of(call.operands, is_broadcast);
        }
      }
      return false;
    }
    bool accepts_strided_output() const override {
      return op_.kernel_->get_stride_support().output;
    }
    std::optional<BandTraits> describe_bands() const override {
      return receiver_.call ? op_.kernel_->describe_bands(*receiver_.call) : std::nullopt;
    }
    void run_band(const RunContext& context, const Band& band) const override {
      op_.kernel_->run_band(context, *receiver_.call, band);
    }

   private:
    const ValidatedOp& op_;
    CallReceiver receiver_;
  };

  Spec spec_{};
  KernelPtr<Spec> kernel_;
};

template <class Spec>
std::unique_ptr<FusedOp> make_op(const NodeInfo& node) {
  return std::make_unique<ValidatedOp<Spec>>(node);
}

#define ONNXOPT_DEFINE_OP(Spec)                           \
  {Spec::kOpType, make_op<Spec>,     Spec::kHasHostInput, \
   Spec::kIsView, Spec::kIsInternal, Spec::kMaxOutputCount},
constexpr OpDefinition kOps[] = {ONNXOPT_FOR_EACH_SPEC(ONNXOPT_DEFINE_OP)};

std::unique_ptr<Op> make_region(const NodeInfo& node) {
  return std::make_unique<Region>(node, kOps,
                                  node.is_on_cpu() ? make_cpu_executor : make_cuda_executor);
}

}  // namespace

ONNXOPT_EXPORT abi::Status* RegisterCustomOps(abi::SessionOptions* options,
                                              const abi::ApiBase* base) {
  return register_ops(options, base, kOps, make_region, download_constant);
}

}  // namespace onnxopt
