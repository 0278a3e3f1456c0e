colld_test(config SOURCES test_config.c LIBRARIES colld_daemon_config LABEL unit)
target_compile_definitions(test-config PRIVATE SOURCE_DIR="${PROJECT_SOURCE_DIR}")
