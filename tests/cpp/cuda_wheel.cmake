# With a CUDA wheel, find_package(Torch) wants the CUDA toolkit. Nothing here needs it, so name the wheel's files.
if(TARGET torch)
  return()
endif()
set(lib "${TORCH_ROOT}/lib")
add_library(torch INTERFACE IMPORTED)
set_target_properties(torch PROPERTIES
  INTERFACE_INCLUDE_DIRECTORIES "${TORCH_ROOT}/include;${TORCH_ROOT}/include/torch/csrc/api/include"
  INTERFACE_LINK_OPTIONS "LINKER:--no-as-needed"
  INTERFACE_LINK_LIBRARIES "${lib}/libtorch.so;${lib}/libtorch_cpu.so;${lib}/libc10.so")
