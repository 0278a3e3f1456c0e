add_library(colld_kernels_emulated STATIC emulated_direct.c emulated_experts.c emulated_kernels.c)
target_compile_options(colld_kernels_emulated PRIVATE -O2 -g1 -fno-fast-math -ffp-contract=off)
if(COLLD_SANITIZE MATCHES "address")
  # As for the CPU variants, but alignment stays checked: a GPU would fault.
  target_compile_options(colld_kernels_emulated PRIVATE -O1 -fno-sanitize-address-use-after-scope
                         -fno-sanitize=null,object-size,pointer-overflow)
endif()
target_link_libraries(colld_kernels_emulated PRIVATE m Threads::Threads)

# The simulated driver. A program uses it with LD_LIBRARY_PATH=<build>/simulated.
set(COLLD_SIMULATED_DIRECTORY "${PROJECT_BINARY_DIR}/simulated" CACHE INTERNAL "")
add_library(colld_simulated_cuda SHARED capture.c context.c device.c direct.c event.c graph.c
                                        ipc.c memory.c module.c node.c region.c stream.c virtual.c
                                        work.c)
target_link_libraries(colld_simulated_cuda PRIVATE colld_base colld_kernels_emulated)
target_link_options(colld_simulated_cuda PRIVATE LINKER:-Bsymbolic,-z,nodelete)
set_target_properties(colld_simulated_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                      LIBRARY_OUTPUT_DIRECTORY "${COLLD_SIMULATED_DIRECTORY}")

# Runs a test on the simulator, on a machine of its own. Further arguments are NAME=value.
function(colld_test_simulated name)
  set(environment "LD_LIBRARY_PATH=${COLLD_SIMULATED_DIRECTORY}" "SIMULATED_MACHINE=${name}"
                  ${ARGN})
  set_property(TEST ${name} APPEND PROPERTY ENVIRONMENT ${environment})
  set_property(TEST ${name} APPEND PROPERTY ENVIRONMENT_MODIFICATION CUDA_VISIBLE_DEVICES=unset:)
endfunction()

find_path(COLLD_CUDA_HEADERS cuda.h PATHS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES include)
find_path(COLLD_HIP_HEADERS hip/hip_runtime_api.h PATHS ENV ROCM_PATH /opt/rocm PATH_SUFFIXES include)
add_subdirectory(hip)

# This kernel orders its accesses with fences and through other processes, and ThreadSanitizer sees
# neither.
if(COLLD_SANITIZE MATCHES "thread")
  set_property(SOURCE emulated_direct.c APPEND PROPERTY COMPILE_OPTIONS -fno-sanitize=thread)
endif()
