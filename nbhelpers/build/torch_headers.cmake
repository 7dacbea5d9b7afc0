# ExecuTorch looks for torch's headers only in site-packages. conda-forge keeps them in the
# environment's include/, beside absl and google headers that would clash. So link just torch's.
file(MAKE_DIRECTORY "${CMAKE_BINARY_DIR}/torch-headers")
foreach(name ATen c10 torch)
  file(CREATE_LINK "${NBHELPERS_TORCH_HEADERS}/${name}" "${CMAKE_BINARY_DIR}/torch-headers/${name}" SYMBOLIC)
endforeach()
include_directories(SYSTEM "${CMAKE_BINARY_DIR}/torch-headers")
