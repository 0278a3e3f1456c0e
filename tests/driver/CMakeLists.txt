# The simulated driver. A program uses it with LD_LIBRARY_PATH=<build>/simulated.
set(COLLD_SIMULATED_DIRECTORY "${PROJECT_BINARY_DIR}/simulated" CACHE INTERNAL "")
add_library(colld_simulated_cuda SHARED capture.c context.c device.c event.c graph.c ipc.c memory.c
                                        module.c node.c region.c script.c stream.c virtual.c work.c)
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

function(colld_test_skipped name label reason)
  add_test(NAME ${name} COMMAND sh -c "echo 'skipped: ${reason}'; exit 77")
  set_tests_properties(${name} PROPERTIES LABELS ${label} SKIP_RETURN_CODE 77)
endfunction()

find_path(COLLD_CUDA_HEADERS cuda.h PATHS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES include)
find_path(COLLD_HIP_HEADERS hip/hip_runtime_api.h PATHS ENV ROCM_PATH /opt/rocm PATH_SUFFIXES include)
add_subdirectory(hip)

# The same programs on a real GPU and on the simulator.
foreach(name driver driver-program)
  string(REPLACE "driver-" "" source ${name})
  colld_test(${name} SOURCES test_${source}.c fixture.c LIBRARIES colld_gpu colld_reference LABEL gpu)
  add_dependencies(test-${name} colld_simulated_cuda)
  add_test(NAME ${name}-simulated COMMAND test-${name})
  set_tests_properties(${name}-simulated PROPERTIES LABELS unit TIMEOUT 240)
  colld_test_simulated(${name}-simulated SIMULATED_GPUS=2)
  colld_test_on_standin(${name}-hip test-${name})
  foreach(release 502 603 701)
    colld_test_on_simulated_hip(${name}-simulated-hip-${release} test-${name} SIMULATED_GPUS=2
                                SIMULATED_HIP_VERSION=${release})
  endforeach()
endforeach()

colld_test(simulator SOURCES test_simulator.c fixture.c LIBRARIES colld_gpu LABEL unit)
colld_test(selftest SOURCES test_selftest.c LIBRARIES colld_shell colld_kernels_cpu colld_kernels_launch PkgConfig::JANSSON
           LABEL simulated)
add_dependencies(test-selftest colld-ctl)
foreach(name simulator selftest)
  colld_test_simulated(${name})
  add_dependencies(test-${name} colld_simulated_cuda colld_simulated_hip)
  target_compile_definitions(test-${name} PRIVATE
                             "SIMULATED_HIP=\"$<TARGET_FILE:colld_simulated_hip>\"")
endforeach()

# check_<vendor>.c compares our declarations with the vendor's header, where that is installed.
function(colld_check_declarations vendor include_directory missing)
  set(name ${vendor}-declarations)
  if(include_directory)
    add_executable(test-${name} check_${vendor}.c)
    target_include_directories(test-${name} SYSTEM PRIVATE "${include_directory}")
    add_test(NAME ${name} COMMAND test-${name})
    set_tests_properties(${name} PROPERTIES LABELS unit)
  else()
    colld_test_skipped(${name} unit "${missing}")
  endif()
endfunction()

set(cuda_headers "")
if(COLLD_CUDA_HEADERS)
  file(STRINGS "${COLLD_CUDA_HEADERS}/cuda.h" newest_function REGEX "CUDAAPI cuFuncLoad\\(")
  if(newest_function)
    set(cuda_headers "${COLLD_CUDA_HEADERS}")
  endif()
endif()
colld_check_declarations(cuda "${cuda_headers}" "no cuda.h of CUDA 12.4 or later was found")

colld_check_declarations(hip "${COLLD_HIP_HEADERS}" "no HIP headers were found (libamdhip64-dev)")
colld_test(hip-runtime SOURCES test_hip_runtime.c LIBRARIES colld_gpu LABEL unit)
