colld_layer(base LINKS Threads::Threads)
