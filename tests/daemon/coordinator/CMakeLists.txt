colld_test(coordinator-messages SOURCES test_messages.c LIBRARIES colld_daemon_coordinator LABEL unit)
target_link_options(test-coordinator-messages PRIVATE LINKER:--wrap=control_conn_send
                    LINKER:--wrap=control_conn_send_failure LINKER:--wrap=uv_timer_start)
