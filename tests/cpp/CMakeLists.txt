set(TILEWISE_GTEST_SOURCE "" CACHE PATH "GoogleTest's source, to build it for another processor")

if(NOT CMAKE_CROSSCOMPILING)
  add_test(NAME InstalledPackage.BuildsAndRunsTheExample
    COMMAND ${CMAKE_COMMAND} -DLIBRARY_BUILD=${PROJECT_BINARY_DIR}
            -DEXAMPLE=${PROJECT_SOURCE_DIR}/examples/cpp -DWORK=${CMAKE_CURRENT_BINARY_DIR}/installed
            -DCOMPILER=${CMAKE_CXX_COMPILER} "-DFLAGS=${CMAKE_CXX_FLAGS}"
            -P ${CMAKE_CURRENT_SOURCE_DIR}/installed_package.cmake)
endif()

if(TILEWISE_GTEST_SOURCE)
  set(INSTALL_GTEST OFF)
  set(BUILD_GMOCK OFF)
  add_subdirectory(${TILEWISE_GTEST_SOURCE} googletest EXCLUDE_FROM_ALL SYSTEM)
else()
  find_package(GTest)
endif()
if(NOT TARGET GTest::gtest_main)
  set(skipped "C++ unit tests (install GoogleTest: libgtest-dev on Debian)")
  add_test(NAME ${skipped} COMMAND ${CMAKE_COMMAND} -E echo skipped)
  set_tests_properties(${skipped} PROPERTIES SKIP_REGULAR_EXPRESSION skipped)
  return()
endif()

include(GoogleTest)
set(CMAKE_GTEST_DISCOVER_TESTS_DISCOVERY_MODE PRE_TEST)

function(tilewise_add_test name)
  add_executable(${name} ${ARGN})
  target_include_directories(${name} PRIVATE
    ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests/cpp)
  target_link_libraries(${name} PRIVATE tilewise GTest::gtest_main)
  gtest_discover_tests(${name} DISCOVERY_TIMEOUT 60)
endfunction()

if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/cpu/CMakeLists.txt)
  add_subdirectory(cpu)
endif()

# Cross builds exist to test the CPU kernels; the rest is the same code on every processor.
if(CMAKE_CROSSCOMPILING)
  return()
endif()

tilewise_add_test(api_test api/attention_arguments_test.cpp api/merge_arguments_test.cpp
  api/missing_driver_test.cpp api/paged_cache_test.cpp api/paged_arguments_test.cpp
  api/variant_test.cpp)
target_compile_options(api_test PRIVATE -fopenmp-simd)
tilewise_add_test(serving_test serving/scheduler_test.cpp)
tilewise_add_test(jit_test jit/compiler_test.cpp jit/disk_cache_test.cpp)
tilewise_add_test(paging_test paging/ledger_test.cpp paging/model_test.cpp
  paging/shared_groups_test.cpp paging/step_layout_test.cpp)

add_subdirectory(manual)

# It has the driver's name, so dlopen finds it in any program that links to it.
add_library(fake_driver SHARED driver/fake_driver.cpp)
set_target_properties(fake_driver PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY fake CXX_VISIBILITY_PRESET default)
target_include_directories(fake_driver PRIVATE ${PROJECT_SOURCE_DIR}/src .)
tilewise_add_test(driver_test driver/gpu_test.cpp driver/unusable_gpu_test.cpp
  driver/paged_cache_test.cpp driver/whole_call_test.cpp)
target_link_libraries(driver_test PRIVATE fake_driver)
# RPATH, unlike RUNPATH, wins over a real driver on LD_LIBRARY_PATH.
target_link_options(driver_test PRIVATE LINKER:--disable-new-dtags)

tilewise_add_test(declarations_test driver/declarations_test.cpp)
find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND)
  target_include_directories(declarations_test SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
endif()

# They compute nothing, and optimising them only slows the build.
set_property(TARGET api_test serving_test jit_test fake_driver driver_test declarations_test
  APPEND PROPERTY COMPILE_OPTIONS -O0)

if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/cuda/CMakeLists.txt)
  add_subdirectory(cuda)
endif()
