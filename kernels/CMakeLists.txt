include(Kernels)

colld_layer(kernels/arithmetic)
colld_layer(kernels USES base kernels/arithmetic)
colld_layer(kernels/gpu USES kernels/arithmetic EXCLUDE kernels.c)
colld_layer(kernels/direct USES kernels/gpu proto EXCLUDE kernel.c)
colld_layer(kernels/experts USES kernels/gpu EXCLUDE gpu.c)
colld_layer(kernels/launch USES kernels kernels/direct kernels/experts)

set(variants "")
set(variant_definitions "")
foreach(variant IN LISTS COLLD_CPU_VARIANTS)
  add_library(colld_kernels_${variant} STATIC cpu/experts.c cpu/variant.c)
  # Tracking variables through this much inlining would take longer than compiling it.
  target_compile_options(colld_kernels_${variant} PRIVATE ${kernel_host_flags} -g1
                         ${cpu_flags_${variant}} -DVARIANT_FUNCTION=reduce_with_${variant}
                         -DEXPERTS_FUNCTION=experts_with_${variant})
  list(APPEND variants colld_kernels_${variant})
  list(APPEND variant_definitions HAVE_VARIANT_${variant})
endforeach()
# libm has <fenv.h>, where float_mode.h needs it.
colld_layer(kernels/cpu USES kernels kernels/experts LINKS ${variants} m
            EXCLUDE experts.c variant.c)
target_compile_definitions(colld_kernels_cpu PRIVATE ${variant_definitions})
target_compile_options(colld_kernels_cpu PRIVATE -O3)

file(GLOB headers CONFIGURE_DEPENDS arithmetic/*.h gpu/*.h direct/*.h ../proto/kernel_log.h
     ../proto/net_queue.h ../proto/collective/step.h)
file(GLOB experts_headers CONFIGURE_DEPENDS experts/*.h)
colld_add_gpu_modules(launch/images.c HEADERS ${headers} EXPERTS_HEADERS ${experts_headers})
