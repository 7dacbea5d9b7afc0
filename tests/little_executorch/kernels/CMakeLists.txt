# As old as some of ExecuTorch's third-party projects, which CMake 4 refuses by default.
cmake_minimum_required(VERSION 3.0.2)

add_library(kernels STATIC kernel.cpp)
target_compile_options(kernels PRIVATE -std=c++20)
target_include_directories(kernels PRIVATE ${TORCH_INCLUDE_DIRS} ../own_c10)
