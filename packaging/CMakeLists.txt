foreach(program colld colld-bench colld-ctl colld-report colld-run)
  install(FILES completion.bash DESTINATION "${CMAKE_INSTALL_DATADIR}/bash-completion/completions"
          RENAME ${program})
endforeach()

install(DIRECTORY monitoring DESTINATION "${CMAKE_INSTALL_DATADIR}/colld")

# The man pages are made from --help, so that the two cannot disagree.
find_program(HELP2MAN help2man)
if(CMAKE_CROSSCOMPILING OR COLLD_SANITIZE)
  colld_summarize(man "out: not made in a cross or sanitized build")
elseif(NOT HELP2MAN)
  colld_summarize(man "out: install help2man")
else()
  colld_summarize(man "in")
  set(sample "${PROJECT_SOURCE_DIR}/daemon/config/colld.conf")
  add_custom_command(
    OUTPUT man/man5/colld.conf.5
    COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/make-man" "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}" "${sample}" man
    DEPENDS make-man "${sample}" colld colld-bench colld-ctl colld-run
    VERBATIM)
  add_custom_target(man ALL DEPENDS man/man5/colld.conf.5)
  install(DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/man/" DESTINATION "${CMAKE_INSTALL_MANDIR}")
endif()
