"""The backend that runs our own C++ kernels."""
