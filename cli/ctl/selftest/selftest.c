#include "cli/ctl/selftest/selftest.h"

#include "base/text.h"
#include "cli/ctl/selftest/arithmetic.h"
#include "cli/ctl/selftest/gpu.h"
#include "kernels/cpu/cpu.h"

#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#define DEFAULT_SECONDS 60

enum { OPTION_GPUS, OPTION_TIMEOUT };

static const char *const vendor_names[GPU_VENDOR_COUNT] = {[GPU_CUDA] = "cuda", [GPU_HIP] = "hip"};

/* Shared with the children. */
struct selftest {
    uint64_t seconds;
    enum gpu_vendor vendor;
    int device;
    struct gpu_inventory inventory;
    struct check_outcome outcomes[SELFTEST_GPU_CHECKS];
};

/* Gives up soon, since a process that is stuck in a driver may never end. */
static void descendants_reap(void)
{
    for (uint64_t end = clock_now() + 5 * SECOND;
         waitpid(-1, NULL, WNOHANG) >= 0 && clock_now() < end;)
        usleep(1000);
}

/* Runs the work in a child. Returns whether that exited with 0 in time; if not, err says why. */
static bool child_run(void (*work)(struct selftest *), struct selftest *test, struct error *err)
{
    fflush(stdout);
    pid_t child = fork();
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        dup2(STDERR_FILENO, STDOUT_FILENO); /* What a driver prints must not spoil the report. */
        work(test);
        _exit(EXIT_SUCCESS);
    }
    int status = 0;
    pid_t ended = child < 0 ? -1 : 0;
    for (uint64_t end = clock_now() + test->seconds * SECOND; !ended && clock_now() < end;
         usleep(1000))
        ended = waitpid(child, &status, WNOHANG);
    if (ended < 0) {
        error_format(err, COLL_ERR_DEVICE, "cannot run a process: %s", strerror(errno));
    } else if (!ended) {
        kill(child, SIGKILL);
        error_format(err, COLL_ERR_TIMEOUT, "no answer in %ju s", (uintmax_t)test->seconds);
    } else if (WIFSIGNALED(status)) {
        error_format(err, COLL_ERR_DEVICE, "the process died: %s", strsignal(WTERMSIG(status)));
    } else if (status) {
        error_format(err, COLL_ERR_DEVICE, "the process exited with %d", WEXITSTATUS(status));
    }
    descendants_reap();
    return ended > 0 && !status;
}

static json_t *text_pack(const char *text)
{
    char escaped[4 * ERROR_TEXT_SIZE];
    return json_string(text_escape(escaped, sizeof escaped, text));
}

static void device_add_check(json_t *device, const char *check, const struct check_outcome *outcome)
{
    static const char *const words[] = {"not run", "passed", "skipped", "failed"};
    bool explained = outcome->result == CHECK_SKIPPED || outcome->result == CHECK_FAILED;
    json_array_append_new(json_object_get(device, "checks"),
                          json_pack("{s:s, s:s, s:o*}", "name", check, "result",
                                    words[outcome->result], "reason",
                                    explained ? text_pack(outcome->reason.text) : NULL));
    if (outcome->result == CHECK_FAILED)
        json_object_set_new(device, "passed", json_false());
}

static coll_status variant_run(void *variant, const struct reduce_job *job, UNUSED char *arena,
                               UNUSED size_t bytes, UNUSED struct error *err)
{
    cpu_variant_reduce(variant, job);
    return COLL_OK;
}

static json_t *host_test(void)
{
    json_t *host = json_pack("{s:s, s:s, s:b, s:[]}", "backend", "host", "architecture",
                             reduce_cpu_name(), "passed", true, "checks");
    /* The last variant is the portable one, which the others are compared with. */
    for (unsigned i = 0; cpu_variant_at(i + 1); i++) {
        const struct cpu_variant *variant = cpu_variant_at(i);
        struct check_outcome outcome = {CHECK_SKIPPED, {.text = "this CPU lacks it"}};
        if (variant->is_supported())
            outcome.result = selftest_arithmetic(variant_run, (void *)variant, &outcome.reason)
                                 ? CHECK_FAILED
                                 : CHECK_PASSED;
        device_add_check(host, variant->name, &outcome);
    }
    return host;
}

static void gpu_work(struct selftest *test)
{
    selftest_gpu(test->vendor, test->device, test->outcomes);
}

static json_t *gpu_test(struct selftest *test)
{
    struct error err;
    memset(test->outcomes, 0, sizeof test->outcomes);
    if (!child_run(gpu_work, test, &err)) {
        unsigned last = 0;
        while (last + 1 < SELFTEST_GPU_CHECKS && test->outcomes[last].result != CHECK_NOT_RUN)
            last++;
        test->outcomes[last] = (struct check_outcome){CHECK_FAILED, err};
    }

    const struct gpu_info *info = &test->inventory.gpus[test->device];
    char uuid[GPU_UUID_TEXT_SIZE];
    json_t *gpu = json_pack("{s:s, s:i, s:o, s:o, s:o, s:s, s:i, s:b, s:[]}", "backend",
                            vendor_names[test->vendor], "ordinal", test->device, "name",
                            text_pack(info->name), "architecture", text_pack(info->architecture),
                            "pci_address", text_pack(info->pci_address), "uuid",
                            gpu_uuid_format(uuid, info->uuid), "driver_version",
                            test->inventory.version, "passed", true, "checks");
    for (unsigned i = 0; i < SELFTEST_GPU_CHECKS; i++)
        device_add_check(gpu, selftest_gpu_check_name(i), &test->outcomes[i]);
    return gpu;
}

