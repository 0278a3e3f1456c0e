#include "daemon/service/address.h"

#include "base/text.h"
#include "proto/limits.h"

#include <netinet/in.h>
#include <stdio.h>
#include <string.h>
#include <uv.h>

coll_status endpoint_parse(struct endpoint *endpoint, const char *text, struct fault *fault)
{
    const char *host = text, *rest = strchr(text, ':');
    size_t length = rest ? (size_t)(rest - text) : strlen(text);
    if (*text == '[' && strchr(text, ']')) {
        host = text + 1;
        rest = strchr(text, ']') + 1;
        length = (size_t)(rest - host) - 1;
    } else if (rest && strchr(rest + 1, ':')) { /* A bare IPv6 address. */
        rest = NULL;
        length = strlen(text);
    }
    uint64_t port = DEFAULT_PORT;
    if (!length || length >= sizeof endpoint->host ||
        (rest && *rest && (*rest != ':' || !text_to_number(rest + 1, UINT16_MAX, &port))))
        return fault_set(fault, COLL_ERR_INVALID,
                         "'%s' is not an address: write host, host:port or [IPv6]:port", text);
    snprintf(endpoint->host, sizeof endpoint->host, "%.*s", (int)length, host);
    snprintf(endpoint->port, sizeof endpoint->port, "%u", (uint16_t)port);
    return COLL_OK;
}

const char *address_format(char text[ADDRESS_TEXT_SIZE], const struct sockaddr *address)
{
    char host[INET6_ADDRSTRLEN] = "?";
    uv_ip_name(address, host, sizeof host);
    if (address->sa_family == AF_INET6)
        snprintf(text, ADDRESS_TEXT_SIZE, "[%s]:%u", host,
                 ntohs(((const struct sockaddr_in6 *)address)->sin6_port));
    else
        snprintf(text, ADDRESS_TEXT_SIZE, "%s:%u", host,
                 ntohs(((const struct sockaddr_in *)address)->sin_port));
    return text;
}

bool address_is_loopback(const struct sockaddr *address)
{
    if (address->sa_family == AF_INET6)
        return IN6_IS_ADDR_LOOPBACK(&((const struct sockaddr_in6 *)address)->sin6_addr);
    return address->sa_family == AF_INET &&
           ntohl(((const struct sockaddr_in *)address)->sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
}
