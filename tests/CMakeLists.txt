find_package(Catch2 REQUIRED)
find_package(Python3 REQUIRED COMPONENTS Interpreter)
include(Catch)

optstate_add_schema(test_schemas SCHEMAS schema/adaptive.fbs schema/factored.fbs schema/features.fbs schema/galore.fbs
                                 schema/started.fbs)

set(OPTSTATE_RANDOM_SEED 1 CACHE STRING "Picks the differential test's schemas")
add_custom_command(
  OUTPUT random.fbs python_results.txt
  COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/schema/random_schemas.py . ${OPTSTATE_RANDOM_SEED}
  COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/schema/evolving_schemas.py . ${OPTSTATE_RANDOM_SEED}
  DEPENDS schema/random_schemas.py schema/evolving_schemas.py
  VERBATIM)
optstate_add_schema(random_schemas SCHEMAS ${CMAKE_CURRENT_BINARY_DIR}/random.fbs)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(test_support STATIC ${support_sources})
target_include_directories(test_support PUBLIC .)
target_link_libraries(test_support PUBLIC optstate_internals)
target_compile_options(test_support PUBLIC -O0)
share_torch_header(test_support)
if(Catch2_VERSION VERSION_LESS 3)
  file(CONFIGURE OUTPUT catch_main.cpp CONTENT "#define CATCH_CONFIG_MAIN\n#include <catch2/catch.hpp>\n")
  add_library(catch_main STATIC ${CMAKE_CURRENT_BINARY_DIR}/catch_main.cpp)
  target_link_libraries(catch_main PUBLIC Catch2::Catch2)
  target_compile_options(catch_main PRIVATE -O0)
  target_compile_definitions(test_support PUBLIC OPTSTATE_CATCH2_V2)
  target_link_libraries(test_support PUBLIC catch_main)
else()
  target_link_libraries(test_support PUBLIC Catch2::Catch2WithMain)
  set(discovery DISCOVERY_MODE PRE_TEST)
endif()
function(add_catch_tests program)
  catch_discover_tests(${program} ${discovery} PROPERTIES LABELS unit ENVIRONMENT OMP_NUM_THREADS=1)
endfunction()

file(GLOB unit_sources CONFIGURE_DEPENDS */*_test.cpp)
add_executable(unit_tests ${unit_sources})
target_link_libraries(unit_tests PRIVATE test_support test_schemas random_schemas third_party_schemas
                                         optstate_codegen fuzz_parsers)
target_compile_definitions(unit_tests PRIVATE OPTSTATE_SCHEMA_DIR="${PROJECT_SOURCE_DIR}/schema"
                                              OPTSTATE_RANDOM_DIR="${CMAKE_CURRENT_BINARY_DIR}"
                                              OPTSTATE_TESTS_DIR="${CMAKE_CURRENT_SOURCE_DIR}")
target_precompile_headers(unit_tests PRIVATE <torch/torch.h>)
add_catch_tests(unit_tests)

add_torch_program(interop_driver formats/driver.cpp)
target_include_directories(interop_driver PRIVATE ${PROJECT_SOURCE_DIR}/examples)
target_link_libraries(interop_driver PRIVATE third_party_schemas)

add_torch_program(script_trainer libtorch/script_trainer.cpp)

add_torch_program(whole_api compatibility/whole_api.cpp)
target_link_libraries(whole_api PRIVATE test_schemas)

add_test(NAME demo COMMAND Python3::Interpreter ${PROJECT_SOURCE_DIR}/examples/demo/demo.py
                           ${PROJECT_BINARY_DIR}/bin)

file(GLOB python_tests CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */test_*.py)
if(NOT OPTSTATE_PYTHON)
  list(FILTER python_tests EXCLUDE REGEX "^(docs|frameworks|python|storage|tiers)/")
  list(FILTER python_tests EXCLUDE REGEX "test_(accelerator|api|average|compression|dcp|diff|foreign_habits|fsdp|history|module_archive|other_formats|script_module|selecting|statistics|weights_folders|wrappers)")
  list(FILTER python_tests EXCLUDE REGEX "^sharding/test_(any_entry|app_state|parts|per_rank|pretraining)")
endif()
foreach(file IN LISTS python_tests)
  add_test(NAME ${file} COMMAND Python3::Interpreter -m pytest -q -p no:cacheprovider ${file}
           WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set_tests_properties(${file} PROPERTIES LABELS python COST 100 SKIP_RETURN_CODE 77
                       ENVIRONMENT "OPTSTATE_BUILD=${PROJECT_BINARY_DIR};PYTHONPATH=${PROJECT_BINARY_DIR}/python;OMP_NUM_THREADS=1")
endforeach()

add_subdirectory(bench)
add_subdirectory(device)
add_subdirectory(docs)
add_subdirectory(fuzz)

get_property(schema_targets GLOBAL PROPERTY OPTSTATE_SCHEMA_TARGETS)
add_custom_target(generated_headers)
add_dependencies(generated_headers optstate_headers ${schema_targets})
