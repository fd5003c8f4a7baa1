# The GPU back end's arithmetic and planning, which need no GPU.
tilewise_add_test(cuda_test
  layout_test.cpp paged_planning_test.cpp planning_test.cpp schedule_test.cpp shares_test.cpp
  tile_lists_test.cpp
  timeline_test.cpp)
target_compile_options(cuda_test PRIVATE -O0)
