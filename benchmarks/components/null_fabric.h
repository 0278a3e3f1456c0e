/*
 * A provider for finding out what the daemon's own threads can drive. It links ports within one
 * process, copies messages, and completes writes without moving a byte. It never lets a thread
 * sleep.
 */
#pragma once

/* Puts it in libfabric's place, with so many cards. */
void null_fabric_install(unsigned cards);
