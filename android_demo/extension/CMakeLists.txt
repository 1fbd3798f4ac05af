# edgespec's extension for another machine's Python, which cannot be run to ask about itself.
cmake_minimum_required(VERSION 3.18...4.0)
project(edgespec_cross LANGUAGES CXX)
set(NANOBIND "" CACHE PATH "The folder of the nanobind package")
set(PYTHON_HEADERS "" CACHE STRING "The target Python's include folders")
set(PYTHON_LIBRARY "" CACHE FILEPATH "libpython, which Android's linker needs named")

set(native ${CMAKE_CURRENT_SOURCE_DIR}/../../native)
add_subdirectory(${native} core)
add_library(_native MODULE ${native}/binding.cpp ${NANOBIND}/src/nb_combined.cpp)
set_target_properties(_native PROPERTIES PREFIX "" CXX_VISIBILITY_PRESET hidden)
target_include_directories(_native SYSTEM PRIVATE
  ${NANOBIND}/include ${NANOBIND}/ext/robin_map/include ${PYTHON_HEADERS})
target_compile_options(_native PRIVATE -fno-strict-aliasing -Os)
target_link_libraries(_native PRIVATE edgespec_core ${PYTHON_LIBRARY})
# Phones with 16 KB pages refuse a library that is aligned to 4 KB.
target_link_options(_native PRIVATE -s -Wl,-z,max-page-size=16384)
