colld_test(gpu LABEL gpu LIBRARIES colld_harness colld_gpu
           SOURCES device.c graph.c main.c memory.c test_collectives.c test_crowds.c test_experts.c
                   test_faults.c test_graphs.c test_kernel_waits.c test_kernels.c test_memory.c test_overlap.c
                   test_queues.c test_reattach.c test_repair.c test_small_remote.c test_streams.c
                   test_zero_copy.c)
add_dependencies(test-gpu colld colld-ctl colld_simulated_cuda)

# These depend only on the lane. shared-gpu runs them in the daemon's, and mixed-vendors in kernels.
set(same_anywhere
    -experts-faults -experts-flush -experts-late -experts-narrow -experts-on-host -experts-traffic
    -arithmetic/ -copies- -daemon-stalls -imports- -flush- -free-waits -frozen-daemon -group-meets-single
    -host-rank/ -is-dropped -kernels-buried -kernels-crowd -kernels-group-reuses -kernels-leave -kernels-request
    -kernels-threads -kernels-waiting -known-results -many-graphs -more-calls -narrow-partials -queue- -released-stream
    -repair-held -repair-other -repair-spare -same-bits -timeout-starts)
# These are left to the topologies with CUDA's kernels on inboxes in GPU memory.
set(same_kernels -experts-graph -experts-replay
                 -inputs-in-place -kernels-beside -kernels-gpu-pools -kernels-small -kernels-zero-copy -order-of-issue
                 -results-are-whole)

# The same program on a simulated machine, where a skip is a failure. The first runs every layout,
# and the others share them out. Only some have the gpu-direct lane.
function(colld_gpu_topology name filters)
  add_test(NAME simulated-${name} COMMAND test-gpu ${filters})
  set_tests_properties(simulated-${name} PROPERTIES LABELS simulated TIMEOUT 600)
  colld_test_simulated(simulated-${name} ${ARGN})
endfunction()

colld_gpu_topology(shared-gpu "-kernels-;-queue-")
colld_gpu_topology(mps "${same_anywhere}" SIMULATED_MPS=1 COLLD_TEST_LAYOUT=1)
colld_gpu_topology(peer-access "${same_anywhere}"
                   SIMULATED_GPUS=8 COLLD_TEST_ROTATE_GPUS=8 COLLD_TEST_LAYOUT=3)
colld_gpu_topology(no-peer-access "${same_anywhere};${same_kernels}"
                   SIMULATED_GPUS=8 SIMULATED_PEER_ACCESS=0 COLLD_TEST_LAYOUT=2)
colld_gpu_topology(closed-gpu "${same_anywhere};-kernels-;-experts-graph;-experts-replay"
                   COLLD_TEST_DAEMON_ENV=SIMULATED_REFUSE_CONTEXT=1 COLLD_TEST_LAYOUT=5)
colld_gpu_topology(crowds kernels-crowd SIMULATED_MPS=1)
set_property(TEST simulated-mps simulated-peer-access simulated-no-peer-access simulated-closed-gpu
                  simulated-crowds
             APPEND PROPERTY LABELS topologies)
colld_gpu_topology(gpu-pools "kernels-gpu-pools;two-graphs/aabc" SIMULATED_GPUS=4 COLLD_TEST_TRUSTED=1
                   COLLD_TEST_GPU_POOLS=1
                   "COLLD_TEST_DAEMON_ENV=LD_LIBRARY_PATH=${COLLD_SIMULATED_DIRECTORY}:${PROJECT_BINARY_DIR}/strict")
colld_gpu_topology(one-queue "queue-;group-meets-single;groups/" CUDA_DEVICE_MAX_CONNECTIONS=1)
colld_gpu_topology(two-queues "queue-;copies-;group-meets-single" SIMULATED_MPS=1
                   CUDA_DEVICE_MAX_CONNECTIONS=2)
colld_gpu_topology(closed-gpu-queues "queue-group-meets-any-order/aa;copies-"
                   COLLD_TEST_DAEMON_ENV=SIMULATED_REFUSE_CONTEXT=1)
colld_gpu_topology(small-gpu "queue-group-needs-room;queue-graphs-share-room" SIMULATED_MEMORY_MIB=64)
colld_gpu_topology(shallow-queues queue-long-send SIMULATED_QUEUE_DEPTH=160)
colld_gpu_topology(mapping-waits experts-late SIMULATED_MPS=1 SIMULATED_MAPPING_WAITS=1)
colld_gpu_topology(lone-gpus "free-waits-for-the-daemon;zero-copy-between-gpus" SIMULATED_GPUS=2
                   SIMULATED_PEER_ACCESS=0 COLLD_TEST_ROTATE_GPUS=2 COLLD_TEST_VISIBLE_GPUS=1)
colld_gpu_topology(stale-imports kernels-small/aaa$ SIMULATED_STALE_IMPORTS=1)
# Short, for ThreadSanitizer.
colld_gpu_topology(gpu-threads "kernels-threads;kernels-registered/aa$;freed-beside" SIMULATED_GPUS=2)

# Through the HIP back end, and with CUDA and HIP ranks in turn.
colld_test_on_standin(gpu-hip test-gpu COLLD_TEST_HIP_EVERY=1)
colld_test_on_standin(gpu-mixed-vendors test-gpu COLLD_TEST_HIP_EVERY=2)
colld_test_on_simulated_hip(simulated-hip "test-gpu;${same_anywhere};${same_kernels};-are-poisoned"
                            COLLD_TEST_HIP_EVERY=1 SIMULATED_GPUS=2 COLLD_TEST_LAYOUT=1)
colld_test_on_simulated_hip(simulated-mixed-vendors "test-gpu;-queue-;-kernels-crowd;-imports-"
                            COLLD_TEST_HIP_EVERY=2 COLLD_TEST_LAYOUT=1)
set_property(TEST simulated-mixed-vendors APPEND PROPERTY LABELS topologies)
