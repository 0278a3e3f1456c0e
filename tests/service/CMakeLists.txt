add_executable(test-service-rank rank.c)
target_link_libraries(test-service-rank PRIVATE collclient colld_base)
add_dependencies(test-service-rank colld colld-ctl test-cluster-rank)

# `systemd` beside these is run by scripts/check-packages.
foreach(name drain observe)
  add_test(NAME service-${name}
           COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/${name}" "${PROJECT_BINARY_DIR}")
  set_tests_properties(service-${name} PROPERTIES LABELS e2e SKIP_RETURN_CODE 77 TIMEOUT 240
                       ENVIRONMENT "HAS_HTTP=${MICROHTTPD_FOUND}")
endforeach()

colld_test(service-watchdog SOURCES test_watchdog.c LABEL e2e)
target_compile_definitions(test-service-watchdog PRIVATE COLLD_PATH="$<TARGET_FILE:colld>")
add_dependencies(test-service-watchdog colld)
