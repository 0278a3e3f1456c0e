add_library(colld_harness STATIC buffer.c check.c contents.c daemon.c expect.c job.c process.c
                                 recipe.c results.c suite.c sweep.c team.c trial.c)
target_link_libraries(colld_harness PUBLIC collclient colld_proto colld_reference
                                           PkgConfig::JANSSON Threads::Threads)
if(COLLD_SANITIZE)
  target_compile_definitions(colld_harness PUBLIC COLLD_SANITIZED)
endif()
