colld_test(gpu LABEL gpu LIBRARIES colld_harness colld_gpu
           SOURCES device.c graph.c main.c memory.c test_collectives.c test_faults.c test_graphs.c
                   test_kernels.c test_memory.c test_overlap.c test_streams.c)
add_dependencies(test-gpu colld colld_simulated_cuda)

# The same program on a simulated machine, where a skip is a failure. The first runs every layout,
# and the others share them out. Only some have the gpu-direct lane.
function(colld_gpu_topology name)
  if(name MATCHES "^(shared-gpu|closed-gpu)$")
    set(filter -kernels-)
  endif()
  add_test(NAME simulated-${name} COMMAND test-gpu ${filter})
  set_tests_properties(simulated-${name} PROPERTIES LABELS simulated TIMEOUT 240)
  colld_test_simulated(simulated-${name} ${ARGN})
endfunction()

colld_gpu_topology(shared-gpu)
colld_gpu_topology(mps SIMULATED_MPS=1 COLLD_TEST_LAYOUT=1)
colld_gpu_topology(peer-access SIMULATED_GPUS=8 COLLD_TEST_ROTATE_GPUS=8 COLLD_TEST_LAYOUT=3)
colld_gpu_topology(no-peer-access SIMULATED_GPUS=8 SIMULATED_PEER_ACCESS=0 COLLD_TEST_LAYOUT=2)
colld_gpu_topology(closed-gpu COLLD_TEST_DAEMON_ENV=SIMULATED_REFUSE_CONTEXT=1 COLLD_TEST_LAYOUT=5)

# Through the HIP back end, and with CUDA and HIP ranks in turn.
colld_test_on_standin(gpu-hip test-gpu COLLD_TEST_HIP_EVERY=1)
colld_test_on_standin(gpu-mixed-vendors test-gpu COLLD_TEST_HIP_EVERY=2)
colld_test_on_simulated_hip(simulated-hip test-gpu COLLD_TEST_HIP_EVERY=1 SIMULATED_GPUS=2 COLLD_TEST_LAYOUT=1)
colld_test_on_simulated_hip(simulated-mixed-vendors test-gpu COLLD_TEST_HIP_EVERY=2 COLLD_TEST_LAYOUT=1)
