/* The configuration file. Nothing that it names is opened. */
#include "daemon/config/file.h"
#include "daemon/config/setting.h"
#include "tests/fuzz/input.h"
#include "tests/support/check.h"

#include <string.h>
#include <sys/mman.h>

/* Whatever a setting has accepted, it accepts again as it is shown. */
static void settings_check(const struct config *config)
{
    for (const struct setting *setting = settings; setting->name; setting++) {
        struct config again = *config;
        struct error err;
        char text[CONFIG_TEXT_SIZE], second[CONFIG_TEXT_SIZE];
        const char *shown = setting_format(text, setting, config);
        CHECK_THAT(!setting_parse(setting, &again, shown, &err), "%s", err.text);
        CHECK(!strcmp(shown, setting_format(second, setting, &again)));
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    CLEANUP(close_fd) int file = memfd_create("colld.conf", MFD_CLOEXEC);
    CHECK(file >= 0 && write(file, bytes, size) == (ssize_t)size);
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    struct config config;
    struct error err;
    CHECK(!config_load(&config, &(struct config_source){0}, &err));
    struct problems problems = {0};
    config_read_file(&config, path, false, &problems);
    CHECK(!problems.errors || strstr(problems.first.text, path));
    settings_check(&config);
    return 0;
}
