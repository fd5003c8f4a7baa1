target_sources(tilewise PRIVATE driver.cpp gpu.cpp kernel.cpp tensor_map.cpp upload.cpp)

include(${PROJECT_SOURCE_DIR}/cmake/embed_headers.cmake)
set(sources ${PROJECT_SOURCE_DIR}/src)
file(GLOB_RECURSE device_headers CONFIGURE_DEPENDS RELATIVE ${sources}
  ${sources}/core/*.hpp ${sources}/cuda/*.cuh ${sources}/cuda/kernels/*.hpp
  ${sources}/cuda/tile/*.hpp)
tilewise_embed_headers(tilewise
  TEMPLATE device_headers.cpp.in ROOT ${sources} HEADERS ${device_headers})
