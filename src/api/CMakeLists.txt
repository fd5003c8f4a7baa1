target_sources(tilewise PRIVATE attention.cpp diagnostics.cpp merge.cpp tensor.cpp)
