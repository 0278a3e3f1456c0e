/*
 * What the old and the new process say to each other in an upgrade. They are of different
 * releases, so words may be added, but none may change its meaning.
 *
 * The old one starts the installed program, with a socket pair whose end $COLLD_UPGRADE_FD names.
 * Each message is one line of text, and may carry a descriptor:
 *
 *     new: hello PID
 *     old: log                        with the standard error that the daemon is to use
 *          activated                  if systemd made the Unix sockets
 *          socket PATH                with that listening socket, and the setting that made it;
 *          admin_socket PATH          these three likewise, if there is such a socket
 *          listen ADDRESS
 *          metrics_listen ADDRESS
 *          end
 *     new: ready VERSION
 *     old: go, or drain               it has retired, and the new one is current
 *
 * Until the last of these, either may hang up, and the old one goes on as before.
 */
#pragma once

#include "daemon/config/config.h"
#include "proto/frame.h"

#include <string.h>

#define HANDOVER_VARIABLE "COLLD_UPGRADE_FD"
#define HANDOVER_TIMEOUT_MS 15000

struct handover_line {
    char word[CONFIG_NAME_SIZE + CONFIG_TEXT_SIZE];
    const char *argument; /* points behind the word */
    int fd;               /* the receiver owns it; or -1 */
};

bool handover_send(int socket, const char *word, const char *argument, int fd);

/* Does not wait. Returns false if there is no line, as when the other end has hung up. */
bool handover_receive(int socket, struct handover_line *line);

static inline bool handover_says(const struct handover_line *line, const char *word)
{
    return !strcmp(line->word, word);
}
