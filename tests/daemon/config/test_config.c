/* The configuration file as people save it, and the cluster key. */
#include "base/text.h"
#include "daemon/config/setting.h"

#include <fcntl.h>
#include <setjmp.h>
#include <string.h>
#include <sys/stat.h>
#include <syslog.h>

#include <cmocka.h>

#define VERSION_1 SOURCE_DIR "/tests/daemon/config/version-1/"

static char folder[] = "/tmp/colld-config.XXXXXX";
static struct config config;
static struct error err;

static void file_write(const char *name, const char *bytes, size_t size)
{
    CLEANUP(close_fd) int fd = open(name, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    assert_int_equal(write(fd, bytes, size), size);
}

static char reported[8 * KIB];

static void report(UNUSED int priority, const char *text)
{
    text_append(reported, sizeof reported, "%s\n", text);
}

static coll_status load_file(const char *path)
{
    reported[0] = '\0';
    return config_load(&config, &(struct config_source){.file = path, .report = report}, &err);
}

static void load(const char *text)
{
    file_write("a.conf", text, strlen(text));
    if (load_file("a.conf"))
        fail_msg("%s, in:\n%s", err.text, text);
}

static void assert_said(const char *part)
{
    if (!strstr(err.text, part))
        fail_msg("\"%s\" is not in \"%s\"", part, err.text);
}

static void assert_refused(const char *text, const char *part)
{
    file_write("a.conf", text, strlen(text));
    if (!load_file("a.conf"))
        fail_msg("accepted:\n%s", text);
    assert_said(part);
}

static void every_spelling_gives_the_same_values(UNUSED void **state)
{
    static const char *const files[] = {
        "[colld]\nmemory_limit = 1536M\nlog_level = notice\nsocket = /a b/c#d\n",
        "\xef\xbb\xbf[colld]\r\nmemory_limit=1.5G\r\nlog_level=notice\r\nsocket=/a b/c#d",
        "\xef\xbb\xbf# mine\n[ COLLD ]\nMemory-Limit = 1.5 gib\nLOG LEVEL = Notice\n"
        "Socket = \"/a b/c#d\"\n",
        "memory_limit = 1536 MiB # it's enough\n\n\t log_level\t= 'notice'; why not\n"
        "    socket = '/a b/c#d'  # \"x\"\n\n",
        "; old\nmemory_limit: 1610612736\nlog_level:\u00a0notice  \nsocket: /a b/c#d ;\n",
    };
    for (size_t i = 0; i < ARRAY_SIZE(files); i++) {
        load(files[i]);
        assert_int_equal(config.memory_limit, 1610612736);
        assert_int_equal(config.log_level, LOG_NOTICE);
        assert_string_equal(config.socket, "/a b/c#d");
    }
    load("provider = tcp;ofi_rxm\npeer_timeout = 2.5s\nconnect_timeout = 2 Minutes\nlisten = NONE");
    assert_string_equal(config.provider, "tcp;ofi_rxm");
    assert_int_equal(config.peer_timeout, 2500);
    assert_int_equal(config.connect_timeout, 120000);
    assert_string_equal(config.listen, "");
}

static void mistakes_are_named_with_file_and_line(UNUSED void **state)
{
    static const char *const cases[][2] = {
        {"\n\npeer_timout = 1s",
         "a.conf:3: unknown setting \"peer_timout\"; the nearest is \"peer_t"},
        {"key = x", "the nearest is \"key_file\""},
        {"listen_address = x", "the nearest is \"listen\""},
        {"# one\npeer_timeout = 5", "a.conf:2: peer_timeout takes a time"},
        {"peer_timeout = 1ms", "from 100 ms"},
        {"memory_limit = 1,5G", "not \"1,5G\""},
        {"memory_limit = -1G", "memory_limit takes"},
        {"memory_limit = 1e3M", "memory_limit takes"},
        {"memory_limit = 99999999999T", "memory_limit takes"},
        {"log_level = loud", "error, warning, notice or info"},
        {"listen = a:65536", "listen takes"},
        {"listen = a:1 b:2", "listen takes"},
        {"socket =", "socket takes"},
        {"socket = \"/a", "closing quote"},
        {"socket = /a\nSocket = /b", "a.conf:2: socket is already set on line 1"},
        {"socket = /a\njust words\nbad = 1", "a.conf:2: expected \"name = value\""},
        {"[colld\nsocket = /a", "a.conf:1: expected"},
        {"[net]\nsocket = /a", "unknown section [net]"},
        {"# old\rsocket = /a\r", "not CR"},
        {"listen = 192.0.2.1", "without a cluster key only loopback"},
        {"listen = *:1", "without a cluster key only loopback"},
        {"peers = a, b", "`man colld.conf` lists them"},
        {"[colld] socket = /a", "expected \"name = value\""},
        {"user_connections = 4.096", "no thousands separator"},
        {"user_connections = 4.000", "no thousands separator"},
        {"user_connections = 4,096", "no thousands separator"},
        {"user_connections = 4.5", "a whole number"},
        {"large_reduce = 32.768", "no thousands separator"},
        {"large_reduce = 1.5", "large_reduce takes"},
        {"memory_limit = 4.096 MB", "no thousands separator"},
        {"memory_limit = 101%", "memory_limit takes"},
        {"peer_timeout = 120.000 ms", "no thousands separator"},
        {"user_gpu_memory = none", "unlimited"},
        {"socket = off", "put ./ before it"},
        {"socket = ~/colld.sock", "expands no ~"},
        {"socket = /a;", "the path alone"},
        {"socket == /a", "one = only"},
        {"admin_socket = yes", "put ./ before it"},
        {"socket = /a\nadmin_socket = /a", "different paths"},
        {"node_name = $HOSTNAME", "expands no"},
        {"node_name = none", "every node has a name"},
        {"listen = 7457", "a port needs its host"},
        {"listen = on", "listen takes"},
        {"listen = 127.0.0.010", "listen takes"},
        {"listen = 10.1:7457", "listen takes"},
        {"listen = 127.0.0.*", "listen takes"},
        {"listen = 127.0.0.1:9\nmetrics_listen = *:9", "different ports"},
        {"peer_ports = 0", "peer_ports takes"},
        {"peer_ports = 7000-65536", "peer_ports takes"},
        {"peer_ports = 7001-7000", "peer_ports takes"},
        {"peer_ports = 7.000", "peer_ports takes"},
        {"peer_ports = node1:7000", "peer_ports takes"},
        {"advertise = none", "advertise takes"},
        {"advertise = 0.0.0.0", "wildcard"},
        {"provider = none", "provider takes"},
        {"interfaces = all", "auto, by itself"},
        {"interfaces = ,", "interfaces takes"},
        {"interfaces = eth0;eth1", "put commas between"},
        {"interfaces = ^ eth0", "needs a name"},
        {"interfaces = eth0, 10.0.0.256", "\"10.0.0.256\" is no address"},
        {"interfaces = 10.0.0.0/33", "no address or subnet"},
        {"interfaces = 0.0.0.0", "wildcard"},
        {"interfaces = ib[0-3", "closing ]"},
        {"interfaces = ^*", "excludes every interface"},
        {"interfaces = eth0, ^eth*", "excludes every interface"},
    };
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
        assert_refused(cases[i][0], cases[i][1]);
    char line[1024];
    snprintf(line, sizeof line, "#%0400d\nkey_file = /%0400d", 0, 0);
    assert_refused(line, "a.conf:2: key_file takes");
    assert_said("it may have 255 bytes");
    file_write("a.conf", "\xff\xfes\0o\0", 6);
    assert_true(load_file("a.conf"));
    assert_said("not UTF-8");
    assert_true(load_file("missing.conf"));
    assert_said("cannot read missing.conf: No such file");
    assert_true(load_file("."));
    assert_said("not a regular file");
}

static char *printed(void)
{
    char *text = NULL;
    FILE *stream = open_memstream(&text, &(size_t){0});
    config_print(&config, stream);
    fclose(stream);
    return text;
}

static void plain_meanings_are_taken(UNUSED void **state)
{
    static const char *const cases[][2] = {
        {"admin_socket = Off", "admin_socket = none"},
        {"admin_socket = ./off", "admin_socket = ./off"},
        {"listen = off", "listen = none"},
        {"metrics_listen = false", "metrics_listen = none"},
        {"metrics_listen = :9100", "metrics_listen = *:9100"},
        {"key_file = no", "key_file = none"},
        {"tuning_file = disabled", "tuning_file = none"},
        {"node_name = \u201ca b\u201d", "node_name = a b"},
        {"log_level = warn", "log_level = warning"},
        {"memory_limit = 64Gi", "memory_limit = 64 GiB"},
        {"memory_limit = .5G", "memory_limit = 512 MiB"},
        {"memory_limit = unlimited", "memory_limit = none"},
        {"user_host_memory = none", "user_host_memory = unlimited"},
        {"user_regions = unlimited", "user_regions = unlimited"},
        {"peer_timeout = 10 secs", "peer_timeout = 10 s"},
        {"large_post = off", "large_post = never"},
        {"interfaces = \"eth0\", \"eth1\"", "interfaces = eth0, eth1"},
        {"interfaces = 'eth0', eth1", "interfaces = eth0, eth1"},
        {"interfaces = [\"eth0\", \"eth1\"]", "interfaces = eth0, eth1"},
        {"interfaces = [ab]0, ib[01]", "interfaces = [ab]0, ib[01]"},
        {"interfaces = 10.1.0.0/16, ib*, ^ib?", "interfaces = 10.1.0.0/16, ib*, ^ib?"},
    };
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        char line[128];
        load(cases[i][0]);
        CLEANUP(free_pointer) char *text = printed();
        snprintf(line, sizeof line, "\n%s\n", cases[i][1]);
        if (!strstr(text, line) || *reported)
            fail_msg("%s gave:\n%s%s", cases[i][0], reported, text);
    }
    load("memory_limit = 50%");
    uint64_t half = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE) / 2;
    assert_in_range(config.memory_limit, half - MIB, half);
    load("memory_limit = 1.500 MB");
    assert_non_null(
        strstr(reported, "warning: a.conf:1: memory_limit = 1.500 MB is read as 1536 KiB"));
}

