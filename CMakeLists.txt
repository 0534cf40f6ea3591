cmake_minimum_required(VERSION 3.24)
project(optstate VERSION 0.3.0 LANGUAGES C CXX
        DESCRIPTION "Saves and restores PyTorch optimizer state by parameter name")

option(OPTSTATE_DEVELOPER "Build tests, examples and benchmarks, with warnings as errors" OFF)

option(OPTSTATE_PYTHON "Build the Python module" ${OPTSTATE_DEVELOPER})
option(OPTSTATE_EXAMPLES "Build the examples" ${OPTSTATE_DEVELOPER})
option(OPTSTATE_FETCH "Fetch missing dependencies from their makers" ON)
option(OPTSTATE_TORCH_FROM_PYTHON "Use the PyTorch that Python imports, even if a libtorch is found" OFF)
option(OPTSTATE_SELF_CONTAINED "Link the libraries in, so that an install works on other machines" OFF)
set(OPTSTATE_SANITIZE "" CACHE STRING "A value for -fsanitize, such as address,undefined")

include(cmake/BuildSettings.cmake)
include(cmake/OptstateTorch.cmake)
include(cmake/Layout.cmake)
include(cmake/Dependencies.cmake)
include(cmake/OptstateAddSchema.cmake)

# A generated header compiles only with the release that generated it.
math(EXPR release "${PROJECT_VERSION_MAJOR} * 1000000 + ${PROJECT_VERSION_MINOR} * 1000 + ${PROJECT_VERSION_PATCH}")
file(CONFIGURE OUTPUT generated/optstate/detail/release.hpp CONTENT
     "#define OPTSTATE_RELEASE ${release}\n#define OPTSTATE_RELEASE_TEXT \"${PROJECT_VERSION}\"\n")

add_subdirectory(codegen/expression)
add_subdirectory(codegen)
add_subdirectory(runtime)
include(cmake/Install.cmake)
if(OPTSTATE_PYTHON)
  add_subdirectory(runtime/python)
endif()

if(OPTSTATE_EXAMPLES OR OPTSTATE_DEVELOPER)
  add_subdirectory(examples)
endif()
if(OPTSTATE_DEVELOPER)
  enable_testing()
  add_subdirectory(tests)
endif()
