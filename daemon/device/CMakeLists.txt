add_library(colld_device STATIC account.c chores.c gpu.c host.c region.c scratch.c)
target_link_libraries(colld_device PUBLIC colld_plan colld_gpu)
