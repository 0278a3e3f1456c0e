add_subdirectory(race)

# colld-report is installed as a small copy of this tree: its Python code, and the sources of the
# peers' driver, which it compiles with the user's MPI.
function(colld_report_script path programs sources)
  file(RELATIVE_PATH tree "${programs}" "${sources}")
  configure_file(colld-report.in "${path}" @ONLY FILE_PERMISSIONS OWNER_READ OWNER_WRITE
                 OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
endfunction()

file(REAL_PATH "${PROJECT_BINARY_DIR}" built)
file(REAL_PATH "${PROJECT_SOURCE_DIR}" sources)
colld_report_script("${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/colld-report" "${built}/bin" "${sources}")
colld_report_script(colld-report "${CMAKE_INSTALL_FULL_BINDIR}"
                    "${CMAKE_INSTALL_FULL_DATADIR}/colld/report")
install(PROGRAMS "${CMAKE_CURRENT_BINARY_DIR}/colld-report" TYPE BIN)

set(tree "${CMAKE_INSTALL_DATADIR}/colld/report")
install(PROGRAMS report DESTINATION "${tree}/benchmarks")
install(DIRECTORY comparison DESTINATION "${tree}/benchmarks" PATTERN __pycache__ EXCLUDE)
install(FILES peers/backend.h peers/driver.c peers/mpi.c DESTINATION "${tree}/benchmarks/peers")
install(FILES ../base/program.c ../base/program.h ../base/text.c ../base/text.h ../base/util.h
        DESTINATION "${tree}/base")
install(DIRECTORY ../cli/bench/method DESTINATION "${tree}/cli/bench")
install(FILES ../include/collclient.h DESTINATION "${tree}/include")
