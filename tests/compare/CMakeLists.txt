add_executable(test-compare-peer lone_backend.c "${PROJECT_SOURCE_DIR}/benchmarks/peers/driver.c"
                                 "${PROJECT_SOURCE_DIR}/cli/bench/collective.c")
target_link_libraries(test-compare-peer PRIVATE colld_cli_bench collclient)
add_dependencies(test-compare-peer colld colld-run colld-bench colld_simulated_cuda)

add_test(NAME compare COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/run" "${PROJECT_BINARY_DIR}")
set_tests_properties(compare PROPERTIES LABELS e2e SKIP_RETURN_CODE 77 TIMEOUT 240)
