# Stand-ins for AMD's HIP runtime. A program uses one with COLL_HIP_LIBRARY=<its path>.
add_library(colld_simulated_hip MODULE runtime.c)
target_link_libraries(colld_simulated_hip PRIVATE colld_base colld_kernels_cpu colld_kernels_launch ${CMAKE_DL_LIBS})
set_target_properties(colld_simulated_hip PROPERTIES OUTPUT_NAME simulated-hip
                      LIBRARY_OUTPUT_DIRECTORY "${COLLD_SIMULATED_DIRECTORY}")

# The one for a real NVIDIA GPU goes through HIP's NVIDIA platform.
find_library(COLLD_CUDA_RUNTIME libcudart_static.a HINTS "${COLLD_CUDA_HEADERS}/.."
             PATH_SUFFIXES lib64 lib)
if(COLLD_CUDA_RUNTIME AND EXISTS "${COLLD_CUDA_HEADERS}/crt/host_defines.h"
   AND EXISTS "${COLLD_HIP_HEADERS}/hip/nvidia_detail")
  add_library(colld_standin_hip MODULE nvidia_platform.c runtime.c)
  target_include_directories(colld_standin_hip SYSTEM PRIVATE "${COLLD_CUDA_HEADERS}"
                             "${COLLD_HIP_HEADERS}")
  target_compile_options(colld_standin_hip PRIVATE -fms-extensions)
  # The simulated driver only lends its name and symbols: the real one is found at run time.
  target_link_libraries(colld_standin_hip PRIVATE colld_base colld_kernels_cpu colld_kernels_launch colld_simulated_cuda
                        "${COLLD_CUDA_RUNTIME}" Threads::Threads rt ${CMAKE_DL_LIBS})
  target_link_options(colld_standin_hip PRIVATE LINKER:--exclude-libs,ALL)
  set_target_properties(colld_standin_hip PROPERTIES OUTPUT_NAME standin-hip SKIP_BUILD_RPATH ON)
endif()

function(colld_test_on_hip name command library label)
  if(NOT "ptx" IN_LIST COLLD_GPU_ARCHITECTURES OR NOT "gfx942" IN_LIST COLLD_GPU_ARCHITECTURES)
    colld_test_skipped(${name} ${label} "the HIP stand-in needs the ptx and gfx942 kernels")
  elseif(NOT TARGET ${library})
    colld_test_skipped(${name} ${label} "the HIP stand-in needs the CUDA toolkit and HIP headers")
  else()
    list(POP_FRONT command program)
    add_dependencies(${program} ${library})
    add_test(NAME ${name} COMMAND ${program} ${command})
    set(environment "COLL_HIP_LIBRARY=$<TARGET_FILE:${library}>" ${ARGN})
    set_tests_properties(${name} PROPERTIES LABELS ${label} TIMEOUT 600 ENVIRONMENT "${environment}")
  endif()
endfunction()

# These register a test program once more, on a stand-in. Further arguments are NAME=value.
function(colld_test_on_standin name program)
  colld_test_on_hip(${name} ${program} colld_standin_hip gpu ${ARGN})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
endfunction()

function(colld_test_on_simulated_hip name command)
  colld_test_on_hip(${name} "${command}" colld_simulated_hip simulated)
  colld_test_simulated(${name} ${ARGN})
endfunction()
