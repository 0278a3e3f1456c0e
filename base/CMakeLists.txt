add_library(colld_base STATIC fault.c mailbox.c patience.c quantity.c text.c variable.c)
target_link_libraries(colld_base PUBLIC Threads::Threads)
