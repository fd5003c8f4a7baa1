target_sources(tilewise PRIVATE argument.cpp attention.cpp lengths.cpp merge.cpp overrides.cpp)
