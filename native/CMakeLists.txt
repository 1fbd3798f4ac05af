# The C++ core. On its own, this folder also builds the kernel check, which needs no Python.
cmake_minimum_required(VERSION 3.18...4.0)
project(edgespec_core LANGUAGES CXX)
option(EDGESPEC_EMULATE_X86 "Build the x86 kernel sets from SIMDe's portable intrinsics" OFF)
option(EDGESPEC_QUICK_BUILD "Optimise little and unroll nothing, for tests" OFF)
option(EDGESPEC_FUZZ "Build the fuzzer, and everything under sanitizers (needs Clang)" OFF)

# clang-cl ignores GCC's flags, or reads them as MSVC's, unless they have this prefix.
if(MSVC)
  set(gnu /clang:)
endif()

if(EDGESPEC_FUZZ)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  add_compile_options(${sanitizers} -fsanitize=fuzzer-no-link)
  add_link_options(${sanitizers})
  add_compile_definitions(EDGESPEC_NO_UNROLL)
elseif(EDGESPEC_QUICK_BUILD)
  add_compile_options(${gnu}-O1)
  add_compile_definitions(EDGESPEC_NO_UNROLL)
endif()

include(CheckCXXCompilerFlag)
include(CheckCXXSymbolExists)
find_package(Threads REQUIRED)
add_library(edgespec_core STATIC
  cache/layer_cache.cpp cache/page_store.cpp cache/pages.cpp cache/recurrent_cache.cpp
  cache/sequence.cpp layers/attention.cpp layers/convolution.cpp layers/delta_net.cpp layers/dense.cpp
  layers/early_exit.cpp layers/experts.cpp layers/layer_embedding.cpp
  model/format.cpp model/matrix.cpp model/model.cpp model/shape.cpp model/weights.cpp
  dispatch.cpp forward.cpp memory.cpp pass.cpp pool.cpp kernels/scalar.cpp)
set_target_properties(edgespec_core PROPERTIES
  POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(kernels/scalar.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_compile_features(edgespec_core PUBLIC cxx_std_17)
# Only explicit multiply-adds may fuse, or the bits would depend on the compiler and the CPU.
target_compile_options(edgespec_core PRIVATE
  ${gnu}-ffp-contract=off ${gnu}-fno-math-errno ${gnu}-Wall ${gnu}-Wextra)
target_link_libraries(edgespec_core PUBLIC Threads::Threads)
if(WIN32)
  target_compile_definitions(edgespec_core PRIVATE NOMINMAX=1 WIN32_LEAN_AND_MEAN)
endif()
if(MINGW)
  # Python does not look for MinGW's own libraries on the path, and other machines lack them.
  target_link_options(edgespec_core PUBLIC -static)
endif()

# Each set is one file with its own flags. A compiler that lacks them builds without that set.
function(add_kernel_set name)
  string(TOUPPER ${name} upper)
  if(NOT EDGESPEC_EMULATE_X86)
    set(flags ${ARGN})
    list(TRANSFORM flags PREPEND "${gnu}")
    string(JOIN " " line ${flags})
    check_cxx_compiler_flag("${line}" COMPILES_${upper})
    if(NOT COMPILES_${upper})
      return()
    endif()
    set_source_files_properties(kernels/${name}.cpp PROPERTIES COMPILE_OPTIONS "${flags}")
  endif()
  target_sources(edgespec_core PRIVATE kernels/${name}.cpp)
  set_source_files_properties(kernels/${name}.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  set_property(SOURCE dispatch.cpp APPEND PROPERTY COMPILE_DEFINITIONS EDGESPEC_HAS_${upper})
endfunction()

if(EDGESPEC_EMULATE_X86)
  target_compile_definitions(edgespec_core PRIVATE EDGESPEC_EMULATE_X86)
  target_compile_options(edgespec_core PRIVATE -Wno-psabi)
endif()
# The compiler knows its target. CMAKE_SYSTEM_PROCESSOR names the host in macOS cross builds.
check_cxx_symbol_exists(__x86_64__ cstddef TARGETS_X86)
check_cxx_symbol_exists(__aarch64__ cstddef TARGETS_ARM)
if(EDGESPEC_EMULATE_X86 OR TARGETS_X86)
  set(avx2_flags -mavx2 -mfma -mf16c)
  if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    # On Windows GCC spills wide registers with aligned moves to a stack that it has not aligned.
    list(APPEND avx2_flags -Wa,-muse-unaligned-vector-move)
  endif()
  add_kernel_set(avx2 ${avx2_flags})
  add_kernel_set(avxvnni ${avx2_flags} -mavxvnni)
  add_kernel_set(avx512vnni ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
elseif(TARGETS_ARM)
  add_kernel_set(dotprod -march=armv8.2-a+dotprod)
  add_kernel_set(i8mm -march=armv8.2-a+dotprod+i8mm)
endif()

if(CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  add_executable(kernel_check tests/kernel_check.cpp)
  target_compile_options(kernel_check PRIVATE ${gnu}-ffp-contract=off ${gnu}-O1)
  target_link_libraries(kernel_check PRIVATE edgespec_core)
  add_executable(pool_check EXCLUDE_FROM_ALL tests/pool_check.cpp cache/pages.cpp memory.cpp pool.cpp)
  target_compile_features(pool_check PRIVATE cxx_std_17)
  target_compile_options(pool_check PRIVATE -fsanitize=thread -g)
  target_link_libraries(pool_check PRIVATE Threads::Threads -fsanitize=thread)
endif()
if(EDGESPEC_FUZZ)
  add_executable(fuzz_decoder tests/fuzz_decoder.cpp)
  target_link_libraries(fuzz_decoder PRIVATE edgespec_core -fsanitize=fuzzer)
endif()
