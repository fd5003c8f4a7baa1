target_sources(tilewise PRIVATE
  cache_memory.cpp paged_cache.cpp paged_step.cpp
  append.cpp attention.cpp backward.cpp diagnostics.cpp explanation.cpp merge.cpp
  paged_attention.cpp run_checks.cpp tensor.cpp)
