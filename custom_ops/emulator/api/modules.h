#pragma once

#include <memory>
#include <vector>

#include "api/entry_point.h"
#include "machine/kernel.h"
#include "ptx/symbols.h"

struct CUfunc_st {
  std::shared_ptr<emulator::Kernel> kernel;  // graphs hold weak references
  int device;
};

struct CUmod_st : emulator::InstanceCounter<CUmod_st> {
  explicit CUmod_st(int device) : variables(device) {}

  emulator::ModuleVariables variables;
  std::vector<CUfunc_st> functions;
};

namespace emulator {

inline Kernel& get_kernel(CUfunction function) {
  ENFORCE(function, CUDA_ERROR_INVALID_HANDLE, "function is null");
  return *function->kernel;
}

}  // namespace emulator
