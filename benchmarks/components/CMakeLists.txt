# These are built with the tests, whose support code some of them use.
add_executable(kernel-speed kernel_speed.c)
target_link_libraries(kernel-speed PRIVATE colld_kernels_cpu colld_kernels_launch colld_reference)

add_executable(net-speed net_speed.c null_fabric.c unacknowledged.c)
target_link_libraries(net-speed PRIVATE colld_daemon_net_protocol)
foreach(name resend_copies_first resend_retain transmit_queue transmit_flush)
  target_link_options(net-speed PRIVATE LINKER:--wrap=${name})
endforeach()

add_executable(plan-costs plan_costs.c)
target_link_libraries(plan-costs PRIVATE colld_cost m)

add_executable(sharing-benchmark sharing.c)
target_link_libraries(sharing-benchmark PRIVATE colld_harness)
add_dependencies(sharing-benchmark colld)

add_executable(proxy-floor proxy_floor.c)
target_link_libraries(proxy-floor PRIVATE colld_cli_bench_method colld_kernels_cpu colld_base)

add_executable(copy-floor copy_floor.c)
target_link_libraries(copy-floor PRIVATE colld_cli_bench_method colld_kernels_cpu colld_base)
