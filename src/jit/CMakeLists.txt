target_sources(tilewise PRIVATE compiler.cpp disk_cache.cpp nvrtc.cpp shared_library.cpp)
target_link_libraries(tilewise PRIVATE ${CMAKE_DL_LIBS})
