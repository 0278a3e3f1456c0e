foreach(name backoff mailbox text util variable)
  colld_test(${name} SOURCES test_${name}.c LABEL unit)
endforeach()
target_link_options(test-backoff PRIVATE LINKER:--wrap=sched_yield,--wrap=getrusage,--wrap=cpu_quota_throttlings)
