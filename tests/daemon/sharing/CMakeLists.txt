colld_test(sharing-quotas SOURCES test_quotas.c LIBRARIES colld_harness LABEL e2e)
colld_test(sharing-gpu SOURCES test_gpu.c LIBRARIES colld_harness colld_gpu LABEL simulated)
colld_test_simulated(sharing-gpu)
add_dependencies(test-sharing-quotas colld)
add_dependencies(test-sharing-gpu colld colld_simulated_cuda)

# Only root can be two users, so those tests are skipped apart.
add_test(NAME sharing-users COMMAND test-sharing-quotas users)
set_tests_properties(sharing-users PROPERTIES LABELS e2e SKIP_RETURN_CODE 77 TIMEOUT 600)
colld_test(sharing-neighbours SOURCES test_neighbours.c ../untrusted/raw_client.c
           LIBRARIES colld_harness LABEL e2e)
add_dependencies(test-sharing-neighbours colld)

colld_test(sharing-gpu-queue SOURCES test_gpu_queue.c LIBRARIES colld_daemon_device LABEL unit)
