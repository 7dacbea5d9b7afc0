# A small project of our own that is built as ExecuTorch is: libraries first, then a runner.
cmake_minimum_required(VERSION 3.26)
project(executorch C CXX)

# As in ExecuTorch, torch's headers are taken to be in its package, whether or not they are.
execute_process(
  COMMAND ${PYTHON_EXECUTABLE} -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch OUTPUT_STRIP_TRAILING_WHITESPACE)
set(TORCH_INCLUDE_DIRS ${torch}/include ${torch}/include/torch/csrc/api/include)
add_subdirectory(kernels)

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
