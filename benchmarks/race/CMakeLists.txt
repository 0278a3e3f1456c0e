add_executable(gpu-race calls.c data.c library.c main.c meeting.c product.c rank.c replacement.c
               spin.c timing.c)
target_link_libraries(gpu-race PRIVATE colld_cli_bench_method colld_gpu)
