#include "libclient/join/launcher.h"

#include "base/process.h"
#include "base/text.h"
#include "base/util.h"
#include "libclient/client/last_error.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

#define MOST_WRAPPERS 32

static const char hydra_control[] = "--control-port";

/* Each field names an environment variable, or is hydra_control. */
struct launcher {
    const char *rank, *size;
    const char *local_rank, *local_size;
    const char *job[3];
    size_t job_ids; /* any of the first so many names the job by itself */
    const char *host;
    void (*read_host)(char *host, size_t size, const char *value);
};

static void read_plain(char *host, size_t size, const char *value)
{
    text_append(host, size, strchr(value, ':') && *value != '[' ? "[%s]" : "%s", value);
}

/* The first of a list such as "gpu[07-09,12]-ib,cpu3". */
static void read_host_list(char *host, size_t size, const char *value)
{
    while (*value && *value != ',') {
        bool range = *value == '[';
        value += range;
        int length = (int)strcspn(value, range ? "-,]" : "[,");
        text_append(host, size, "%.*s", length, value);
        value += range ? strcspn(value, "]") : (size_t)length;
        value += range && *value;
    }
}

/* The addresses in "123.0;tcp://10.0.0.1,192.168.0.1:4000" that fit. The daemon tries each. */
static void read_uri(char *host, size_t size, const char *value)
{
    const char *address = strstr(value, "://");
    if (!address)
        return;
    address += strlen("://");
    size_t length = strcspn(address, ":;");
    while (length > MAX_NAME_BYTES) {
        const char *comma = memrchr(address, ',', length);
        length = comma ? (size_t)(comma - address) : 0;
    }
    text_append(host, size, "%.*s", (int)length, address);
}

/* The host in "prterun-gpu-07-4711@1", which is how Open MPI 5 names a job after its mpirun. */
static void read_namespace(char *host, size_t size, const char *value)
{
    const char *first = strchr(value, '-'), *last = strrchr(value, '-');
    if (first != last)
        text_append(host, size, "%.*s", (int)(last - first - 1), first + 1);
}

static void read_open_mpi(char *host, size_t size, const char *value)
{
    const char *uri = getenv("OMPI_MCA_orte_hnp_uri"); /* up to version 4 */
    if (uri)
        read_uri(host, size, uri);
    else
        read_namespace(host, size, value);
}

/* The host in "gpu07:4711". */
static void read_host_and_port(char *host, size_t size, const char *value)
{
    text_append(host, size, "%.*s", (int)strcspn(value, ":"), value);
}

/* The innermost comes first, since one may start another. */
static const struct launcher launchers[] = {
    {"COLL_RANK", "COLL_SIZE", "COLL_LOCAL_RANK", NULL, {NULL}, 0, NULL, NULL},
    {"RANK",
     "WORLD_SIZE",
     "LOCAL_RANK",
     "LOCAL_WORLD_SIZE",
     {"TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_PORT"},
     1,
     "MASTER_ADDR",
     read_plain},
    {"OMPI_COMM_WORLD_RANK",
     "OMPI_COMM_WORLD_SIZE",
     "OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_LOCAL_SIZE",
     {"PMIX_NAMESPACE"},
     1,
     "PMIX_NAMESPACE",
     read_open_mpi},
    {"SLURM_PROCID",
     "SLURM_STEP_NUM_TASKS",
     "SLURM_LOCALID",
     NULL,
     {"SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"},
     1,
     "SLURM_STEP_NODELIST",
     read_host_list},
    {"PMI_RANK",
     "PMI_SIZE",
     "MPI_LOCALRANKID",
     "MPI_LOCALNRANKS",
     {hydra_control, "I_MPI_HYDRA_UUID", "SLURM_JOB_ID"},
     2,
     hydra_control,
     read_host_and_port},
};

/* Returns how many bytes it read, and ends them with a zero. */
static size_t command_line_read(pid_t pid, char *text, size_t size)
{
    snprintf(text, size, "/proc/%d/cmdline", pid);
    CLEANUP(close_fd) int fd = open(text, O_RDONLY | O_CLOEXEC);
    ssize_t got = fd < 0 ? 0 : read(fd, text, size - 1);
    size_t bytes = got > 0 ? (size_t)got : 0;
    text[bytes] = '\0';
    return bytes;
}

