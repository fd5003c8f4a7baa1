target_sources(tilewise PRIVATE
  append.cpp argument.cpp attention.cpp backward.cpp block_mask.cpp indices.cpp merge.cpp
  overrides.cpp paged_attention.cpp pool.cpp user_variant.cpp)
