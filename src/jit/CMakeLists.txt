target_sources(tilewise PRIVATE compiler.cpp disk_cache.cpp host_compiler.cpp nvrtc.cpp
  shared_library.cpp)
# Machines of different kinds may share one cache.
set_source_files_properties(host_compiler.cpp TARGET_DIRECTORY tilewise
  PROPERTIES COMPILE_DEFINITIONS TILEWISE_PROCESSOR="${CMAKE_SYSTEM_PROCESSOR}")
target_link_libraries(tilewise PRIVATE ${CMAKE_DL_LIBS})
