#include "libclient/queue/runner.h"

bool runner_init(struct runner *runner, uint32_t peers)
{
    runner->views = calloc(peers, sizeof *runner->views);
    runner->factors = calloc(peers, sizeof *runner->factors);
    return runner->views && runner->factors;
}

void runner_clear(struct runner *runner)
{
    plan_clear(&runner->plan);
    free(runner->views);
    free(runner->factors);
}

bool runner_plan(struct runner *runner, const struct direct_shape *shape)
{
    if (!memcmp(&runner->planned, shape, sizeof *shape))
        return true;
    bool planned = plan_direct(&runner->plan, shape);
    runner->planned = planned ? *shape : (struct direct_shape){0};
    return planned;
}
