#include "daemon/config/syntax.h"

#include "base/text.h"
#include "daemon/config/address.h"
#include "daemon/config/config.h"
#include "daemon/config/ports.h"
#include "daemon/net/interfaces/interface_list.h"
#include "proto/admin/admin.h"

#include <string.h>

#define WORD "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-."

static bool refuse(struct error *why, const char *cause)
{
    error_format(why, COLL_ERR_INVALID, "%s", cause);
    return false;
}

/* Whoever writes one of these does not mean a file, a host or an interface of that name. */
static bool is_keyword(const char *text)
{
    return text_is_among(text, WORDS_FOR_NONE
                         " null nil 0 1 on yes true enabled enable default auto automatic");
}

static bool is_literal(const char *text, struct error *why)
{
    char shown[CONFIG_TEXT_SIZE];
    if (strchr("~$`", *text))
        return refuse(why, "colld expands no ~, variable or command");
    if (*text == '=')
        return refuse(why, "write one = only");
    return !strcmp(text, text_escape(shown, sizeof shown, text));
}

bool syntax_path(char *text, struct error *why)
{
    if (is_keyword(text))
        return refuse(why, "for a file of that name, put ./ before it");
    return is_literal(text, why);
}

bool syntax_socket_path(char *text, struct error *why)
{
    /* Such a socket could be made, and no client would find it. */
    if (strchr(",;", text[strlen(text) - 1]) || !strncmp(text, "unix:", strlen("unix:")))
        return refuse(why, "write the path alone");
    return strlen(text) < SOCKET_PATH_SIZE && syntax_path(text, why);
}

bool syntax_node_name(char *text, struct error *why)
{
    if (text_is_among(text, "none off"))
        return refuse(why, "every node has a name, and auto is the host name");
    return strlen(text) <= LONGEST_NODE_NAME && is_literal(text, why);
}

static bool address_read(struct host_port *host_port, const char *text, struct error *why)
{
    if (!text[strspn(text, "0123456789")])
        return refuse(why, "a port needs its host, as in 127.0.0.1:PORT or *:PORT");
    if (is_keyword(text) || host_port_parse(host_port, text, &(struct error){0}))
        return false;
    return !is_keyword(host_port->host) || !strcmp(host_port->host, "0");
}

/* ":9100" is how Prometheus and its kin write "*:9100". */
static bool listen_address_read(struct host_port *host_port, char *text, struct error *why)
{
    if (*text == ':' && !strchr(text + 1, ':')) {
        memmove(text + 1, text, strlen(text) + 1);
        *text = '*';
    }
    return address_read(host_port, text, why);
}

bool syntax_listen_address(char *text, struct error *why)
{
    return listen_address_read(&(struct host_port){0}, text, why);
}

bool syntax_listen_address_with_port(char *text, struct error *why)
{
    struct host_port host_port;
    return listen_address_read(&host_port, text, why) && host_port.has_port;
}

bool syntax_public_address(char *text, struct error *why)
{
    struct host_port host_port;
    if (!address_read(&host_port, text, why))
        return false;
    if (text_is_among(host_port.host, "* 0 0.0.0.0 ::") || !strcmp(host_port.port, "0"))
        return refuse(why, "other nodes cannot connect to a wildcard");
    return true;
}

/* Takes a list as JSON or a shell would have it: ["eth0", "eth1"]. */
static void list_unquote(char *text)
{
    size_t length = strlen(text);
    bool bracketed =
        *text == '[' && strchr(text, ']') == text + length - 1 && strpbrk(text, "\"',");
    char *to = text;
    for (size_t i = bracketed; i < length - bracketed; i++)
        if (!strchr("\"'", text[i]))
            *to++ = text[i];
    *to = '\0';
}

bool syntax_ports(char *text, UNUSED struct error *why)
{
    list_unquote(text);
    return ports_are_valid(text);
}

static bool syntax_interface_list(char *text, const char *about_words, struct error *why)
{
    list_unquote(text);
    struct interface_entry entry;
    unsigned count = 0;
    for (const char *rest = text; interface_list_next(&rest, &entry); count++)
        if (is_keyword(entry.text) || text_is_among(entry.text, "all any"))
            return refuse(why, about_words);
    return count && !interface_list_check(text, why);
}

bool syntax_interfaces(char *text, struct error *why)
{
    return syntax_interface_list(text, "auto, by itself, is all that work", why);
}

bool syntax_trusted_interfaces(char *text, struct error *why)
{
    return syntax_interface_list(text, "none stands by itself, and * is all", why);
}

bool syntax_provider(char *text, UNUSED struct error *why)
{
    return !is_keyword(text) && strspn(text, WORD ";") == strlen(text);
}
