foreach(name allreduce elastic)
  add_executable(example-${name} ${name}.c)
  target_link_libraries(example-${name} PRIVATE collclient)
endforeach()
