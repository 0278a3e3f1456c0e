add_executable(example-allreduce allreduce.c)
target_link_libraries(example-allreduce PRIVATE collclient)
