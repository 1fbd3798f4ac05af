# llama-cpp-python forces this library on and never loads it. It is two thirds of the build's time.
set(LLAMA_BUILD_COMMON OFF CACHE BOOL "" FORCE)
