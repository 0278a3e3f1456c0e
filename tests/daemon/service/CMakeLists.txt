add_executable(test-service-rank rank.c)
target_link_libraries(test-service-rank PRIVATE collclient colld_base)
add_dependencies(test-service-rank colld colld-ctl test-cluster-rank)

add_executable(test-service-failures failures.c)
target_link_libraries(test-service-failures PRIVATE collclient)

# test_systemd.sh is run by scripts/check-packages.
foreach(name drain history observe)
  colld_shell_test(service-${name} test_${name}.sh)
  set_tests_properties(service-${name} PROPERTIES ENVIRONMENT "HAS_HTTP=${MICROHTTPD_FOUND}")
endforeach()

colld_test(service-watchdog SOURCES test_watchdog.c LABEL e2e)
target_compile_definitions(test-service-watchdog PRIVATE COLLD_PATH="$<TARGET_FILE:colld>")
add_dependencies(test-service-watchdog colld)
