include(CMakePackageConfigHelpers)

set(config_directory ${CMAKE_INSTALL_LIBDIR}/cmake/optstate)

install(TARGETS optstate optstatec optstate_cli EXPORT optstate-targets)
install(DIRECTORY include/optstate ${PROJECT_BINARY_DIR}/generated/optstate TYPE INCLUDE
        FILES_MATCHING PATTERN "*.hpp")
# optstatec looks for these at ../share from its own folder.
install(FILES schema/optstate.fbs DESTINATION share/optstate/schema)
install(DIRECTORY schema/optimizers DESTINATION share/optstate/schema)
install(FILES LICENSE DESTINATION share/optstate)

install(EXPORT optstate-targets NAMESPACE optstate:: DESTINATION ${config_directory})
write_basic_package_version_file(${PROJECT_BINARY_DIR}/optstate-config-version.cmake
                                 COMPATIBILITY SameMajorVersion)
configure_file(cmake/optstate-config.cmake.in ${PROJECT_BINARY_DIR}/optstate-config.cmake @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/optstate-config.cmake
              ${PROJECT_BINARY_DIR}/optstate-config-version.cmake cmake/OptstateAddSchema.cmake
              cmake/TorchFromPython.cmake
        DESTINATION ${config_directory})

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME
      optstate-${PROJECT_VERSION}-torch${Torch_VERSION_MAJOR}.${Torch_VERSION_MINOR}-${CMAKE_SYSTEM_PROCESSOR})
  include(CPack)
endif()
