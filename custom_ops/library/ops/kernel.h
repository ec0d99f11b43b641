// The interface between an op's validation and a device's implementation of it.
#pragma once

#include "library/band.h"
#include "library/ort/api.h"

namespace onnxopt {

// A `Call` holds only validated sizes and pointers, and no element of an output is one of an
// input. Their rows may interleave.
template <class Call>
class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual void run(const RunContext& context, const Call& call) const = 0;
  // The kernel's own copy of its weight on the GPU, which an earlier kernel may prefetch.
  virtual std::span<const std::byte> get_device_weights() const { return {}; }
  virtual StrideSupport get_stride_support() const { return {}; }
  // A kernel that describes a call's bands must also run them.
  virtual std::optional<BandTraits> describe_bands(const Call&) const { return std::nullopt; }
  virtual void run_band(const RunContext&, const Call&, const Band&) const {}
};

template <class Spec>
using KernelPtr = std::unique_ptr<Kernel<typename Spec::Call>>;

template <class Spec>
using KernelFactory = KernelPtr<Spec>(const Spec&, const NodeInfo&);

}  // namespace onnxopt