static void hundreds_of_interfaces_fit_on_a_line(UNUSED void **state)
{
    char line[16 * KIB] = "interfaces = ";
    size_t start = strlen(line);
    for (int i = 0; i < 1000; i++)
        text_append(line, sizeof line, "%senp%ds0f0np0", i ? ", " : "", i);
    load(line);
    assert_string_equal(config.interfaces, line + start);
    CLEANUP(free_pointer) char *text = printed();
    assert_non_null(strstr(text, line));
}

static void every_error_is_reported(UNUSED void **state)
{
    static const char tuned[] = "large_post = 32.768\nlarge_reduce = big\n";
    static const char *const parts[] = {"a.conf:1: listen",    "a.conf:2: expected",
                                        "a.conf:5: log_level", "cluster key nowhere",
                                        "tuned:1: large_post", "tuned:2: large_reduce"};
    file_write("tuned", tuned, strlen(tuned));
    assert_refused("listen = 7457\nwords\nkey_file = nowhere\ntuning_file = tuned\nlog_level = 3",
                   parts[0]);
    unlink("tuned");
    const char *line = reported;
    for (size_t i = 0; i < ARRAY_SIZE(parts); i++, line = strchr(line, '\n') + 1)
        assert_in_range(strstr(line, parts[i]), line, strchr(line, '\n'));
    assert_string_equal(line, "");
}

