/* The fuzzer's bytes, taken from the front. Past the end they are zeros. */
#pragma once

#include "base/util.h"

struct input {
    const uint8_t *bytes;
    size_t size;
};

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

static inline uint8_t input_byte(struct input *input)
{
    if (!input->size)
        return 0;
    input->size--;
    return *input->bytes++;
}

/* Mostly the usual value; else a small one, one near a power of two, or any. */
static inline uint64_t input_number(struct input *input, uint64_t usual)
{
    uint8_t choice = input_byte(input);
    if (choice < 192)
        return usual;
    if (choice < 224)
        return choice % 16;
    if (choice < 251)
        return ((uint64_t)1 << input_byte(input) % 64) + choice % 3 - 1;
    uint64_t number = 0;
    for (int i = 0; i < 8; i++)
        number |= (uint64_t)input_byte(input) << 8 * i;
    return number;
}
