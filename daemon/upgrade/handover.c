#include "daemon/upgrade/handover.h"

bool handover_send(int socket, const char *word, const char *argument, int fd)
{
    char text[sizeof((struct handover_line *)0)->word];
    snprintf(text, sizeof text, "%s %s", word, argument);
    return frame_send(socket, (const uint8_t *)text, strlen(text), &fd, fd >= 0) > 0;
}

bool handover_receive(int socket, struct handover_line *line)
{
    int fds[FRAME_MAX_FDS] = FRAME_NO_FDS;
    ssize_t length = frame_receive(socket, (uint8_t *)line->word, sizeof line->word - 1, fds);
    for (int i = 1; i < FRAME_MAX_FDS; i++)
        close_fd(&fds[i]);
    line->fd = fds[0];
    line->word[length > 0 ? length : 0] = '\0';
    char *rest = line->word;
    strsep(&rest, " ");
    line->argument = rest ? rest : "";
    return length > 0;
}
