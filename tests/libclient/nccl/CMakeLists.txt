colld_test(nccl SOURCES fixture.c main.c test_communicators.c test_grow.c test_operations.c
           LIBRARIES colld_harness colld_nccl LABEL e2e)
colld_test(nccl-gpu SOURCES fixture.c test_gpu.c LIBRARIES colld_harness colld_nccl colld_gpu
           LABEL gpu)
colld_test(nccl-lanes SOURCES fixture.c test_lanes.c LIBRARIES colld_harness colld_nccl colld_gpu
           LABEL gpu)
add_dependencies(test-nccl colld)
add_dependencies(test-nccl-lanes colld colld_simulated_cuda)
add_dependencies(test-nccl-gpu colld colld_simulated_cuda)

foreach(gpus 1 2)
  add_test(NAME nccl-simulated-${gpus} COMMAND test-nccl-gpu)
  set_tests_properties(nccl-simulated-${gpus} PROPERTIES LABELS simulated TIMEOUT 600)
  colld_test_simulated(nccl-simulated-${gpus} SIMULATED_GPUS=${gpus})
endforeach()

add_test(NAME nccl-simulated-lanes COMMAND test-nccl-lanes)
set_tests_properties(nccl-simulated-lanes PROPERTIES LABELS simulated TIMEOUT 600)
colld_test_simulated(nccl-simulated-lanes SIMULATED_GPUS=3 SIMULATED_MEMORY_MIB=96)

# It runs no kernel, so unlike the stand-in's other tests it needs none to be built.
colld_test(nccl-amd SOURCES fixture.c test_amd.c LIBRARIES colld_harness colld_rccl colld_gpu
           LABEL simulated)
add_dependencies(test-nccl-amd colld colld_simulated_cuda colld_simulated_hip)
colld_test_simulated(nccl-amd "COLL_HIP_LIBRARY=$<TARGET_FILE:colld_simulated_hip>")

find_path(COLLD_NCCL_HEADERS nccl.h HINTS "${COLLD_CUDA_HEADERS}" PATHS ENV NCCL_HOME
          PATH_SUFFIXES include)
if(COLLD_NCCL_HEADERS AND COLLD_CUDA_HEADERS)
  file(STRINGS "${COLLD_NCCL_HEADERS}/nccl.h" right_release REGEX "^#define NCCL_MINOR (28|29|30)$")
endif()
if(right_release)
  add_executable(nccl-our-facts facts.c)
  add_executable(nccl-nvidia-facts facts.c)
  target_compile_definitions(nccl-nvidia-facts PRIVATE WITH_NVIDIA_HEADER)
  string(REGEX MATCH "[0-9]+$" minor "${right_release}")
  target_compile_definitions(nccl-our-facts PRIVATE HEADER_MINOR=${minor})
  target_include_directories(nccl-nvidia-facts SYSTEM PRIVATE "${COLLD_NCCL_HEADERS}"
                             "${COLLD_CUDA_HEADERS}")
  add_test(NAME nccl-declarations
           COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/compare-abi" $<TARGET_FILE:nccl-our-facts>
                   $<TARGET_FILE:nccl-nvidia-facts> $<TARGET_FILE:colld_nccl>
                   "${COLLD_NCCL_HEADERS}")
  set_tests_properties(nccl-declarations PROPERTIES LABELS unit)
else()
  colld_test_skipped(nccl-declarations unit "no nccl.h of NCCL 2.28 to 2.30 was found")
endif()