static void what_is_printed_reads_back_the_same(UNUSED void **state)
{
    load("memory_limit = 1.5G\npeer_timeout = 1500ms\nnode_name = \"a #1\"\nlisten = [::1]:5");
    CLEANUP(free_pointer) char *first = printed();
    assert_non_null(strstr(first, "memory_limit = 1536 MiB\n"));
    load(first);
    CLEANUP(free_pointer) char *second = printed();
    assert_string_equal(first, second);
    assert_string_equal(config.node_name, "a #1");
}

static char *file_read(const char *path)
{
    char *text = calloc(1, 64 * KIB);
    CLEANUP(close_fd) int fd = open(path, O_RDONLY | O_CLOEXEC);
    assert_true(read(fd, text, 64 * KIB - 1) > 0);
    return text;
}

/* Settings that came later may be in force too. */
static void the_files_of_version_1_keep_their_meaning(UNUSED void **state)
{
    CLEANUP(free_pointer) char *key = file_read(VERSION_1 "cluster.key");
    CLEANUP(free_pointer) char *tuning = file_read(VERSION_1 "tuning.conf");
    CLEANUP(free_pointer) char *expected = file_read(VERSION_1 "in-force");
    file_write("cluster.key", key, strlen(key));
    file_write("tuning.conf", tuning, strlen(tuning));
    coll_status status = load_file(VERSION_1 "colld.conf");
    unlink("cluster.key");
    unlink("tuning.conf");
    if (status)
        fail_msg("%s", reported);
    char text[4 * KIB] = "\n", line[CONFIG_TEXT_SIZE];
    CLEANUP(free_pointer) char *all = printed();
    text_append(text, sizeof text, "%s", all);
    for (char *rest = expected; *rest;) {
        snprintf(line, sizeof line, "\n%s\n", strsep(&rest, "\n"));
        if (!strstr(text, line))
            fail_msg("%sis not in force, but:%s", line, text);
    }
}

