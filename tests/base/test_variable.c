/* An environment variable is read as it was meant, or refused with its name and value. */
#include "base/variable.h"
#include "tests/support/unit.h"

#include <string.h>

static struct error err;

static void times_are_read_as_meant(UNUSED void **state)
{
    static const struct {
        const char *text;
        uint64_t milliseconds;
    } rows[] = {{"", 7},        {" ", 7},           {"30000", 30000}, {" 30000\r", 30000},
                {"30s", 30000}, {"1.5 Min", 90000}, {"250 ms", 250}};
    for (size_t i = 0; i < ARRAY_SIZE(rows); i++) {
        uint64_t milliseconds = 7;
        setenv("COLL_TEST_MS", rows[i].text, 1);
        assert_int_equal(variable_milliseconds("COLL_TEST_MS", 1, &milliseconds, &err), COLL_OK);
        assert_int_equal(milliseconds, rows[i].milliseconds);
    }
}

static void other_times_are_refused(UNUSED void **state)
{
    static const char *const texts[] = {"0",   "-1",   "30.000", "30,000", "30.000 ms",
                                        "1e4", "0x10", "off",    "30 000"};
    for (size_t i = 0; i < ARRAY_SIZE(texts); i++) {
        setenv("COLL_TEST_MS", texts[i], 1);
        assert_int_equal(variable_milliseconds("COLL_TEST_MS", 1, &(uint64_t){0}, &err),
                         COLL_ERR_INVALID);
        assert_non_null(strstr(err.text, "COLL_TEST_MS takes"));
        assert_non_null(strstr(err.text, texts[i]));
    }
}

static void the_order_is_fixed_or_any(UNUSED void **state)
{
    bool any = false;
    setenv("COLL_ORDER", "ANY ", 1);
    assert_true(!variable_order_is_any(&any, &err) && any);
    setenv("COLL_ORDER", "fixed", 1);
    assert_true(!variable_order_is_any(&any, &err) && !any);
    setenv("COLL_ORDER", "1", 1);
    assert_int_equal(variable_order_is_any(&any, &err), COLL_ERR_INVALID);
    assert_string_equal(err.text, "COLL_ORDER takes fixed or any, not \"1\"");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(times_are_read_as_meant),
        cmocka_unit_test(other_times_are_refused),
        cmocka_unit_test(the_order_is_fixed_or_any),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
