target_sources(tilewise PRIVATE overrides.cpp)
