#include "daemon/net/random.h"

#include <sys/random.h>

bool random_refill(struct random *random)
{
    random->left = ARRAY_SIZE(random->values);
    return getrandom(random->values, sizeof(random->values), 0) == sizeof(random->values);
}

uint64_t random_take(struct random *random, size_t bytes)
{
    if (random->left == 0)
        random_refill(random);
    uint64_t value = random->values[--random->left];
    return bytes < sizeof(value) ? value & (((uint64_t)1 << 8 * bytes) - 1) : value;
}
