set(generated ${PROJECT_BINARY_DIR}/generated)

file(GLOB shipped_schemas CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/schema/optimizers/*.fbs)
list(FILTER shipped_schemas EXCLUDE REGEX "/common\\.fbs$")
_optstate_generate(shipped_headers ${generated}/optstate/schemas "${shipped_schemas}" "")

set(manifest_schema ${PROJECT_SOURCE_DIR}/schema/format/manifest.fbs)
set(manifest_header ${generated}/private/manifest_generated.h)
add_custom_command(
  OUTPUT ${manifest_header}
  COMMAND ${flatc} --cpp --scoped-enums -o ${generated}/private ${manifest_schema}
  DEPENDS ${manifest_schema}
  VERBATIM)
add_custom_target(optstate_headers DEPENDS ${shipped_headers} ${manifest_header})

file(GLOB_RECURSE sources CONFIGURE_DEPENDS
     state/*.cpp schema/*.cpp storage/*.cpp device/*.cpp formats/*.cpp sharding/*.cpp
     pipeline/*.cpp libtorch/*.cpp cli/*.cpp)
# The program and the Python module both run the commands, so the library has them.
list(FILTER sources EXCLUDE REGEX "/cli/main\\.cpp$")
add_library(optstate SHARED ${sources})
add_library(optstate::optstate ALIAS optstate)
add_dependencies(optstate optstate_headers)
# One unity file for each folder, so that a new source rebuilds only its neighbours.
if(CMAKE_UNITY_BUILD_BATCH_SIZE)
  set_target_properties(optstate PROPERTIES UNITY_BUILD_MODE GROUP)
endif()
foreach(source IN LISTS sources)
  cmake_path(GET source PARENT_PATH folder)
  cmake_path(GET folder FILENAME group)
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
endforeach()
if(NOT SKBUILD)  # A wheel would hold each link as a copy.
  set_target_properties(optstate PROPERTIES VERSION ${PROJECT_VERSION}
                        SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
endif()

target_compile_features(optstate PUBLIC cxx_std_20)
target_include_directories(optstate
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<BUILD_INTERFACE:${generated}>
         $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
  PRIVATE .)
target_include_directories(optstate SYSTEM PRIVATE ${generated}/private)
foreach(directory IN LISTS pfr_INCLUDE hana_INCLUDE)
  target_include_directories(optstate SYSTEM PUBLIC "$<BUILD_INTERFACE:${directory}>")
endforeach()
target_link_libraries(optstate
  PUBLIC torch
  PRIVATE optstate_frontend optstate_flatbuffers optstate_json optstate_libdeflate optstate_xxhash
          optstate_zlib optstate_zstd optstate_cli11 optstate_indicators Iconv::Iconv
          Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(optstate PRIVATE LINKER:--exclude-libs,ALL
                                     LINKER:--version-script,${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(optstate PROPERTIES LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
# It registers a handler with on_exit(), so it must stay loaded.
target_link_options(optstate PRIVATE LINKER:-z,nodelete)
# Otherwise a program built with -O0 would lend the library its slow copies of inline functions.
target_compile_options(optstate PRIVATE -fno-semantic-interposition)
target_link_options(optstate PRIVATE LINKER:-Bsymbolic-functions)
target_precompile_headers(optstate PRIVATE
  <ATen/core/Tensor.h> <torch/optim/optimizer.h> <algorithm> <filesystem> <map> <mutex> <thread>)

# load_schema() finds the prelude from the library's own place, as optstatec does.
file(RELATIVE_PATH prefix_from_library /prefix/${CMAKE_INSTALL_LIBDIR} /prefix)
set_source_files_properties(schema/load_schema.cpp PROPERTIES COMPILE_DEFINITIONS
                            OPTSTATE_PREFIX_FROM_LIBRARY="${prefix_from_library}" SKIP_PRECOMPILE_HEADERS ON)

if(indicators_INCLUDE)
  set_source_files_properties(state/progress_bar.cpp PROPERTIES COMPILE_DEFINITIONS OPTSTATE_HAS_INDICATORS
                              SKIP_PRECOMPILE_HEADERS ON)
endif()

# It includes the generated headers without the rest of the API, which no other source may see.
set_source_files_properties(schema/registry.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# NDEBUG changes the layout of at::RecordFunction, and libtorch is released with it.
set_source_files_properties(device/journal.cpp device/write_barrier.cpp PROPERTIES COMPILE_DEFINITIONS NDEBUG
                            SKIP_PRECOMPILE_HEADERS ON SKIP_UNITY_BUILD_INCLUSION ON)

# XXH3 is three times as fast with AVX2, which checksum.cpp picks at run time.
set_source_files_properties(storage/checksum.cpp storage/checksum_avx2.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON
                            SKIP_UNITY_BUILD_INCLUSION ON)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set_source_files_properties(storage/checksum_avx2.cpp PROPERTIES COMPILE_OPTIONS -mavx2)
endif()

# For the front ends and tests, which also use the runtime's own headers.
add_library(optstate_internals INTERFACE)
target_include_directories(optstate_internals INTERFACE .)
target_link_libraries(optstate_internals INTERFACE optstate optstate_expression)

add_executable(optstate_cli cli/main.cpp)
set_target_properties(optstate_cli PROPERTIES OUTPUT_NAME optstate EXPORT_NAME cli)
target_link_libraries(optstate_cli PRIVATE optstate_internals)
target_compile_options(optstate_cli PRIVATE -O0)
