set(ranks ../../libclient/gpu)
colld_test(daemon-gpus LABEL simulated LIBRARIES colld_harness colld_gpu
           SOURCES main.c test_contexts.c test_watching.c ${ranks}/device.c ${ranks}/graph.c
                   ${ranks}/memory.c)
colld_test_simulated(daemon-gpus SIMULATED_GPUS=8)
add_dependencies(test-daemon-gpus colld colld-ctl colld_simulated_cuda)

colld_test(kernel-spans SOURCES test_kernel_spans.c LIBRARIES colld_daemon_telemetry LABEL unit)
