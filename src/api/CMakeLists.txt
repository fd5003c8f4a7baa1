target_sources(tilewise PRIVATE
  append.cpp attention.cpp backward.cpp diagnostics.cpp merge.cpp paged_attention.cpp
  run_checks.cpp tensor.cpp)
