add_library(colld_gpu STATIC cuda.c gpu.c hip.c program.c)
target_link_libraries(colld_gpu PUBLIC colld_base colld_kernels Threads::Threads ${CMAKE_DL_LIBS})
