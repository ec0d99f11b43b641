#include "api/streams.h"

#include <memory>
#include <set>
#include <thread>
#include <utility>

#include "api/entry_point.h"
#include "api/handle_table.h"
#include "machine/global_memory.h"

namespace emulator {

struct Capture {
  CUstream origin_stream;
  CUstreamCaptureMode mode;
  std::thread::id thread = std::this_thread::get_id();
  bool is_invalidated = false;
  Graph graph;
};

}  // namespace emulator

struct CUstream_st {
  int device;
  bool is_blocking = true;
  std::shared_ptr<emulator::Capture> capture;
  emulator::StreamClock clock;
};

namespace emulator {
namespace {

struct Event {
  std::weak_ptr<Capture> capture;  // lets another stream join the capture
  StreamClock clock;
};

// Never destroyed: other libraries make calls while the process exits.
auto& event_table = *new HandleTable<CUevent, Event>("event", CUDA_ERROR_INVALID_HANDLE);
auto& default_stream_clock = *new StreamClock;

thread_local CUstreamCaptureMode thread_capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

std::set<CUstream>& get_streams() {
  static auto& streams = *new std::set<CUstream>;
  return streams;
}

[[noreturn]] void invalidate_capture(Capture& capture, CUresult code, const char* reason) {
  capture.is_invalidated = true;
  fail(code, "%s", reason);
}

bool is_default_stream(CUstream stream) {
  return !stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

Capture* get_capture(CUstream stream) {
  if (is_default_stream(stream)) return nullptr;
  ENFORCE(get_streams().contains(stream), CUDA_ERROR_INVALID_HANDLE, "invalid stream=%p",
          static_cast<void*>(stream));
  return stream->capture.get();
}

void fail_if_capturing(Capture* capture) {
  if (capture) {
    invalidate_capture(*capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                       "not allowed during stream capture");
  }
}

}  // namespace

void enqueue(CUstream stream, StreamOp op) {
  if (Capture* capture = get_capture(stream)) {
    ENFORCE(!capture->is_invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
            "an earlier error invalidated the stream capture");
    capture->graph.append_captured_op(std::move(op));
    return;
  }
  for (CUstream other : get_streams()) {
    if (is_default_stream(stream) && other->capture && other->is_blocking) {
      invalidate_capture(*other->capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
                         "the default stream is not allowed during stream capture");
    }
  }
  get_stream_clock(stream);  // any operation propagates the default stream's implicit ordering
  if (const auto* launch = std::get_if<KernelLaunch>(&op)) {
    log_and_run(*launch, false);
  } else {
    std::get<std::function<void()>>(op)();
  }
}

StreamClock& get_stream_clock(CUstream stream) {
  if (!is_default_stream(stream)) {
    if (stream->is_blocking) stream->clock.join(default_stream_clock);
    return stream->clock;
  }
  for (CUstream other : get_streams()) {
    if (other->is_blocking) default_stream_clock.join(other->clock);
  }
  return default_stream_clock;
}

void check_not_capturing(CUstream stream) { fail_if_capturing(get_capture(stream)); }

int get_stream_device(CUstream stream) {
  get_capture(stream);  // validates the handle
  return is_default_stream(stream) ? get_current_device() : stream->device;
}

void check_no_active_capture() {
  if (thread_capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  for (CUstream stream : get_streams()) {
    Capture* capture = stream->capture.get();
    if (!capture || capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED) continue;
    if ((capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
         thread_capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL) ||
        capture->thread == std::this_thread::get_id()) {
      fail_if_capturing(capture);
    }
  }
}

void synchronize_device() {
  for (CUstream stream : get_streams()) fail_if_capturing(stream->capture.get());
  pending_graph_launches.clear();
  get_global_memory().mark_launches_complete();
}

}  // namespace emulator

using namespace emulator;

extern "C" size_t onnxoptEmulatorCountStreams() { return get_streams().size(); }
extern "C" size_t onnxoptEmulatorCountEvents() { return event_table.size(); }

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return run_context_api_call([&] {
    *stream = new CUstream_st{.device = get_current_device(),
                              .is_blocking = !(flags & CU_STREAM_NON_BLOCKING)};
    get_streams().insert(*stream);
  });
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) {
  const ApiCallScope scope;
  return cuStreamCreate(stream, flags);
}

CUresult cuStreamDestroy(CUstream stream) {
  return run_api_call([&] {
    ENFORCE(get_streams().erase(stream), CUDA_ERROR_INVALID_HANDLE, "invalid stream=%p",
            static_cast<void*>(stream));
    if (stream->is_blocking) default_stream_clock.join(stream->clock);
    delete stream;
  });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return run_api_call([&] {
    check_not_capturing(stream);
    check_no_active_capture();
    get_stream_clock(stream).synchronize_host();
    get_global_memory().mark_launches_complete();
  });
}

CUresult cuStreamQuery(CUstream stream) {
  const ApiCallScope scope;
  return cuStreamSynchronize(stream);
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent handle, unsigned) {
  return run_api_call([&] {
    const Event& event = event_table.get(handle);
    if (!get_capture(stream) && !is_default_stream(stream)) stream->capture = event.capture.lock();
    enqueue(stream, [] { get_global_memory().mark_launches_complete(); });
    get_stream_clock(stream).join(event.clock);
  });
}

CUresult cuEventCreate(CUevent* event, unsigned) {
  return run_context_api_call([&] { *event = event_table.insert({}); });
}

CUresult cuEventDestroy(CUevent event) {
  return run_api_call([&] { event_table.erase(event); });
}

CUresult cuEventRecord(CUevent handle, CUstream stream) {
  return run_api_call([&] {
    Event& event = event_table.get(handle);
    event = get_capture(stream) ? Event{.capture = stream->capture}
                                : Event{.clock = get_stream_clock(stream)};
  });
}

CUresult cuEventSynchronize(CUevent handle) {
  return run_api_call([&] {
    Event& event = event_table.get(handle);
    fail_if_capturing(event.capture.lock().get());
    check_no_active_capture();
    event.clock.synchronize_host();
    get_global_memory().mark_launches_complete();
  });
}

CUresult cuEventQuery(CUevent event) {
  const ApiCallScope scope;
  return cuEventSynchronize(event);
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return run_api_call([&] {
    ENFORCE(mode, CUDA_ERROR_INVALID_VALUE, "mode is null");
    ENFORCE(static_cast<unsigned>(*mode) <= CU_STREAM_CAPTURE_MODE_RELAXED,
            CUDA_ERROR_INVALID_VALUE, "invalid mode=%d", *mode);
    std::swap(*mode, thread_capture_mode);
  });
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  return run_api_call([&] {
    ENFORCE(!is_default_stream(stream), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
            "the default stream cannot be captured");
    ENFORCE(!get_capture(stream), CUDA_ERROR_ILLEGAL_STATE, "stream=%p is already being captured",
            static_cast<void*>(stream));
    stream->capture.reset(new Capture{stream, mode});
  });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return run_api_call([&] {
    const Capture* capture = get_capture(stream);
    *status = !capture                  ? CU_STREAM_CAPTURE_STATUS_NONE
              : capture->is_invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                        : CU_STREAM_CAPTURE_STATUS_ACTIVE;
  });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return run_api_call([&] {
    *graph = nullptr;
    ENFORCE(get_capture(stream) && stream->capture->origin_stream == stream,
            CUDA_ERROR_ILLEGAL_STATE, "no capture began on stream=%p", static_cast<void*>(stream));
    const std::shared_ptr<Capture> capture = stream->capture;
    for (CUstream member : get_streams()) {
      if (member->capture == capture) member->capture = nullptr;
    }
    ENFORCE(!capture->is_invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
            "an earlier error invalidated the stream capture");
    *graph = register_graph(std::move(capture->graph));
  });
}
