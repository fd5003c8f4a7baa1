cmake_minimum_required(VERSION 3.25)
project(causal_attention LANGUAGES CXX)

find_package(tilewise REQUIRED)
add_executable(causal_attention causal_attention.cpp)
target_link_libraries(causal_attention PRIVATE tilewise::tilewise)

# tilewise needs no toolkit; the example uses the CUDA runtime to allocate and copy.
find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND)
  target_link_libraries(causal_attention PRIVATE CUDA::cudart_static)
  target_compile_definitions(causal_attention PRIVATE WITH_CUDA_RUNTIME)
endif()
