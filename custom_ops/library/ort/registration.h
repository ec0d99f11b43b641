// Registers ops with onnxruntime, for each provider.
//
// The fused ops have one ONNX signature. Input 0 is an empty tensor that fixes the output type, and
// the rest is a variadic list of mixed types whose roles the attributes give. schema/region.py
// describes the signature of Region.
#pragma once

#include "library/op.h"

namespace onnxopt {

using RegionFactory = std::unique_ptr<Op>(const NodeInfo&);

// Adds the domain to a session. The first call's arguments serve the whole process.
abi::Status* register_ops(abi::SessionOptions* options, const abi::ApiBase* base,
                          std::span<const OpDefinition> ops, RegionFactory* make_region,
                          DownloadFunction* cuda_download);

}  // namespace onnxopt
