# A small project of our own that is built as ExecuTorch is: libraries first, then a runner.
cmake_minimum_required(VERSION 3.26)
project(little C)

add_custom_command(
  OUTPUT shader.spv DEPENDS shader.comp
  COMMAND ${GLSLC_PATH} ${CMAKE_CURRENT_SOURCE_DIR}/shader.comp -o shader.spv)
add_library(core STATIC core.c backends.c shader.spv)
foreach(option BUILD_VULKAN BUILD_XNNPACK ENABLE_LOGGING)
  target_compile_definitions(core PRIVATE ${option}=$<BOOL:${EXECUTORCH_${option}}>)
endforeach()
install(TARGETS core DESTINATION ${CMAKE_INSTALL_LIBDIR})

if(EXECUTORCH_BUILD_DEVTOOLS AND EXECUTORCH_ENABLE_EVENT_TRACER)
  add_library(etdump STATIC etdump.c)
  add_library(flatccrt STATIC core.c)
  install(TARGETS etdump flatccrt DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
