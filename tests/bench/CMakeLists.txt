add_torch_program(bench_contender contender.cpp)

add_executable(bench_limit limit.cpp)
target_link_libraries(bench_limit PRIVATE optstate optstate_expression)

add_custom_target(benchmarks)
add_dependencies(benchmarks bench_contender bench_limit optstate_cli)
