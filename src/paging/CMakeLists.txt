target_sources(tilewise PRIVATE
  ledger.cpp page_pool.cpp prefix_index.cpp shared_groups.cpp step_layout.cpp)
