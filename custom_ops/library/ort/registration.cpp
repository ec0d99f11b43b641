#include "library/ort/registration.h"

#include <deque>
#include <functional>

namespace onnxopt {
namespace {

// No exception may cross the C interface.
template <class Body>
abi::Status* convert_exceptions(Body body) {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    return abi::CreateStatus(abi::kFail, ("onnxopt: " + std::string(error.what())).c_str());
  }
}

// The part of an op's registration that does not depend on its signature.
class Registration : public abi::CustomOp {
 public:
  using Factory = std::function<std::unique_ptr<Op>(const NodeInfo&)>;

  // `download` is null for the CPU provider.
  Registration(const char* op_type, Factory factory, DownloadFunction* download)
      : abi::CustomOp{}, op_type_(op_type), factory_(std::move(factory)), download_(download) {
    version = abi::kApiVersion;
    GetName = [](Self op) { return from(op).op_type_; };
    GetExecutionProviderType = [](Self op) {
      return from(op).download_ ? "CUDAExecutionProvider" : "CPUExecutionProvider";
    };
    GetStartVersion = [](Self) { return 1; };
    GetEndVersion = [](Self) { return kOpsetVersion; };
    GetVariadicInputMinArity = GetVariadicOutputMinArity = [](Self) { return 1; };
    GetVariadicInputHomogeneity = GetVariadicOutputHomogeneity = [](Self) { return 0; };

    CreateKernelV2 = [](Self op, abi::FunctionTable, const abi::KernelInfo* info, void** kernel) {
      *kernel = nullptr;
      return convert_exceptions([&] {
        const NodeInfo node(info, from(op).download_);
        // onnxruntime names the node when a run fails, but not when creation does.
        *kernel = name_errors(from(op).op_type_, node.get_name(),
                              [&] { return from(op).factory_(node).release(); });
      });
    };
    KernelComputeV2 = [](void* kernel, abi::KernelContext* context) {
      return convert_exceptions([&] { static_cast<Op*>(kernel)->run(RunContext(context)); });
    };
    KernelDestroy = [](void* kernel) { delete static_cast<Op*>(kernel); };
  }

 protected:
  using Self = const abi::CustomOp*;

  template <class Derived = Registration>
  static const Derived& from(Self op) {
    return *static_cast<const Derived*>(op);
  }

  static abi::MemoryType get_memory_type(Self op, bool is_on_host) {
    return is_on_host && from(op).download_ ? abi::kCpuInput : abi::kDefaultMemory;
  }

 private:
  const char* op_type_;
  Factory factory_;
  DownloadFunction* download_;
};

class FusedOpRegistration : public Registration {
 public:
  FusedOpRegistration(OpDefinition definition, DownloadFunction* download, ElementType output_type)
      : Registration(definition.op_type, definition.make_op, download),
        definition_(definition),
        onnx_type_(get_onnx_type(output_type)) {
    GetInputTypeCount = [](Self) { return size_t{2}; };
    GetInputType = [](Self op, size_t index) {
      return index == 0 ? from<FusedOpRegistration>(op).onnx_type_ : abi::kAnyElementType;
    };
    GetInputCharacteristic = [](Self, size_t index) {
      return index == 0 ? abi::kRequired : abi::kVariadic;
    };
    GetInputMemoryType = [](Self op, size_t index) {
      return get_memory_type(op, from<FusedOpRegistration>(op).definition_.is_host_input(index));
    };
    GetOutputTypeCount = [](Self op) {
      return from<FusedOpRegistration>(op).definition_.max_output_count;
    };
    GetOutputType = [](Self op, size_t) { return from<FusedOpRegistration>(op).onnx_type_; };
    GetOutputCharacteristic = [](Self, size_t index) {
      return index == 0 ? abi::kRequired : abi::kOptional;
    };
  }

 private:
  OpDefinition definition_;
  int onnx_type_;
};

class RegionRegistration : public Registration {
 public:
  RegionRegistration(RegionFactory* make_region, DownloadFunction* download)
      : Registration("Region", make_region, download) {
    GetInputTypeCount = [](Self) { return size_t{kRegionHostInputCount + 1}; };
    GetInputType = [](Self, size_t index) {
      return index == 0 ? get_onnx_type(ElementType::kF16) : abi::kAnyElementType;
    };
    GetInputCharacteristic = [](Self, size_t index) {
      return index < kRegionHostInputCount ? abi::kOptional : abi::kVariadic;
    };
    GetInputMemoryType = [](Self op, size_t index) {
      return get_memory_type(op, index < kRegionHostInputCount);
    };
    GetOutputTypeCount = [](Self) { return size_t{1}; };
    GetOutputType = [](Self, size_t) { return abi::kAnyElementType; };
    GetOutputCharacteristic = [](Self, size_t) { return abi::kVariadic; };
  }
};

abi::Domain* create_domain(std::span<const OpDefinition> ops, RegionFactory* make_region,
                           DownloadFunction* cuda_download) {
  // Never destroyed: a session in a global variable may outlive this file's own statics.
  static auto& fused_ops = *new std::deque<FusedOpRegistration>;
  static auto& regions = *new std::deque<RegionRegistration>;
  DownloadFunction* const provider_downloads[] = {nullptr, cuda_download};
  abi::Domain* domain;
  throw_if_failed(abi::CreateCustomOpDomain(kDomain, &domain));
  for (DownloadFunction* download : provider_downloads) {
    for (const OpDefinition& op : ops) {
      if (op.is_internal) continue;
      for (ElementType type : {ElementType::kF32, ElementType::kF16, ElementType::kBf16}) {
        throw_if_failed(
            abi::CustomOpDomain_Add(domain, &fused_ops.emplace_back(op, download, type)));
      }
    }
    throw_if_failed(abi::CustomOpDomain_Add(domain, &regions.emplace_back(make_region, download)));
  }
  return domain;
}

}  // namespace

abi::Status* register_ops(abi::SessionOptions* options, const abi::ApiBase* base,
                          std::span<const OpDefinition> ops, RegionFactory* make_region,
                          DownloadFunction* cuda_download) {
  abi::functions = base->GetApi(abi::kApiVersion);
  if (!abi::functions) {
    abi::functions = base->GetApi(1);
    return abi::CreateStatus(abi::kFail, "onnxopt: this onnxruntime is too old; upgrade it");
  }
  return convert_exceptions([&] {
    // Sessions borrow the domain and its ops, so one copy serves the whole process.
    static abi::Domain* const domain = create_domain(ops, make_region, cuda_download);
    throw_if_failed(abi::AddCustomOpDomain(options, domain));
  });
}

}  // namespace onnxopt
