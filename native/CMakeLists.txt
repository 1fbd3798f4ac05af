# The C++ core. On its own, this folder also builds the kernel check, which needs no Python.
cmake_minimum_required(VERSION 3.18...4.0)
project(edgespec_core LANGUAGES CXX)
option(EDGESPEC_EMULATE_X86 "Build the x86 kernel sets from SIMDe's portable intrinsics" OFF)

include(CheckCXXCompilerFlag)
find_package(Threads REQUIRED)
add_library(edgespec_core STATIC
  cache.cpp decoder.cpp dispatch.cpp matrix.cpp memory.cpp pass.cpp pool.cpp shape.cpp weights.cpp
  kernels/scalar.cpp)
set_target_properties(edgespec_core PROPERTIES
  POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
target_compile_features(edgespec_core PUBLIC cxx_std_17)
# Only explicit multiply-adds may fuse, or the bits would depend on the compiler and the CPU.
target_compile_options(edgespec_core PRIVATE -ffp-contract=off -fno-math-errno -Wall -Wextra)
target_link_libraries(edgespec_core PUBLIC Threads::Threads)

# Each set is one file with its own flags. A compiler that lacks them builds without that set.
function(add_kernel_set name)
  string(TOUPPER ${name} upper)
  if(NOT EDGESPEC_EMULATE_X86)
    string(JOIN " " flags ${ARGN})
    check_cxx_compiler_flag("${flags}" COMPILES_${upper})
    if(NOT COMPILES_${upper})
      return()
    endif()
    set_source_files_properties(kernels/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
  endif()
  target_sources(edgespec_core PRIVATE kernels/${name}.cpp)
  set_property(SOURCE dispatch.cpp APPEND PROPERTY COMPILE_DEFINITIONS EDGESPEC_HAS_${upper})
endfunction()

if(EDGESPEC_EMULATE_X86)
  target_compile_definitions(edgespec_core PRIVATE EDGESPEC_EMULATE_X86)
  target_compile_options(edgespec_core PRIVATE -Wno-psabi)
endif()
if(EDGESPEC_EMULATE_X86 OR CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2_flags -mavx2 -mfma -mf16c)
  add_kernel_set(avx2 ${avx2_flags})
  add_kernel_set(avxvnni ${avx2_flags} -mavxvnni)
  add_kernel_set(avx512vnni ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
endif()

if(CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  add_executable(kernel_check tests/kernel_check.cpp)
  target_link_libraries(kernel_check PRIVATE edgespec_core)
endif()
