colld_layer(gpu USES base kernels/launch LINKS ${CMAKE_DL_LIBS})
