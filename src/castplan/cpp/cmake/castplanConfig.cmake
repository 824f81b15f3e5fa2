# Defines castplan::castplan: the headers, C++20 and libtorch.
if(TARGET castplan::castplan)
  return()
endif()

if(NOT TARGET torch)
  include(CMakeFindDependencyMacro)
  find_dependency(Torch)
endif()

# This file lies in cmake/ in the wheel and the source tree, and in share/cmake/castplan/ once installed.
get_filename_component(castplan_INCLUDE_DIR "${CMAKE_CURRENT_LIST_DIR}/../include" ABSOLUTE)
if(NOT EXISTS "${castplan_INCLUDE_DIR}/castplan/amp.h")
  get_filename_component(castplan_INCLUDE_DIR "${CMAKE_CURRENT_LIST_DIR}/../../../include" ABSOLUTE)
endif()

add_library(castplan::castplan INTERFACE IMPORTED)
set_target_properties(castplan::castplan PROPERTIES
  INTERFACE_INCLUDE_DIRECTORIES "${castplan_INCLUDE_DIR}"
  INTERFACE_COMPILE_FEATURES cxx_std_20
  INTERFACE_LINK_LIBRARIES torch)