/*
 * MPICH's variables name neither the job nor a host. But the proxy that started this rank has
 * mpirun's host and port on its command line. Asking over PMI_FD would disturb MPI's own use of it.
 */
static const char *hydra_control_find(void)
{
    static _Thread_local char text[512];
    pid_t pid = getppid();
    for (int wrappers = 0; pid > 0 && wrappers <= MOST_WRAPPERS; wrappers++) {
        size_t bytes = command_line_read(pid, text, sizeof text);
        const char *option = memmem(text, bytes, hydra_control, sizeof hydra_control);
        if (option && strstr(text, "hydra_pmi_proxy"))
            return option + sizeof hydra_control;
        pid = (pid_t)process_parent((uint32_t)pid);
    }
    return NULL;
}

static const char *variable(const char *name)
{
    const char *value = name == hydra_control ? hydra_control_find() : name ? getenv(name) : NULL;
    return value && *value ? value : NULL;
}

static const struct launcher *launcher_find(void)
{
    const struct launcher *found = NULL;
    for (size_t i = 0; !found && i < ARRAY_SIZE(launchers); i++)
        if (variable(launchers[i].rank) && variable(launchers[i].size))
            found = &launchers[i];
    /* Under Slurm, MPICH's ranks inherit the variables of the step that runs its proxies. */
    bool hydra = found && found->read_host == read_host_list && variable("MPI_LOCALNRANKS");
    return hydra ? found + 1 : found;
}

void launcher_token(char *token, size_t size)
{
    const struct launcher *launcher = launcher_find();
    *token = '\0';
    for (size_t i = 0; launcher && i < ARRAY_SIZE(launcher->job); i++) {
        const char *value = variable(launcher->job[i]);
        if (value)
            text_append(token, size, "%s;", value);
    }
}

static coll_status variable_number(const char *name, int *number, struct error *err)
{
    uint64_t value;
    if (!variable(name) || !text_to_number(variable(name), INT_MAX, &value))
        return error_set(err, COLL_ERR_INVALID, "%s takes a whole number, not \"%.32s\"", name,
                         variable(name) ? variable(name) : "");
    *number = (int)value;
    return COLL_OK;
}

static bool launcher_is_local(const struct launcher *launcher)
{
    const char *nodes =
        launcher->read_host == read_host_list ? variable("SLURM_STEP_NUM_NODES") : "";
    const char *local = variable(launcher->local_size), *size = variable(launcher->size);
    return (nodes && !strcmp(nodes, "1")) || (size && !strcmp(size, local ? local : "1"));
}

static uint64_t hash_text(uint64_t hash, const char *text, size_t length)
{
    for (size_t i = 0; i < length; i++)
        hash = hash_mix(hash, (uint8_t)text[i]);
    return length ? hash_mix(hash, length) : hash;
}

static uint64_t hash_variable(uint64_t hash, const char *name)
{
    const char *value = variable(name);
    return value ? hash_text(hash, value, strlen(value)) : hash;
}

/* Each torchrun makes a folder with a random name, and one in it for each local rank. */
static uint64_t torchrun_folder_hash(void)
{
    const char *path = variable("TORCHELASTIC_ERROR_FILE");
    const char *attempt = path ? strstr(path, "/attempt_") : NULL;
    return attempt ? hash_text(0, path, (size_t)(attempt - path)) : 0;
}

/* torchrun's own id is "none" by default, and ranks that a script starts have not even that. */
static bool launcher_names_job(const struct launcher *launcher)
{
    for (size_t i = 0; i < launcher->job_ids; i++) {
        const char *id = variable(launcher->job[i]);
        if (id && strcmp(id, "none") != 0)
            return true;
    }
    return false;
}

