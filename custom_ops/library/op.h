// The interfaces through which onnxruntime, or a region, runs a node.
#pragma once

#include "library/band.h"
#include "library/ort/api.h"

namespace onnxopt {

inline constexpr size_t kHostInput = 1;  // onnxruntime can keep only the first variadic input there

// Runs may be concurrent.
class Op {
 public:
  virtual ~Op() = default;
  virtual void run(const RunContext& context) const = 0;
};

// A node's validated arguments, which serve every run with the same shapes and addresses.
class PreparedCall {
 public:
  virtual ~PreparedCall() = default;
  // Validates the inputs and allocates the outputs, without computing anything.
  virtual void prepare(const RunContext& context) = 0;
  virtual void run(const RunContext& context) const = 0;
  // Whether the prepared shapes would allow these tensors a row stride.
  virtual bool accepts_strided_input(size_t index) const = 0;
  virtual bool accepts_strided_output() const = 0;
  virtual std::optional<BandTraits> describe_bands() const = 0;
  virtual void run_band(const RunContext& context, const Band& band) const = 0;
};

// A node whose inputs are consecutive parts of its output, or whose output is a part of its input.
struct AxisCopy {
  enum { kConcat, kSlice } kind;
  size_t axis;
  int64_t start;  // the index at which the first part begins
};

// Any op but Region. Runs do not change it.
class FusedOp : public Op {
 public:
  virtual std::unique_ptr<PreparedCall> create_call() const = 0;
  virtual ElementType get_output_type() const = 0;
  virtual std::span<const std::byte> get_device_weights() const = 0;
  // The input's axis that grows with a key-value cache, counted from 1 for the last, or else 0.
  // Its size does not affect the shape of output 0.
  virtual size_t get_cache_axis(size_t input_index) const = 0;
  virtual std::optional<AxisCopy> get_axis_copy() const = 0;
};

struct OpDefinition {
  const char* op_type;
  std::unique_ptr<FusedOp> (*make_op)(const NodeInfo&);
  bool has_host_input;  // on CUDA, input kHostInput stays in host memory
  bool is_view;         // its output has the bytes of its last input, and may have the same address
  bool is_internal;     // it is not registered with onnxruntime, and has no type input
  size_t max_output_count;

  bool is_host_input(size_t index) const {
    return index == 0 ? !is_internal : has_host_input && index == kHostInput;
  }
};

}  // namespace onnxopt
