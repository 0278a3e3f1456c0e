add_executable(gpu-race calls.c data.c library.c main.c meeting.c product.c rank.c replacement.c
               spin.c timing.c)
target_link_libraries(gpu-race PRIVATE colld_cli_bench_method colld_gpu)

# For colld-report, beside the library that it races.
set_target_properties(gpu-race PROPERTIES INSTALL_RPATH "$ORIGIN/..")
install(TARGETS gpu-race DESTINATION "${CMAKE_INSTALL_LIBDIR}/colld")