static void device_show(const json_t *device)
{
    if (json_object_get(device, "ordinal"))
        output_text(STYLE_BOLD, "%s %lld: %s, %s, %s", text_at(device, "backend"),
                    count_at(device, "ordinal"), text_at(device, "name"),
                    text_at(device, "architecture"), text_at(device, "pci_address"));
    else
        output_text(STYLE_BOLD, "host: %s", text_at(device, "architecture"));
    putchar('\n');
    size_t index = 0;
    const json_t *check = NULL;
    json_array_foreach(json_object_get(device, "checks"), index, check) {
        const char *result = text_at(check, "result");
        output_text(STYLE_PLAIN, "  %-14s", text_at(check, "name"));
        output_text(!strcmp(result, "passed")   ? STYLE_GOOD
                    : !strcmp(result, "failed") ? STYLE_BAD
                                                : STYLE_DIM,
                    "%s", result);
        if (is_set_at(check, "reason"))
            output_text(STYLE_PLAIN, ": %s", text_at(check, "reason"));
        putchar('\n');
    }
}

struct selftest_report {
    json_t *devices, *absent;
    bool shown; /* as it grows, since a GPU takes seconds */
    uint64_t failures, good_gpus;
};

static void report_add(struct selftest_report *report, json_t *device)
{
    bool passed = is_set_at(device, "passed");
    report->failures += !passed;
    report->good_gpus += passed && json_object_get(device, "ordinal");
    if (report->shown)
        device_show(device);
    json_array_append_new(report->devices, device);
}

static void inventory_work(struct selftest *test)
{
    selftest_list_gpus(test->vendor, &test->inventory);
}

static void vendor_test(struct selftest *test, struct selftest_report *report)
{
    struct error err;
    test->inventory = (struct gpu_inventory){0};
    if (!child_run(inventory_work, test, &err)) {
        test->inventory = (struct gpu_inventory){.absence = err};
        report->failures++;
    }
    for (test->device = 0; test->device < test->inventory.count; test->device++)
        report_add(report, gpu_test(test));
    if (test->inventory.count)
        return;
    const char *name = vendor_names[test->vendor];
    json_array_append_new(report->absent, json_pack("{s:s, s:o}", "backend", name, "reason",
                                                    text_pack(test->inventory.absence.text)));
    if (report->shown) {
        output_text(STYLE_DIM, "%s: no GPU was tested: %s", name, test->inventory.absence.text);
        putchar('\n');
    }
}

static bool report_finish(struct selftest_report *report, uint64_t least_gpus)
{
    bool passed = !report->failures && report->good_gpus >= least_gpus;
    json_auto_t *document =
        json_pack("{s:i, s:s, s:b, s:o, s:o}", "format", 1, "version", COLLD_VERSION, "passed",
                  passed, "devices", report->devices, "absent", report->absent);
    if (!report->shown) {
        output_json(document);
        return passed;
    }
    putchar('\n');
    output_text(passed ? STYLE_GOOD : STYLE_BAD, "%s, with %ju working GPU%s",
                passed ? "Passed" : "Failed", (uintmax_t)report->good_gpus,
                report->good_gpus == 1 ? "" : "s");
    if (report->good_gpus < least_gpus)
        output_text(STYLE_BAD, " of the %ju required", (uintmax_t)least_gpus);
    putchar('\n');
    return passed;
}

static int run(const struct invocation *invocation)
{
    const char *const *options = invocation->options;
    uint64_t least_gpus = 0;
    uint64_t seconds = DEFAULT_SECONDS;
    if ((options[OPTION_GPUS] &&
         !program_number("--gpus", options[OPTION_GPUS], 0, 1024, &least_gpus)) ||
        (options[OPTION_TIMEOUT] &&
         !program_number("--timeout", options[OPTION_TIMEOUT], 1, 86400, &seconds)))
        return EXIT_USAGE;
    struct selftest *test =
        mmap(NULL, sizeof *test, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (test == MAP_FAILED) {
        program_complain("out of memory");
        return EXIT_FAILURE;
    }
    test->seconds = seconds;
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    signal(SIGCHLD, SIG_DFL); /* If it were ignored, no child could be awaited. */

    struct selftest_report report = {json_array(), json_array(), !invocation->json, 0, 0};
    report_add(&report, host_test());
    for (test->vendor = 0; test->vendor < GPU_VENDOR_COUNT; test->vendor++)
        vendor_test(test, &report);
    munmap(test, sizeof *test);
    return report_finish(&report, least_gpus) ? EXIT_SUCCESS : EXIT_FAILURE;
}

const struct command selftest_command = {
    .name = "selftest",
    .synopsis = "[--gpus N] [--timeout SECONDS] [--json]",
    .summary = "Check every device of this node against the CPU",
    .help =
        "Needs no daemon. On each GPU that this user sees, it compares every type and op with the\n"
        "CPU bit for bit, and tries sharing between processes, peer access, stream flags,\n"
        "graphs, and the kernel that runs collectives, sends and receives.\n"
        "The exit status is 1 if a check fails. A missing driver is reported, and is no failure.\n"
        "\n"
        "  --gpus N           also fail unless N GPUs pass\n"
        "  --timeout SECONDS  how long one GPU may take (default: 60)\n"
        "\n"
        "Example:\n"
        "  colld-ctl selftest --gpus 8\n",
    .options = {[OPTION_GPUS] = {"gpus", true}, [OPTION_TIMEOUT] = {"timeout", true}},
    .run = run,
};
