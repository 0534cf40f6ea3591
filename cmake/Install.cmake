include(CMakePackageConfigHelpers)

set(config_directory ${CMAKE_INSTALL_LIBDIR}/cmake/optstate)

install(TARGETS optstate optstatec EXPORT optstate-targets)
install(TARGETS optstate_cli EXPORT optstate-targets DESTINATION ${cli_directory})
install(DIRECTORY include/optstate ${PROJECT_BINARY_DIR}/generated/optstate TYPE INCLUDE
        FILES_MATCHING PATTERN "*.hpp")
# The public headers use these. A consumer has no way to find a fetched copy, nor any at all on a
# machine that has only a wheel.
foreach(name hana pfr)
  if(${name}_INCLUDE AND (${name}_SOURCE OR OPTSTATE_SELF_CONTAINED))
    install(DIRECTORY "${${name}_INCLUDE}/boost/${name}"
            DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/optstate/third_party/boost
            REGEX "/(struct_macros|define_struct|adapt_struct|adapt_adt)\\.hpp$" EXCLUDE)  # Unused, and up to 15 MB.
  endif()
endforeach()
# optstatec looks for these at ../share from its own folder.
install(FILES schema/optstate.fbs DESTINATION share/optstate/schema)
install(DIRECTORY schema/optimizers DESTINATION share/optstate/schema)
install(FILES LICENSE DESTINATION share/optstate)

install(EXPORT optstate-targets NAMESPACE optstate:: DESTINATION ${config_directory})
write_basic_package_version_file(${PROJECT_BINARY_DIR}/optstate-config-version.cmake
                                 COMPATIBILITY SameMajorVersion)
configure_package_config_file(cmake/optstate-config.cmake.in ${PROJECT_BINARY_DIR}/optstate-config.cmake
                              INSTALL_DESTINATION ${config_directory} PATH_VARS CMAKE_INSTALL_INCLUDEDIR
                              NO_SET_AND_CHECK_MACRO NO_CHECK_REQUIRED_COMPONENTS_MACRO)
install(FILES ${PROJECT_BINARY_DIR}/optstate-config.cmake
              ${PROJECT_BINARY_DIR}/optstate-config-version.cmake cmake/OptstateAddSchema.cmake
              cmake/OptstateTorch.cmake cmake/find_torch.py
        DESTINATION ${config_directory})

if(PROJECT_IS_TOP_LEVEL AND NOT SKBUILD)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME
      optstate-${PROJECT_VERSION}-torch${Torch_VERSION_MAJOR}.${Torch_VERSION_MINOR}-${CMAKE_SYSTEM_PROCESSOR})
  include(CPack)
endif()
