set(checks
  arithmetic_test.cpp backward_test.cpp dropout_test.cpp execution_test.cpp forward_test.cpp
  hard_cases_test.cpp merge_test.cpp paged_test.cpp)
add_library(tilewise_cpu_checks OBJECT
  ${checks} call.cpp paged_call.cpp random_call.cpp reference.cpp tensor.cpp)
target_include_directories(tilewise_cpu_checks PUBLIC ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(tilewise_cpu_checks PUBLIC tilewise GTest::gtest_main)

# Only the reference is worth the time that optimising takes.
set(tests ${checks} schedule_test.cpp tile_walk_test.cpp emulated/dot_product_test.cpp)
set_source_files_properties(${tests} PROPERTIES COMPILE_OPTIONS -O0)

add_executable(tilewise_cpu_tests schedule_test.cpp tile_walk_test.cpp)
target_link_libraries(tilewise_cpu_tests PRIVATE tilewise_cpu_checks)
add_test(NAME cpu COMMAND tilewise_cpu_tests)

get_target_property(instruction_sets tilewise TILEWISE_INSTRUCTION_SETS)
foreach(name IN LISTS instruction_sets)
  add_test(NAME cpu_symbols_${name}
    COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DNAME=${name}
            "-DOBJECTS=$<TARGET_OBJECTS:tilewise_${name}>"
            -P ${CMAKE_CURRENT_SOURCE_DIR}/check_symbols.cmake)
endforeach()

# The same checks of avx512_bf16's code, on processors that lack its dot product.
if(avx512_bf16 IN_LIST instruction_sets)
  add_executable(tilewise_cpu_emulated_tests emulated/built_sets.cpp emulated/dot_product_test.cpp)
  target_link_libraries(tilewise_cpu_emulated_tests PRIVATE tilewise_cpu_checks)
  foreach(base avx2 avx512)
    set(name emulated_${base}_bf16)
    tilewise_add_cpu_kernels(${name} ${base} TILEWISE_BF16_DOT)
    target_include_directories(tilewise_${name} BEFORE PRIVATE emulated)
    target_link_libraries(tilewise_cpu_emulated_tests PRIVATE tilewise_${name})
  endforeach()
  add_test(NAME cpu_emulated_bf16 COMMAND tilewise_cpu_emulated_tests --gtest_filter=*BFloat16*)
endif()
