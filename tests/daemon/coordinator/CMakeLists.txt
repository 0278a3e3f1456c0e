colld_test(coordinator-messages SOURCES test_messages.c LIBRARIES colld_daemon_coordinator LABEL unit)
target_link_options(test-coordinator-messages PRIVATE LINKER:--wrap=framed_socket_send
                    LINKER:--wrap=cipher_encrypt LINKER:--wrap=heartbeats_wake
                    LINKER:--wrap=uv_timer_start)
colld_test(coordinator-spares SOURCES test_spares.c LIBRARIES colld_daemon_coordinator LABEL unit)
