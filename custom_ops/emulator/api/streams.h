// Streams execute each operation synchronously, unless they are being captured into a graph.
#pragma once

#include <cuda.h>

#include "api/graphs.h"
#include "api/stream_order.h"

namespace emulator {

void enqueue(CUstream stream, StreamOp op);
int get_stream_device(CUstream stream);
// Includes the implicit ordering between the default stream and blocking streams.
StreamClock& get_stream_clock(CUstream stream);
void check_not_capturing(CUstream stream);

// For calls such as allocation: fails and invalidates the capture if one is active, unless the
// thread's capture mode allows the call.
void check_no_active_capture();
void synchronize_device();

}  // namespace emulator
