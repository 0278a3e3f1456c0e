add_library(colld_plan STATIC direct.c executor.c movement.c node.c placement.c plan.c
                              reduction.c value.c)
target_link_libraries(colld_plan PUBLIC colld_proto colld_kernels)
