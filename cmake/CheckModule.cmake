# cmake -DMODULE=file -DKERNEL_LIST=header -P CheckModule.cmake
#
# Fails unless the GPU module has an entry point for each kernel in the header. A compiler that
# ignores the kernel attribute succeeds, and writes plain functions.
file(STRINGS "${KERNEL_LIST}" lines REGEX "(^ +X\\(|KERNEL \")colld_")
string(REGEX MATCHALL "colld_[a-z0-9_]+" kernels "${lines}")
if(NOT kernels)
  message(FATAL_ERROR "${KERNEL_LIST} lists no kernels")
endif()

# PTX declares an entry; an amdgcn code object has a descriptor named NAME.kd.
file(STRINGS "${MODULE}" entries REGEX "colld_")
foreach(kernel IN LISTS kernels)
  if(NOT entries MATCHES "\\.entry ${kernel}\\(|${kernel}\\.kd")
    message(FATAL_ERROR "${MODULE} lacks the kernel ${kernel}")
  endif()
endforeach()
