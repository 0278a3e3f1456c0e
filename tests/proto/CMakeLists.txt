foreach(name collective frame request shm)
  colld_test(${name} SOURCES test_${name}.c LIBRARIES colld_proto LABEL unit)
endforeach()
colld_test(rpc SOURCES test_rpc.c fake_daemon.c LIBRARIES colld_proto LABEL unit)
