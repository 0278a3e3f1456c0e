/* `colld-ctl keygen`: writes a new cluster key. It needs no daemon. */
#include "base/text.h"
#include "cli/ctl/commands/commands.h"
#include "proto/admin/cluster_key.h"

#include <libgen.h>
#include <sys/stat.h>

static int run(const struct invocation *invocation)
{
    const char *path = invocation->arguments[0] ? invocation->arguments[0] : DEFAULT_KEY_FILE;
    if (!invocation->arguments[0])
        mkdir(dirname((char[]){DEFAULT_KEY_FILE}), 0755);
    struct cluster_key key;
    struct error err;
    if (cluster_key_create(path, &err) || cluster_key_read(&key, path, &err)) {
        program_complain("%s", err.text);
        return EXIT_FAILURE;
    }
    char fingerprint[FINGERPRINT_SIZE], shown[PATH_MAX];
    cluster_key_fingerprint(fingerprint, &key);
    text_escape(shown, sizeof shown, path);
    json_auto_t *result =
        json_pack("{s:i, s:s, s:s}", "format", 1, "file", shown, "key", fingerprint);
    if (invocation->json)
        output_json(result);
    else
        printf("Wrote a new key to %s; its fingerprint is %s.\n"
               "Copy it to the same place on every node, with its mode, and restart colld.\n",
               shown, fingerprint);
    return EXIT_SUCCESS;
}

const struct command keygen_command = {
    .name = "keygen",
    .synopsis = "[FILE] [--json]",
    .summary = "Make the key that a cluster's daemons share",
    .help = "FILE is " DEFAULT_KEY_FILE " by default, and must not exist. A daemon that\n"
            "has a key listens on all addresses, and admits the daemons that have the same one.\n"
            "Whoever can read it can pose as any user of the cluster.\n"
            "\n"
            "Example:\n"
            "  sudo colld-ctl keygen\n"
            "  sudo scp -p " DEFAULT_KEY_FILE " node2:/etc/colld/\n",
    .most_arguments = 1,
    .run = run,
};
