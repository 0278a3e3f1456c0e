#include "daemon/config/address.h"

#include "base/text.h"
#include "proto/limits.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>

#define HOST_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.:%*"

/* The resolver takes 7457 for 0.0.29.33, 10.1 for 10.0.0.1, and 10.0.0.010 for 10.0.0.8. */
static bool host_is_misread(const char *host)
{
    struct in_addr read;
    if (host[strspn(host, "0123456789.")])
        return strchr(host, '*') && host[1];
    if (!inet_aton(host, &read))
        return true;
    uint32_t address = ntohl(read.s_addr), meant = 0, parts = 0;
    for (char *end = (char *)host; *end; end += *end == '.', parts++)
        meant = meant << 8 | (uint32_t)strtoul(end, &end, 10);
    return parts == 4 ? meant != address : address != INADDR_ANY && address != INADDR_LOOPBACK;
}

coll_status host_port_parse(struct host_port *host_port, const char *text, struct error *err)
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
    snprintf(host_port->host, sizeof host_port->host, "%.*s", (int)length, host);
    if (!length || length >= sizeof host_port->host || strspn(host, HOST_CHARACTERS) < length ||
        host_is_misread(host_port->host) ||
        (rest && *rest && (*rest != ':' || !text_to_number(rest + 1, UINT16_MAX, &port)))) {
        char shown[HOST_PORT_TEXT_SIZE];
        return error_set(err, COLL_ERR_INVALID,
                         "'%s' is not an address: write host, host:port or [IPv6]:port",
                         text_escape(shown, sizeof shown, text));
    }
    snprintf(host_port->port, sizeof host_port->port, "%u", (uint16_t)port);
    host_port->has_port = rest && *rest;
    return COLL_OK;
}

const char *host_port_format(char text[HOST_PORT_TEXT_SIZE], const struct host_port *host_port)
{
    snprintf(text, HOST_PORT_TEXT_SIZE, strchr(host_port->host, ':') ? "[%s]:%s" : "%s:%s",
             host_port->host, host_port->port);
    return text;
}

bool host_port_may_be_loopback(const char *text)
{
    struct host_port host_port;
    struct addrinfo *found;
    if (host_port_parse(&host_port, text, &(struct error){0}) || !strcmp(host_port.host, "*"))
        return false;
    if (getaddrinfo(host_port.host, NULL, &(struct addrinfo){.ai_flags = AI_NUMERICHOST}, &found))
        return true;
    bool loopback = address_is_loopback(found->ai_addr);
    freeaddrinfo(found);
    return loopback;
}

size_t address_bytes(const struct sockaddr *address, const uint8_t **bytes)
{
    *bytes = (const uint8_t *)&((const struct sockaddr_in *)address)->sin_addr;
    if (address->sa_family != AF_INET6)
        return address->sa_family == AF_INET ? sizeof(struct in_addr) : 0;
    const struct in6_addr *host = &((const struct sockaddr_in6 *)address)->sin6_addr;
    size_t length = IN6_IS_ADDR_V4MAPPED(host) ? sizeof(struct in_addr) : sizeof *host;
    *bytes = host->s6_addr + sizeof *host - length;
    return length;
}

socklen_t address_length(const struct sockaddr *address)
{
    return address->sa_family == AF_INET6 ? sizeof(struct sockaddr_in6)
                                          : sizeof(struct sockaddr_in);
}

void host_port_from_address(struct host_port *host_port, const struct sockaddr *address)
{
    static const char mapped[] = "::ffff:";
    *host_port = (struct host_port){"?", "0", true};
    getnameinfo(address, address_length(address), host_port->host, sizeof host_port->host,
                host_port->port, sizeof host_port->port, NI_NUMERICHOST | NI_NUMERICSERV);
    if (!strncmp(host_port->host, mapped, strlen(mapped)) && strchr(host_port->host, '.'))
        memmove(host_port->host, host_port->host + strlen(mapped), INET_ADDRSTRLEN);
}

const char *address_format(char text[ADDRESS_TEXT_SIZE], const struct sockaddr *address)
{
    struct host_port host_port;
    char whole[HOST_PORT_TEXT_SIZE];
    host_port_from_address(&host_port, address);
    return text_escape(text, ADDRESS_TEXT_SIZE, host_port_format(whole, &host_port));
}

bool address_is_loopback(const struct sockaddr *address)
{
    const uint8_t *bytes;
    size_t length = address_bytes(address, &bytes);
    if (length == sizeof(struct in_addr))
        return bytes[0] == IN_LOOPBACKNET;
    return length && !memcmp(bytes, &in6addr_loopback, length);
}

bool address_is_wildcard(const struct sockaddr *address)
{
    const uint8_t *bytes;
    size_t length = address_bytes(address, &bytes);
    return length && !memcmp(bytes, &in6addr_any, length);
}
