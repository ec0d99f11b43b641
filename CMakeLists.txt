# Builds the onnxruntime op library. It needs neither CUDA nor onnxruntime's headers.
cmake_minimum_required(VERSION 3.21)
project(onnxopt LANGUAGES CXX)

find_package(Python REQUIRED COMPONENTS Interpreter)

set(ops_dir ${PROJECT_SOURCE_DIR}/custom_ops)
set(schema_headers schema.h schema_attributes.h schema_ops.h)
list(TRANSFORM schema_headers PREPEND ${PROJECT_BINARY_DIR}/)
set(header_writer ${ops_dir}/library/write_schema_header.py)
file(GLOB schema_sources CONFIGURE_DEPENDS ${ops_dir}/schema/*.py)
add_custom_command(
  OUTPUT ${schema_headers}
  COMMAND Python::Interpreter -B ${header_writer} ${schema_headers}
  DEPENDS ${header_writer} ${schema_sources} ${ops_dir}/cuda/planning/constants.py
  VERBATIM)
add_custom_target(schema DEPENDS ${schema_headers})

function(configure_target target)
  add_dependencies(${target} schema)
  target_include_directories(${target} PRIVATE ${ops_dir} ${PROJECT_BINARY_DIR})
  target_compile_features(${target} PRIVATE cxx_std_20)
  target_compile_options(${target} PRIVATE -Wall -Wextra)
  set_target_properties(${target} PROPERTIES
    POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
endfunction()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${ops_dir}/library/*.cpp ${ops_dir}/cuda/launcher/*.cpp)
add_library(onnxopt MODULE ${ops_dir}/register.cpp ${sources})
configure_target(onnxopt)
include(${ops_dir}/cpu/sources.cmake)

# For scripts/sanitize. ASan's checks are outlined, and the microkernels get only UBSan's arithmetic
# checks; otherwise their unrolled loops would take many minutes to compile.
set(ONNXOPT_SANITIZED_PATHS "" CACHE STRING
  "Sanitize the library and the microkernels of these ISAs")
if(ONNXOPT_SANITIZED_PATHS)
  set(sanitizer_flags -O1 -fno-sanitize-recover=all -fno-sanitize-address-use-after-scope
    --param=asan-instrumentation-with-call-threshold=0)
  target_compile_options(onnxopt PRIVATE ${sanitizer_flags} -g1 -fsanitize=address,undefined
    -D_GLIBCXX_ASSERTIONS)
  target_link_options(onnxopt PRIVATE -fsanitize=address,undefined)
  foreach(isa ${ONNXOPT_SANITIZED_PATHS})
    target_compile_options(${isa} PRIVATE ${sanitizer_flags}
      -fsanitize=address,shift,integer-divide-by-zero,signed-integer-overflow)
  endforeach()
endif()

find_package(Threads REQUIRED)
target_link_libraries(onnxopt PRIVATE ${CMAKE_DL_LIBS} Threads::Threads)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # onnxruntime unloads the library with its last session; the shared op domain must outlive that.
  target_link_options(onnxopt PRIVATE LINKER:-z,nodelete)
  target_link_options(onnxopt PRIVATE LINKER:--version-script=${ops_dir}/exports.map)
  set_target_properties(onnxopt PROPERTIES LINK_DEPENDS ${ops_dir}/exports.map)
endif()
install(TARGETS onnxopt LIBRARY DESTINATION onnxopt/custom_ops)
