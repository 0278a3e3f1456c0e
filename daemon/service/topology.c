#include "daemon/service/topology.h"

json_t *topology_describe(void)
{
    return json_pack("{s:i}", "format", 1);
}
