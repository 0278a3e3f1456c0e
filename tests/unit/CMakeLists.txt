add_subdirectory(core)
add_subdirectory(kernels)
add_subdirectory(net)
add_subdirectory(tools)
