/* Escaping, formatting and parsing text, and errors. */
#include "base/error.h"
#include "base/text.h"
#include "tests/support/unit.h"

static void append_cuts_at_the_end(void **state UNUSED)
{
    char text[] = "ab\0........#";
    text_append(text, 8, "%d", 12);
    assert_string_equal(text, "ab12");
    text_append(text, 8, "%s", "3456");
    assert_string_equal(text, "ab12345");
    text_append(text, 8, "more");
    assert_memory_equal(text, "ab12345\0...#", 12);
}

#define assert_ranks(expected, ...)                                                                \
    do {                                                                                           \
        const uint32_t ranks[] = {__VA_ARGS__};                                                    \
        char text[96] = "";                                                                        \
        text_append_ranks(text, sizeof text, ranks, ARRAY_SIZE(ranks));                            \
        assert_string_equal(text, expected);                                                       \
    } while (0)

static void ranks_form_runs(void **state UNUSED)
{
    assert_ranks("rank 3", 3);
    assert_ranks("ranks 0-1", 0, 1);
    assert_ranks("ranks 0-2, 5", 0, 1, 2, 5);
    assert_ranks("ranks 1, 3-4, 16383", 1, 3, 4, 16383);
}

static void long_rank_lists_are_counted(void **state UNUSED)
{
    assert_ranks("ranks 0, 2, 4, 6, 8, 10, 12, 14", 0, 2, 4, 6, 8, 10, 12, 14);
    assert_ranks("ranks 0, 2, 4, 6, 8, 10, 12, 14-15 and 3 more", 0, 2, 4, 6, 8, 10, 12, 14, 15, 17,
                 18, 20);
}

static void escape_keeps_printable_text(void **state UNUSED)
{
    static const char *const texts[] = {"", "job-1 ~", "\xc2\xa0\xc3\xa9",
                                        "\xe0\xa0\x80\xe2\x82\xac",
                                        "\xf0\x90\x80\x80\xf4\x8f\xbf\xbf"};
    char buffer[32];
    for (size_t i = 0; i < ARRAY_SIZE(texts); i++)
        assert_string_equal(text_escape(buffer, sizeof buffer, texts[i]), texts[i]);
}

static void escape_spells_out_the_rest(void **state UNUSED)
{
    static const char *const cases[][2] = {
        {"a\nz", "a\\x0az"},
        {"\x1b[2J\x1f\x7f", "\\x1b[2J\\x1f\\x7f"},
        {"\xc2\x9b", "\\xc2\\x9b"},                   /* a C1 control */
        {"\x80\xff", "\\x80\\xff"},                   /* no lead bytes */
        {"\xc0\xaf", "\\xc0\\xaf"},                   /* overlong */
        {"\xe0\x9f\xbf", "\\xe0\\x9f\\xbf"},          /* overlong */
        {"\xf0\x8f\xbf\xbf", "\\xf0\\x8f\\xbf\\xbf"}, /* overlong */
        {"\xed\xa0\x80", "\\xed\\xa0\\x80"},          /* a surrogate */
        {"\xf4\x90\x80\x80", "\\xf4\\x90\\x80\\x80"}, /* beyond Unicode */
        {"\xe2\x82", "\\xe2\\x82"},                   /* cut short */
        {"\xe2z", "\\xe2z"},
        {"\xe2\x80\xa8", "\\xe2\\x80\\xa8"}, /* a line separator */
        {"\xe2\x80\xae\xe2\x80\xac",
         "\\xe2\\x80\\xae\\xe2\\x80\\xac"}, /* right to left, and back */
        {"\xe2\x81\xa6\xe2\x81\xa9", "\\xe2\\x81\\xa6\\xe2\\x81\\xa9"}, /* an isolate */
    };
    char buffer[32];
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
        assert_string_equal(text_escape(buffer, sizeof buffer, cases[i][0]), cases[i][1]);
}

static void escape_never_cuts_a_character(void **state UNUSED)
{
    static const char whole[] = "a\xe2\x82\xac\\x0a";
    static const size_t kept[] = {0, 1, 1, 1, 4, 4, 4, 4, 8};
    for (size_t size = 1; size <= ARRAY_SIZE(kept); size++) {
        char buffer[16];
        memset(buffer, '#', sizeof buffer);
        assert_int_equal(strlen(text_escape(buffer, size, "a\xe2\x82\xac\n")), kept[size - 1]);
        assert_memory_equal(buffer, whole, kept[size - 1]);
        assert_int_equal(buffer[size], '#');
    }
}

static void numbers_reach_their_limit(void **state UNUSED)
{
    uint64_t value = 1;
    assert_true(text_to_number("0", 0, &value));
    assert_int_equal(value, 0);
    assert_true(text_to_number("010", 10, &value));
    assert_int_equal(value, 10);
    assert_true(text_to_number("18446744073709551615", UINT64_MAX, &value));
    assert_int_equal(value, UINT64_MAX);
    assert_false(text_to_number("11", 10, &value));
}

static void other_text_is_no_number(void **state UNUSED)
{
    static const char *const texts[] = {"",   "-1",   "+1",  " 1",
                                        "1 ", "0x10", "1.0", "18446744073709551616"};
    for (size_t i = 0; i < ARRAY_SIZE(texts); i++) {
        uint64_t value = 7;
        assert_false(text_to_number(texts[i], UINT64_MAX, &value));
        assert_int_equal(value, 7);
    }
}

static void error_can_quote_itself(void **state UNUSED)
{
    struct error err;
    assert_int_equal(error_set(&err, COLL_ERR_LIMIT, "rank %d", 3), COLL_ERR_LIMIT);
    error_format(&err, COLL_ERR_TIMEOUT, "join: %s is late", err.text);
    assert_int_equal(err.status, COLL_ERR_TIMEOUT);
    assert_string_equal(err.text, "join: rank 3 is late");
    error_format(&err, COLL_ERR_TIMEOUT, "%*s", 2 * ERROR_TEXT_SIZE, "");
    assert_int_equal(strlen(err.text), ERROR_TEXT_SIZE - 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(append_cuts_at_the_end),
        cmocka_unit_test(ranks_form_runs),
        cmocka_unit_test(long_rank_lists_are_counted),
        cmocka_unit_test(escape_keeps_printable_text),
        cmocka_unit_test(escape_spells_out_the_rest),
        cmocka_unit_test(escape_never_cuts_a_character),
        cmocka_unit_test(numbers_reach_their_limit),
        cmocka_unit_test(other_text_is_no_number),
        cmocka_unit_test(error_can_quote_itself),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
