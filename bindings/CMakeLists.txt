find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS
  array_library.cpp attention.cpp diagnostics.cpp merge.cpp module.cpp options.cpp
  paged.cpp paged_cache.cpp scheduler.cpp)
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(_core PRIVATE TILEWISE_VERSION="${PROJECT_VERSION}")
target_link_libraries(_core PRIVATE tilewise::tilewise)

install(TARGETS _core LIBRARY DESTINATION tilewise COMPONENT python)
