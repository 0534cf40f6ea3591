# The library has this part too, for load_schema().
file(GLOB frontend_sources CONFIGURE_DEPENDS frontend/*.cpp model/*.cpp)
add_library(optstate_frontend STATIC ${frontend_sources})
target_link_libraries(optstate_frontend PUBLIC optstate_expression optstate_fmt PRIVATE optstate_flatbuffers)
set_target_properties(optstate_frontend PROPERTIES POSITION_INDEPENDENT_CODE ON)

file(GLOB codegen_sources CONFIGURE_DEPENDS compat/*.cpp emit/*.cpp)
add_library(optstate_codegen STATIC ${codegen_sources})
target_link_libraries(optstate_codegen PUBLIC optstate_frontend)
target_include_directories(optstate_codegen PRIVATE ${PROJECT_BINARY_DIR}/generated)

add_executable(optstatec main.cpp)
add_executable(optstate::optstatec ALIAS optstatec)
target_link_libraries(optstatec PRIVATE optstate_codegen optstate_cli11)
target_compile_definitions(optstatec PRIVATE OPTSTATE_VERSION="${PROJECT_VERSION}")

# The generator runs for milliseconds, so optimizing it would only slow the build.
set(OPTSTATE_GENERATOR_OPTIMIZATION -O0 CACHE STRING "A release uses -Os, since each of its builds has a copy")
foreach(target optstate_frontend optstate_codegen optstatec)
  target_compile_options(${target} PRIVATE ${OPTSTATE_GENERATOR_OPTIMIZATION})
endforeach()

# It finds the prelude relative to itself, as it does in an install.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/share/optstate)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/schema ${PROJECT_BINARY_DIR}/share/optstate/schema SYMBOLIC)
