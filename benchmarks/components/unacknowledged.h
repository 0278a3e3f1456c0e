/*
 * Takes out of the net what it does only so that it can resend: the copy that it keeps of an eager
 * chunk, the DONE frame for any other, and the sender's wait for that. The linker's --wrap puts
 * this between the protocol's files, so the daemon has no such switch.
 */
#pragma once

#include <stdatomic.h>

/* Change it only while no chunk is under way. */
extern atomic_bool unacknowledged;
