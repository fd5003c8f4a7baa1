target_sources(tilewise PRIVATE backend.cpp)
