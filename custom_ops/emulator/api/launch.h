// Kernel launches, shared by streams and graphs.
#pragma once

#include <memory>

#include "machine/kernel.h"

namespace emulator {

// A validated launch with a copy of its parameters.
struct KernelLaunch : Launch {
  std::weak_ptr<Kernel> loaded_kernel;  // expires when the module is unloaded

  void check_module_loaded() const;
};

KernelLaunch prepare_launch(const CUlaunchConfig& config, CUfunction function, void** arguments,
                            void** extra);
void set_launch_attribute(Launch& launch, const CUlaunchAttribute& attribute);
void check_limits(const Launch& launch);
void log_and_run(const Launch& launch, bool is_replay);

}  // namespace emulator