static void the_sample_and_the_manual_give_every_default(UNUSED void **state)
{
    CLEANUP(free_pointer) char *sample = file_read(SOURCE_DIR "/daemon/config/colld.conf");
    CLEANUP(free_pointer) char *manual = file_read(SOURCE_DIR "/docs/configuration.md");
    for (const struct setting *setting = settings; setting->name; setting++) {
        char line[256];
        snprintf(line, sizeof line, "\n#%s = %s\n", setting->name, setting->fallback);
        if (!strstr(sample, line))
            fail_msg("the sample lacks %s", line);
        snprintf(line, sizeof line, "| `%s` | `%s` | %s |", setting->name, setting->fallback,
                 setting->reloads ? "yes" : "no");
        if (!strstr(manual, line))
            fail_msg("the manual lacks %s", line);
    }
    load(sample);
}

static void the_tuning_file_fills_what_the_settings_leave(UNUSED void **state)
{
    static const char tuned[] = "large_reduce = 1M\nlarge_post = never\nlarge_output = auto\n";
    file_write("tuned", tuned, strlen(tuned));
    load("large_reduce = 3K\ntuning_file = tuned");
    assert_int_equal(config.tuning.from[SWITCH_LARGE_REDUCE], 3 * KIB);
    assert_int_equal(config.tuning.from[SWITCH_LARGE_POST], SWITCH_NEVER);
    assert_int_equal(config.tuning.from[SWITCH_LARGE_OUTPUT], 8 * MIB);
    static const char other[] = "\nlisten = *:1";
    file_write("tuned", other, strlen(other));
    assert_refused("tuning_file = tuned", "tuned:2: listen is no switch point");
    unlink("tuned");
    assert_refused("tuning_file = tuned", "cannot read tuned: No such file");
}

static void a_key_must_be_whole_and_private(UNUSED void **state)
{
    assert_int_equal(cluster_key_create("key", &err), COLL_OK);
    assert_true(cluster_key_create("key", &err));
    assert_said("never replaced");
    load("key_file = key");
    assert_true(config.key.present);
    assert_string_equal(config.listen, "*:7457");

    static const mode_t open_modes[] = {0604, 0602, 0620};
    for (size_t i = 0; i < ARRAY_SIZE(open_modes); i++) {
        chmod("key", open_modes[i]);
        assert_refused("key_file = key", "other users can read or change it");
    }
    chmod("key", 0600);
    static const char known[] = " AQIDBAUGBwgJCgsMDQ4PEBESExQVFhcYGRobHB0eHyA=\r\n\n";
    file_write("key", known, strlen(known));
    load("key_file = key");
    for (int i = 0; i < CLUSTER_KEY_BYTES; i++)
        assert_int_equal(config.key.bytes[i], i + 1);
    for (size_t length = 0; length < 44; length++) {
        file_write("key", known, length);
        assert_refused("key_file = key", "does not hold a key");
    }
    assert_refused("key_file = nowhere", "cluster key nowhere: No such file");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_spelling_gives_the_same_values),
        cmocka_unit_test(mistakes_are_named_with_file_and_line),
        cmocka_unit_test(plain_meanings_are_taken),
        cmocka_unit_test(hundreds_of_interfaces_fit_on_a_line),
        cmocka_unit_test(every_error_is_reported),
        cmocka_unit_test(the_files_of_version_1_keep_their_meaning),
        cmocka_unit_test(what_is_printed_reads_back_the_same),
        cmocka_unit_test(the_sample_and_the_manual_give_every_default),
        cmocka_unit_test(the_tuning_file_fills_what_the_settings_leave),
        cmocka_unit_test(a_key_must_be_whole_and_private),
    };
    if (!mkdtemp(folder) || chdir(folder))
        return EXIT_FAILURE;
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    unlink("a.conf");
    unlink("key");
    return rmdir(folder) || failed;
}
