# These two time their own code too, so they are optimized, and built only on request.
add_executable(bench_contender EXCLUDE_FROM_ALL contender.cpp)
target_link_libraries(bench_contender PRIVATE optstate)

optstate_add_schema(bench_schemas SCHEMAS rules.fbs)
add_executable(bench_typed EXCLUDE_FROM_ALL typed.cpp)
target_link_libraries(bench_typed PRIVATE bench_schemas)

add_torch_program(bench_many_ranks many_ranks.cpp)
target_link_libraries(bench_many_ranks PRIVATE optstate_internals)

add_executable(bench_limit limit.cpp)
target_link_libraries(bench_limit PRIVATE optstate_internals)

add_executable(bench_compression compression.cpp)
target_link_libraries(bench_compression PRIVATE optstate_internals)

add_custom_target(benchmarks)
add_dependencies(benchmarks bench_contender bench_typed bench_limit bench_many_ranks optstate_cli)
if(OPTSTATE_PYTHON)
  add_dependencies(benchmarks optstate_python)
endif()
