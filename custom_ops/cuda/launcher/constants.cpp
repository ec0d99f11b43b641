// onnxruntime keeps only one input of a CUDA node on the host, so other constants are copied back.
#include "cuda/launcher/device.h"
#include "cuda/launcher/factories.h"

void onnxopt::download_constant(const NodeInfo& node, void* destination, const void* source,
                                size_t bytes) {
  const cuda::Device device(node.get_arena().get_device_id());
  const cuda::Device::Scope scope(device);
  cuda::download(destination, source, bytes);
}
