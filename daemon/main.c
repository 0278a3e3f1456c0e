#include "daemon/service/log.h"
#include "daemon/service/service.h"
#include "kernels/launch.h"

#include <getopt.h>
#include <signal.h>
#include <sys/resource.h>

#define EXIT_USAGE 2

static const char usage[] =
    "Usage: colld [--socket PATH] [--listen ADDR:PORT] [--quiet]\n"
    "Runs this node's collective communication daemon in the foreground.\n"
    "\n"
    "  --socket PATH       where clients connect (default " DEFAULT_SOCKET ")\n"
    "  --listen ADDR:PORT  coordinate jobs of several daemons there; loopback only\n"
    "  --quiet             log only warnings and errors\n"
    "  --version           show the version and the back ends built in\n";

static void prepare_process(void)
{
    /* Keeps libraries that libfabric loads from installing their own signal handlers. */
    setenv("IPATH_NO_BACKTRACE", "1", 1);
    signal(SIGPIPE, SIG_IGN);
    struct rlimit files;
    if (!getrlimit(RLIMIT_NOFILE, &files)) {
        files.rlim_cur = files.rlim_max;
        setrlimit(RLIMIT_NOFILE, &files);
    }
}

int main(int argc, char **argv)
{
    static const struct option options[] = {
        {"socket", required_argument, NULL, 's'}, {"listen", required_argument, NULL, 'l'},
        {"quiet", no_argument, NULL, 'q'},        {"version", no_argument, NULL, 'v'},
        {"help", no_argument, NULL, 'h'},         {0}};
    struct service_options chosen = {.socket_path = DEFAULT_SOCKET};
    bool quiet = false;
    for (int option; (option = getopt_long(argc, argv, "h", options, NULL)) != -1;) {
        if (option == 's') {
            chosen.socket_path = optarg;
        } else if (option == 'l') {
            chosen.listen = optarg;
        } else if (option == 'q') {
            quiet = true;
        } else if (option == 'v') {
            printf("colld %s\nback ends: host%s%s\n", COLLD_VERSION,
                   kernel_image("ptx") ? " cuda" : "", kernel_image("gfx90a") ? " hip" : "");
            return EXIT_SUCCESS;
        } else {
            fputs(usage, option == 'h' ? stdout : stderr);
            return option == 'h' ? EXIT_SUCCESS : EXIT_USAGE;
        }
    }
    if (optind < argc) {
        fprintf(stderr, "colld: unexpected argument '%s'\n%s", argv[optind], usage);
        return EXIT_USAGE;
    }
    log_init(quiet);
    prepare_process();
    return service_run(&chosen);
}
