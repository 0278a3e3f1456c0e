colld_test(sharing-quotas SOURCES quotas.c LIBRARIES colld_harness LABEL e2e)
add_dependencies(test-sharing-quotas colld)

# Only root can be two users, so those tests are skipped apart.
add_test(NAME sharing-users COMMAND test-sharing-quotas users)
set_tests_properties(sharing-users PROPERTIES LABELS e2e SKIP_RETURN_CODE 77 TIMEOUT 240)

add_executable(sharing-benchmark benchmark.c)
target_link_libraries(sharing-benchmark PRIVATE colld_harness)
add_dependencies(sharing-benchmark colld)
