/*
 * Makes a well-formed protobuf message of any type from the fuzzer's bytes, which would seldom be
 * one by themselves. It goes by the descriptors, so new fields are fuzzed as they come.
 */
#pragma once

#include "tests/fuzz/input.h"

#include <protobuf-c/protobuf-c.h>

/* The usual value of the fields of a name. A list ends with a NULL name. */
struct hint {
    const char *name;
    uint64_t number;
    const char *text;
};

/* Free it with protobuf_c_message_free_unpacked(). */
void *message_invent(const ProtobufCMessageDescriptor *type, struct input *input,
                     const struct hint *hints);
