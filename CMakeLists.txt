cmake_minimum_required(VERSION 3.25)
project(tilewise VERSION 0.1.0 LANGUAGES CXX)

option(TILEWISE_BUILD_TESTS "Build the C++ tests" OFF)
option(TILEWISE_BUILD_PYTHON "Build the Python module" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
add_compile_options(-Wall -Wextra)

add_library(tilewise STATIC)
add_library(tilewise::tilewise ALIAS tilewise)
target_compile_features(tilewise PUBLIC cxx_std_20)
target_include_directories(tilewise
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  PRIVATE src)

foreach(folder problem paging serving api cpu jit cuda)
  add_subdirectory(src/${folder})
endforeach()
include(cmake/install.cmake)

if(TILEWISE_BUILD_PYTHON)
  add_subdirectory(bindings)
endif()
if(TILEWISE_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
