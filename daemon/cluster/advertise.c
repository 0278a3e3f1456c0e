#include "daemon/cluster/advertise.h"

#include "daemon/cluster/nic.h"
#include "daemon/core/service.h"

#include <string.h>

#define LONGEST_LIST 96 /* what a unique id has room for */

const char *advertised_address(char text[HOST_PORT_TEXT_SIZE])
{
    const struct sockaddr *bound = (const struct sockaddr *)&service.nodes.address;
    struct host_port listening, told;
    *text = '\0';
    if (!service.nodes.accepted)
        return text;
    host_port_from_address(&listening, bound);
    if (!host_port_parse(&told, service.config.advertise, &(struct error){0})) {
        if (!told.has_port)
            memcpy(told.port, listening.port, sizeof told.port);
        return host_port_format(text, &told);
    }
    if (!address_is_wildcard(bound))
        return host_port_format(text, &listening);
    nics_format_addresses(text, LONGEST_LIST + 1, listening.port, bound->sa_family == AF_INET6);
    return text;
}
