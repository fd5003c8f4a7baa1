# What find_package(tilewise) finds. Wheels take only the component `python`, from bindings/.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/tilewise)
set(version_file ${PROJECT_BINARY_DIR}/tilewise-config-version.cmake)
write_basic_package_version_file(${version_file} COMPATIBILITY SameMinorVersion)

install(TARGETS tilewise EXPORT tilewise-targets
  COMPONENT cpp INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/tilewise TYPE INCLUDE COMPONENT cpp)
install(EXPORT tilewise-targets NAMESPACE tilewise:: DESTINATION ${package_folder} COMPONENT cpp)
install(FILES cmake/tilewise-config.cmake ${version_file}
  DESTINATION ${package_folder} COMPONENT cpp)
