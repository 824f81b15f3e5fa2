# The C++ headers without Python: for add_subdirectory, FetchContent or `cmake --install`.
cmake_minimum_required(VERSION 3.21)
project(castplan LANGUAGES NONE)

if(PROJECT_IS_TOP_LEVEL)
  install(DIRECTORY src/castplan/cpp/include/ DESTINATION include)
  install(DIRECTORY src/castplan/cpp/cmake/ DESTINATION share/cmake/castplan)
elseif(NOT TARGET castplan::castplan)
  enable_language(CXX)
  if(NOT TARGET torch)
    find_package(Torch REQUIRED)
  endif()
  include(src/castplan/cpp/cmake/castplanConfig.cmake)
  # The parent must see libtorch's targets too, since they name each other in generator expressions.
  get_directory_property(imported IMPORTED_TARGETS)
  set_target_properties(${imported} PROPERTIES IMPORTED_GLOBAL TRUE)
endif()
