add_library(colld_table STATIC table.c)
target_link_libraries(colld_table PUBLIC colld_proto)

add_library(colld_plan STATIC direct.c exchange.c executor.c movement.c node.c placement.c
                              plan.c reduction.c value.c)
target_link_libraries(colld_plan PUBLIC colld_table colld_kernels)
