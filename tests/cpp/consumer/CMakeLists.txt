# A user's project, which gets castplan in the way that ROUTE names.
cmake_minimum_required(VERSION 3.21)
project(consumer LANGUAGES CXX)

if(ROUTE STREQUAL "add_subdirectory")
  add_subdirectory("${CHECKOUT}" castplan)
elseif(ROUTE STREQUAL "FetchContent")
  include(FetchContent)
  FetchContent_Declare(castplan SOURCE_DIR "${CHECKOUT}")
  FetchContent_MakeAvailable(castplan)
else()
  find_package(castplan REQUIRED)
endif()

if(ROUTE STREQUAL "FetchContent" AND NOT DEFINED TORCH_ROOT)
  find_package(Torch REQUIRED)  # many projects look for it themselves as well
endif()

add_executable(consumer main.cpp)
target_link_libraries(consumer PRIVATE castplan::castplan)
