find_package(OpenMP REQUIRED COMPONENTS CXX)
target_link_libraries(tilewise PRIVATE OpenMP::OpenMP_CXX)
target_sources(tilewise PRIVATE
  append.cpp
  backward.cpp backward_schedule.cpp built_sets.cpp forced.cpp forward.cpp instruction_set.cpp
  jobs.cpp merge.cpp part_gradient.cpp prepared_problem.cpp schedule.cpp threads.cpp user_hooks.cpp)

include(${PROJECT_SOURCE_DIR}/cmake/embed_headers.cmake)
tilewise_embed_headers(tilewise TEMPLATE hook_headers.cpp.in ROOT ${PROJECT_SOURCE_DIR}/src
  HEADERS core/base.hpp core/strided.hpp core/user_hooks.hpp core/user_variant.hpp
          cpu/user/loops.hpp cpu/user/math.hpp cpu/user/tile.hpp)

# Builds kernel/ into the namespace tilewise::cpu::<name>, as the object library tilewise_<name>,
# with the vectors of `base`. Further arguments are definitions.
function(tilewise_add_cpu_kernels name base)
  set(portable -DTILEWISE_VECTOR_BYTES=16 -DTILEWISE_VECTOR_REGISTERS=16)
  set(neon -DTILEWISE_VECTOR_BYTES=16 -DTILEWISE_VECTOR_REGISTERS=32 -DTILEWISE_NEON)
  set(avx2 -DTILEWISE_VECTOR_BYTES=32 -DTILEWISE_VECTOR_REGISTERS=16 -mavx2 -mfma -mf16c)
  set(avx512 -DTILEWISE_VECTOR_BYTES=64 -DTILEWISE_VECTOR_REGISTERS=32 -mavx2 -mfma -mf16c
    -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(folder ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/kernel)
  add_library(tilewise_${name} OBJECT
    ${folder}/backward/kernels.cpp ${folder}/kernels.cpp ${folder}/rows.cpp)
  target_include_directories(tilewise_${name} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(tilewise_${name} PRIVATE TILEWISE_ISA=${name} ${ARGN})
  # Optimised in every build type: only then do accumulators live in registers, and only then is
  # no shared inline function, such as a constructor from core/, emitted with these instructions.
  target_compile_options(tilewise_${name} PRIVATE
    ${${base}} -O2 -fno-fast-math -ffp-contract=fast -fno-math-errno -fno-exceptions
    # With the sanitizers' checks in them, -O2 takes nearly twice as long to compile.
    $<$<CONFIG:Sanitize>:-O1>)
endfunction()

tilewise_add_cpu_kernels(portable portable)
set(instruction_sets portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
  tilewise_add_cpu_kernels(avx2 avx2)
  tilewise_add_cpu_kernels(avx512 avx512)
  tilewise_add_cpu_kernels(avx512_bf16 avx512 TILEWISE_BF16_DOT)
  target_compile_options(tilewise_avx512_bf16 PRIVATE -mavx512bf16)
  list(APPEND instruction_sets avx2 avx512 avx512_bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  tilewise_add_cpu_kernels(neon neon)
  list(APPEND instruction_sets neon)
endif()

foreach(name IN LISTS instruction_sets)
  target_sources(tilewise PRIVATE $<TARGET_OBJECTS:tilewise_${name}>)
endforeach()
set_target_properties(tilewise PROPERTIES TILEWISE_INSTRUCTION_SETS "${instruction_sets}")
