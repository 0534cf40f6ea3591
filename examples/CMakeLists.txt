# torch/torch.h takes half a minute to parse, so everything that includes it shares one
# precompiled copy. None of this code does heavy work itself, so it is not optimized.
add_library(torch_header OBJECT EXCLUDE_FROM_ALL ${PROJECT_BINARY_DIR}/torch_header.cpp)
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/torch_header.cpp CONTENT "")
target_link_libraries(torch_header PUBLIC optstate)
target_compile_options(torch_header PUBLIC -O0)
target_precompile_headers(torch_header PRIVATE <torch/torch.h>)

# With a shared copy, Clang leaves the virtual functions of libtorch's templates undefined.
function(share_torch_header name)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    target_precompile_headers(${name} REUSE_FROM torch_header)
  endif()
endfunction()

function(add_torch_program name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE optstate)
  target_compile_options(${name} PRIVATE -O0)
  share_torch_header(${name})
endfunction()

add_torch_program(demo_trainer demo/trainer.cpp)
add_torch_program(continue_python continue_python.cpp)
add_torch_program(growing_trainer growing_trainer.cpp)
add_torch_program(sharded_trainer sharded_trainer.cpp)

optstate_add_schema(third_party_schemas SCHEMAS
  third_party/prodigy.fbs third_party/schedule_free.fbs)
