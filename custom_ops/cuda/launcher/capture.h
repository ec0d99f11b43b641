// Coexistence with stream capture, which onnxruntime or the application may have begun.
#pragma once

#include "cuda/launcher/driver.h"

namespace onnxopt::cuda {

inline bool is_capturing(abi::Handle stream) {
  int status;
  check_result(get_driver().cuStreamIsCapturing(stream, &status), "query a stream's capture");
  return status != abi::kCaptureStatusNone;
}

// While it lives, this thread may allocate and wait for events. Otherwise such a call would fail,
// and invalidate the capture, whenever any thread is capturing in global mode.
class RelaxedCaptureScope {
 public:
  RelaxedCaptureScope() { get_driver().cuThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCaptureScope(const RelaxedCaptureScope&) = delete;
  ~RelaxedCaptureScope() { get_driver().cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  int mode_ = abi::kCaptureModeRelaxed;
};

}  // namespace onnxopt::cuda
