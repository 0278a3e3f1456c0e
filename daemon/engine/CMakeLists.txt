add_library(colld_engine STATIC agreement.c call.c departure.c engine.c intake.c operation.c
                                release.c roster.c run.c team.c track.c)
target_link_libraries(colld_engine PUBLIC colld_device colld_net)
