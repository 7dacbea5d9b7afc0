# Like ExecuTorch 1.4.1's, this neither defines the tracing macro nor links the tracer.
cmake_minimum_required(VERSION 3.26)
project(llama_runner C)

link_directories(${CMAKE_CURRENT_BINARY_DIR}/../../../lib)
add_executable(llama_main main.c)
target_link_libraries(llama_main PUBLIC core)
if(NOT ANDROID_ABI)
  add_library(llama_runner SHARED runner.c)
  set_target_properties(llama_runner PROPERTIES LIBRARY_OUTPUT_DIRECTORY runner)
  target_link_libraries(llama_main PUBLIC llama_runner)
else()
  target_sources(llama_main PRIVATE runner.c)
endif()
