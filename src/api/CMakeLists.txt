target_sources(tilewise PRIVATE
  attention.cpp backward.cpp diagnostics.cpp merge.cpp run_checks.cpp tensor.cpp)
