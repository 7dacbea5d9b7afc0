# On Linux llama_main needs libllama_runner.so. It travels beside the binary, so look there first.
set(CMAKE_BUILD_RPATH "$ORIGIN")

# Without these two lines, some releases accept --etdump_path and write nothing.
if(NBHELPERS_TRACING)
  add_compile_definitions(ET_EVENT_TRACER_ENABLED)
  cmake_language(DEFER CALL target_link_libraries llama_main PUBLIC etdump flatccrt)
endif()
