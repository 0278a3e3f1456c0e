# pip installs only this component: the wheel's own copy of the library. See pyproject.toml.
install(FILES $<TARGET_FILE:collclient> DESTINATION colld RENAME libcollclient.so.1
        COMPONENT python EXCLUDE_FROM_ALL)
