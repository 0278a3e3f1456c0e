add_executable(test-chaos cluster.c link_faults.c main.c pool.c rail_switch.c rank.c round.c)
target_link_libraries(test-chaos PRIVATE colld_harness m)
add_dependencies(test-chaos colld colld-ctl test-cluster-rank)

colld_shell_test(chaos test_chaos.sh)
colld_shell_test(chaos-links test_links.sh)
colld_shell_test(chaos-repairs test_repairs.sh)
colld_shell_test(stalls test_stalls.sh)
