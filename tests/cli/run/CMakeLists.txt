colld_test(run SOURCES test_run.c LIBRARIES colld_shell LABEL e2e)
add_dependencies(test-run colld colld-ctl colld-run colld_nccl example-allreduce)
