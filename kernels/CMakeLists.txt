include(Kernels)

add_library(colld_kernels STATIC cpu.c images.c launch.c)

foreach(variant IN LISTS COLLD_CPU_VARIANTS)
  add_library(colld_kernels_${variant} OBJECT cpu_variant.c)
  # Tracking variables through this much inlining would take longer than compiling it.
  target_compile_options(colld_kernels_${variant} PRIVATE ${kernel_host_flags} -g1
                         ${cpu_flags_${variant}} -DVARIANT_FUNCTION=reduce_with_${variant})
  target_sources(colld_kernels PRIVATE $<TARGET_OBJECTS:colld_kernels_${variant}>)
  target_compile_definitions(colld_kernels PRIVATE HAVE_VARIANT_${variant})
endforeach()
target_compile_options(colld_kernels PRIVATE -O3)
if(COLLD_CPU_VARIANTS STREQUAL "portable")
  target_link_libraries(colld_kernels PRIVATE m) # for <fenv.h>, where float_mode.h needs it
endif()

colld_add_gpu_modules(images.c HEADERS arithmetic.h convert.h float16.h fold.h gpu_block.h gpu_flag.h
                      gpu_job.h gpu_kernel.h gpu_memory.h gpu_move.h gpu_reduce.h recipe.h vector.h)