/* Ranks on several nodes may be of several torchruns and batch jobs, but those on one are not. */
static enum identity torchrun_identify(const struct launcher *launcher, uint64_t *launch)
{
    static const char *const batch_jobs[] = {"SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"};
    const char *host = variable(launcher->host);
    bool local = launcher_is_local(launcher);
    uint64_t folder = *launch = local ? torchrun_folder_hash() : 0;
    if (local || text_is_among(host, "localhost 127.0.0.1 ::1"))
        for (size_t i = 0; i < ARRAY_SIZE(batch_jobs); i++)
            *launch = hash_variable(*launch, batch_jobs[i]);
    return folder || launcher_names_job(launcher) ? IDENTITY_UNIQUE : IDENTITY_AMBIGUOUS;
}

static enum identity launcher_identify_launch(const struct launcher *launcher, uint64_t *launch)
{
    if (launcher == launchers) { /* colld-run sets COLL_NODE, and makes up a name. */
        *launch = variable("COLL_NODE") ? hash_variable(0, "COLL_JOB") : 0;
        return *launch ? IDENTITY_UNIQUE : IDENTITY_NAMED;
    }
    if (launcher->read_host == read_plain)
        return torchrun_identify(launcher, launch);
    /* Open MPI names a job after a host and a pid, which containers repeat. This key is random. */
    if (launcher->read_host == read_open_mpi)
        *launch = hash_variable(0, "OMPI_MCA_orte_precondition_transports");
    return launcher_names_job(launcher) ? IDENTITY_UNIQUE : IDENTITY_AMBIGUOUS;
}

struct launcher_identity launcher_identify(void)
{
    const struct launcher *launcher = launcher_find();
    struct launcher_identity job = {.identity = IDENTITY_NAMED};
    job.has_id = launcher && launcher_names_job(launcher);
    if (launcher && !variable_number(launcher->size, &job.size, &(struct error){0}))
        job.identity = launcher_identify_launch(launcher, &job.launch);
    return job;
}

/* Gives "job" or "job@host". */
static coll_status launcher_name(const struct launcher *launcher, const char *own, char *name,
                                 size_t size, struct error *err)
{
    const char *job = launcher == launchers ? variable("COLL_JOB") : NULL;
    if (own)
        text_append(name, size, "%s%s", own, job ? "/" : "");
    if (job || !own)
        text_append(name, size, "%s", job ? job : "world");
    if (job || launcher_is_local(launcher))
        return COLL_OK;
    text_append(name, size, "@");
    size_t length = strlen(name);
    const char *host = variable(launcher->host);
    if (host)
        launcher->read_host(name, size, host);
    if (strlen(name) == length && !variable("COLL_COORDINATOR"))
        return error_set(err, COLL_ERR_INVALID,
                         "the launcher names no node to meet at: set COLL_COORDINATOR to one of "
                         "the job's hosts");
    return COLL_OK;
}

coll_status coll_env_place(int *rank, int *size, int *local_rank)
{
    const struct launcher *launcher = launcher_find();
    struct error err;
    int found[] = {0, 0, -1}, *results[] = {rank, size, local_rank};
    if (launcher && (variable_number(launcher->rank, &found[0], &err) ||
                     variable_number(launcher->size, &found[1], &err) ||
                     (variable(launcher->local_rank) &&
                      variable_number(launcher->local_rank, &found[2], &err))))
        return last_error_publish(&err);
    for (size_t i = 0; i < ARRAY_SIZE(results); i++)
        if (results[i])
            *results[i] = found[i];
    return COLL_OK;
}

coll_status launcher_read_job(const char *own_name, struct launcher_job *job, struct error *err)
{
    const struct launcher *launcher = launcher_find();
    if (!launcher)
        return error_set(err, COLL_ERR_INVALID,
                         "no launcher gives this process a rank: start it with "
                         "colld-run, srun, torchrun or mpirun");
    if (own_name && strchr(own_name, '@'))
        return error_set(err, COLL_ERR_INVALID,
                         "name must have no '@': the launcher names the host");
    *job->name = '\0';
    if (variable_number(launcher->rank, &job->rank, err) ||
        variable_number(launcher->size, &job->size, err))
        return err->status;
    return launcher_name(launcher, own_name, job->name, sizeof job->name, err);
}
