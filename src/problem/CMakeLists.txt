target_sources(tilewise PRIVATE argument.cpp attention.cpp backward.cpp lengths.cpp merge.cpp overrides.cpp)
