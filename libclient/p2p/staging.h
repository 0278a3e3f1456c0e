/*
 * A kernel reaches only its own GPU's memory. Any other buffer of a call is copied whole to a
 * staging area there, before or after the kernel. An op queue has one area for calls on streams and
 * one for calls that the host drives, and its order keeps their users apart. The call's GPU is
 * current, and functions that return an int return the driver's error.
 */
#pragma once

#include "libclient/p2p/p2p.h"

/* 0 for a call that needs no staging. */
uint64_t staging_bytes(const struct call *call);

/* Makes the op queue's area hold that much, and hands it out anew. */
int staging_reserve(struct call *call, uint64_t bytes);

/* Sets the addresses that the kernel is to use, and enqueues the copies that precede it. */
int staging_copy_in(struct call *call, void *stream);
int staging_copy_out(struct call *call, void *stream);

void staging_clear(struct coll_comm *comm);
