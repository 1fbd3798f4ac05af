# llama-cpp-python forces this library on and never loads it. It is two thirds of the build's time.
set(LLAMA_BUILD_COMMON OFF CACHE BOOL "" FORCE)
# Its own C++ only builds graphs, in a file for each model. The arithmetic is in ggml, which stays tuned.
cmake_language(DEFER CALL target_compile_options llama PRIVATE -O0)
