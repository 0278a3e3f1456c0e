# cmake -DMODULE=file -DKERNEL_LIST=header -P BoundKernels.cmake
#
# Tells the assembler how many blocks of each kernel must fit on a processor. Kernels that wait for
# each other rely on that, and clang has no attribute for it in C.
file(READ "${KERNEL_LIST}" header)
string(REGEX MATCH "DIRECT_THREADS ([0-9]+)\n#define DIRECT_BLOCKS_PER_PROCESSOR ([0-9]+)" found
             "${header}")
if(NOT found)
  message(FATAL_ERROR "${KERNEL_LIST} gives no bounds")
endif()
set(bounds ".maxntid ${CMAKE_MATCH_1}, 1, 1\n.minnctapersm ${CMAKE_MATCH_2}")
file(READ "${MODULE}" text)
string(REGEX REPLACE "(\\.entry colld_[^)]*\\))" "\\1\n${bounds}" text "${text}")
file(WRITE "${MODULE}" "${text}")
