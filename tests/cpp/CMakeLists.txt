cmake_minimum_required(VERSION 3.23)
project(castplan_tests LANGUAGES CXX)

set(CMAKE_CXX_EXTENSIONS OFF)
add_compile_options(-Wall -Wextra -Wpedantic -Werror)

find_package(castplan REQUIRED)
find_package(OpenMP REQUIRED)  # without it, at::parallel_for runs on one thread
set_target_properties(castplan::castplan PROPERTIES IMPORTED_NO_SYSTEM TRUE)  # so that its warnings show

add_executable(amp_test amp_test.cpp)
target_link_libraries(amp_test PRIVATE castplan::castplan OpenMP::OpenMP_CXX)

add_subdirectory(../../examples examples)
