# Only microkernels/*.cpp are compiled with ISA flags; isa/dispatch.h says what they must avoid.
set(cpu_dir ${CMAKE_CURRENT_LIST_DIR})
file(GLOB microkernel_sources CONFIGURE_DEPENDS ${cpu_dir}/microkernels/*.cpp)
file(GLOB_RECURSE cpu_sources CONFIGURE_DEPENDS ${cpu_dir}/*.cpp)
list(REMOVE_ITEM cpu_sources ${microkernel_sources})
target_sources(onnxopt PRIVATE ${cpu_sources})

function(add_cpu_isa name)
  add_library(${name} OBJECT ${microkernel_sources})
  configure_target(${name})
  # Contraction turns `a * b + c` into an FMA. GCC's scheduling before register allocation would
  # undo VectorArray's interleaving and, on Arm, spill a tile's accumulators.
  target_compile_options(${name} PRIVATE "SHELL:-include cpu/isa/${name}.h"
    -O2 -ffp-contract=fast -fno-math-errno -falign-loops=64
    $<$<CXX_COMPILER_ID:GNU>:-fno-tree-ter -fno-schedule-insns> ${ARGN})
  target_link_libraries(onnxopt PRIVATE ${name})
endfunction()

add_cpu_isa(portable)
add_cpu_isa(portable_wide -O1 -Wno-psabi)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  # CPUs without PREFETCHW execute it as a no-op.
  set_source_files_properties(${cpu_sources} PROPERTIES COMPILE_OPTIONS -mprfchw)
  add_cpu_isa(avx2 -mavx2 -mfma -mf16c -mprfchw)
  add_cpu_isa(avx512 -mavx512bw -mfma -mf16c -mprfchw)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_cpu_isa(neon_dot -march=armv8.2-a+dotprod)
endif()
