// Limits the kernel of a row-wise op to the rows that a packed tensor holds.
#pragma once

#include <algorithm>

#include "library/ops/kernel.h"

namespace onnxopt::cpu {

// `kRowCount` is the member of `Call` that counts the rows.
template <class Call, int64_t Call::* kRowCount>
class PackedRowsKernel : public Kernel<Call> {
 public:
  explicit PackedRowsKernel(std::unique_ptr<Kernel<Call>> kernel) : kernel_(std::move(kernel)) {}

  void run(const RunContext& context, const Call& call) const override {
    const auto map = context.get_row_map();
    if (!map) return kernel_->run(context, call);
    Call packed_call = call;
    packed_call.*kRowCount = std::min<int64_t>(call.*kRowCount, *map->row_count());
    kernel_->run(context, packed_call);
  }

  std::span<const std::byte> get_device_weights() const override {
    return kernel_->get_device_weights();
  }
  StrideSupport get_stride_support() const override { return kernel_->get_stride_support(); }
  // A packed node is in no band chain.
  std::optional<BandTraits> describe_bands(const Call& call) const override {
    return kernel_->describe_bands(call);
  }
  void run_band(const RunContext& context, const Call& call, const Band& band) const override {
    kernel_->run_band(context, call, band);
  }

 private:
  std::unique_ptr<Kernel<Call>> kernel_;
};

template <auto kRowCount, class Call>
std::unique_ptr<Kernel<Call>> limit_to_packed_rows(std::unique_ptr<Kernel<Call>> kernel) {
  return std::make_unique<PackedRowsKernel<Call, kRowCount>>(std::move(kernel));
}

}  // namespace onnxopt::cpu
