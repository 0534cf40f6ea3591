find_library(OPTSTATE_TORCH_PYTHON torch_python HINTS ${TORCH_INSTALL_PREFIX}/lib
             NO_CMAKE_PATH NO_CMAKE_ENVIRONMENT_PATH REQUIRED)
# It must be the pybind11 that PyTorch was built with. A wheel brings its own.
find_path(OPTSTATE_PYBIND11_INCLUDE_DIR pybind11/pybind11.h HINTS ${TORCH_INCLUDE_DIRS}
          NO_CMAKE_PATH NO_CMAKE_ENVIRONMENT_PATH REQUIRED)

file(GLOB python_sources CONFIGURE_DEPENDS binding/*.cpp)
Python3_add_library(optstate_python MODULE WITH_SOABI ${python_sources})
set(package ${PROJECT_BINARY_DIR}/python/optstate)
set_target_properties(optstate_python PROPERTIES
  OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package}/${torch_build} UNITY_BUILD ON)
target_include_directories(optstate_python SYSTEM PRIVATE ${OPTSTATE_PYBIND11_INCLUDE_DIR})
target_link_libraries(optstate_python PRIVATE optstate_internals ${OPTSTATE_TORCH_PYTHON})
file(CONFIGURE OUTPUT exports.map CONTENT "{ global: PyInit__core; local: *; };\n")
target_link_options(optstate_python PRIVATE LINKER:--version-script,${CMAKE_CURRENT_BINARY_DIR}/exports.map)
# pybind11 2 shares types, such as c10d's store, only between modules that name one compiler.
file(STRINGS ${OPTSTATE_TORCH_PYTHON} torch_internals LIMIT_COUNT 1 REGEX "^__pybind11_internals_v")
if(torch_internals MATCHES "_cxxabi[0-9]+")
  target_compile_definitions(optstate_python PRIVATE PYBIND11_BUILD_ABI="${CMAKE_MATCH_0}"
                             PYBIND11_COMPILER_TYPE="_gcc")
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # pybind11's types are hidden, and ours hold them.
  target_compile_options(optstate_python PRIVATE -Wno-attributes)
endif()

configure_file(optstate/_build_info.py ${package}/_build_info.py @ONLY)
file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/optstate
     optstate/*.py optstate/*.pyi optstate/py.typed)
list(REMOVE_ITEM modules _build_info.py)
foreach(module IN LISTS modules)
  configure_file(optstate/${module} ${package}/${module} COPYONLY)
endforeach()
configure_file(_optstate_builds.py ${package}/.. COPYONLY)

if(SKBUILD)
  install(TARGETS optstate_python DESTINATION ${torch_build})
  install(FILES _optstate_builds.py _optstate_commands.py DESTINATION ..)
  install(DIRECTORY ${package}/ DESTINATION . FILES_MATCHING PATTERN "*.py*" PATTERN "py.typed"
          PATTERN "__pycache__" EXCLUDE PATTERN "lib" EXCLUDE)
endif()
