add_subdirectory(driver)
target_sources(tilewise PRIVATE
  launch/append.cpp
  launch/backward.cpp
  launch/backward_choice.cpp
  launch/devices.cpp
  launch/forward.cpp
  launch/forward_choice.cpp
  launch/forward_launch.cpp
  launch/loaded_kernels.cpp
  launch/merge.cpp
  launch/paged.cpp
  launch/paged_choice.cpp
  launch/part_gradients.cpp
  launch/planning.cpp
  launch/precompile.cpp
  launch/programs.cpp
  launch/row_map.cpp)
