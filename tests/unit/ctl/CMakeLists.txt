colld_test(config SOURCES test_config.c LIBRARIES colld_daemon_config LABEL unit)
target_compile_definitions(test-config PRIVATE SOURCE_DIR="${PROJECT_SOURCE_DIR}")

colld_test(ctl SOURCES test_ctl.c canned.c LIBRARIES colld_shell colld_proto PkgConfig::JANSSON
           LABEL e2e)
target_compile_definitions(test-ctl PRIVATE SIMULATED_DIR="${PROJECT_BINARY_DIR}/simulated")
add_dependencies(test-ctl colld colld-bench colld-ctl colld-run colld_simulated_cuda colld_simulated_hip)
