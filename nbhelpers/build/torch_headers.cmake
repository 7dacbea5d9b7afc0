# ExecuTorch looks for torch's headers only in site-packages. conda-forge keeps them in the
# environment's include/, beside absl and google headers that would clash. So link just torch's.
set(torch_links "${CMAKE_BINARY_DIR}/torch-headers")
file(MAKE_DIRECTORY "${torch_links}")
foreach(name ATen c10 torch)
  file(CREATE_LINK "${NBHELPERS_TORCH_HEADERS}/${name}" "${torch_links}/${name}" SYMBOLIC)
endforeach()

# Only for the targets that ask for them, and ahead of ExecuTorch's own partial copy of c10.
function(add_torch_links folder)
  get_directory_property(targets DIRECTORY "${folder}" BUILDSYSTEM_TARGETS)
  foreach(target IN LISTS targets)
    get_target_property(includes ${target} INCLUDE_DIRECTORIES)
    if(includes MATCHES "/torch/include(;|$)")
      target_include_directories(${target} BEFORE PRIVATE "${torch_links}")
    endif()
  endforeach()
  get_directory_property(children DIRECTORY "${folder}" SUBDIRECTORIES)
  foreach(child IN LISTS children)
    add_torch_links("${child}")
  endforeach()
endfunction()
cmake_language(DEFER CALL add_torch_links "${CMAKE_SOURCE_DIR}")
