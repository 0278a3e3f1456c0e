#include "tests/plan/term.h"

struct term term_of_input(uint32_t rank, uint32_t block, coll_dtype dtype)
{
    uint64_t name = hash_mix(hash_mix(1, rank), block);
    return (struct term){name, name, name, 0, (uint32_t)dtype_size(dtype)};
}

static uint64_t formula_hash(const struct formula *formula)
{
    uint64_t fields[] = {formula->dtype, formula->op, formula->divisor, formula->width,
                         formula->saturate};
    uint64_t hash = 2;
    for (size_t i = 0; i < ARRAY_SIZE(fields); i++)
        hash = hash_mix(hash, fields[i]);
    return hash;
}

struct term term_reduce(const struct term *inputs, uint32_t count, const struct formula *formula)
{
    /* Widening changes no value. */
    if (count == 1 && !formula->factors && !formula->divisor && formula->width >= inputs[0].width) {
        struct term same = inputs[0];
        same.position = same.position / same.width * formula->width;
        same.width = formula->width;
        return same;
    }
    struct term result = {.arithmetic = formula_hash(formula),
                          .position = inputs[0].position / inputs[0].width * formula->width,
                          .width = formula->width};
    for (uint32_t i = 0; i < count; i++) {
        result.operands += inputs[i].operands;
        result.order = count == 1 ? inputs[i].order : hash_mix(result.order, inputs[i].order);
        result.arithmetic = hash_mix(result.arithmetic, inputs[i].arithmetic);
        if (formula->factors)
            result.arithmetic = hash_mix(result.arithmetic, formula->factors[i]);
    }
    return result;
}
