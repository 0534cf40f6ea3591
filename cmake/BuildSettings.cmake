# Flags and output folders for this project's own targets.

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ${OPTSTATE_DEVELOPER})
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
include(GNUInstallDirs)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${CMAKE_INSTALL_LIBDIR})
set(CMAKE_INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR}")
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)

add_compile_options(-Wall -Wextra)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  add_compile_options(-Wno-maybe-uninitialized)  # It misfires on c10::SmallVector.
endif()
if(OPTSTATE_DEVELOPER)
  add_compile_options(-Werror)
endif()
if(OPTSTATE_SANITIZE)
  add_compile_options(-fsanitize=${OPTSTATE_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${OPTSTATE_SANITIZE})
endif()

# Parsing libtorch's headers is most of the cost, so a build that is made only once joins sources.
if(NOT DEFINED CMAKE_UNITY_BUILD AND NOT OPTSTATE_DEVELOPER)
  set(CMAKE_UNITY_BUILD ON)
endif()
set(CMAKE_UNITY_BUILD_BATCH_SIZE 16 CACHE STRING "With 0, each target is one unit: the least work, on one core")
