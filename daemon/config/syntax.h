/*
 * Checks the values of text settings. Each function returns whether it accepts the text, and may
 * set `why` if it does not. It may also rewrite the text in its usual form, which is at most one
 * byte longer.
 */
#pragma once

#include "base/error.h"

#define LONGEST_NODE_NAME 64

/* The first is the one that colld prints. */
#define WORDS_FOR_NONE "none off no false disabled disable never"

bool syntax_path(char *text, struct error *why);
bool syntax_socket_path(char *text, struct error *why);
bool syntax_node_name(char *text, struct error *why);
bool syntax_listen_address(char *text, struct error *why);
bool syntax_listen_address_with_port(char *text, struct error *why);
bool syntax_public_address(char *text, struct error *why);
bool syntax_ports(char *text, struct error *why);
bool syntax_interfaces(char *text, struct error *why);
bool syntax_trusted_interfaces(char *text, struct error *why);
bool syntax_provider(char *text, struct error *why);
