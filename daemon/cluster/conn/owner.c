#include "daemon/cluster/conn/owner.h"

#include "base/util.h"

#include <sodium.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

#define PREFIX "\0colld-offer-"

static struct sockaddr_un address_for(const uint8_t offer[CIPHER_KEY_BYTES])
{
    struct sockaddr_un address = {AF_UNIX, PREFIX};
    sodium_bin2hex(address.sun_path + sizeof PREFIX - 1, 2 * CIPHER_KEY_BYTES + 1, offer,
                   CIPHER_KEY_BYTES);
    return address;
}

int owner_publish(const uint8_t offer[CIPHER_KEY_BYTES])
{
    struct sockaddr_un address = address_for(offer);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd >= 0 && (bind(fd, (struct sockaddr *)&address, sizeof address) || listen(fd, 1)))
        close_fd(&fd);
    return fd;
}

bool owner_is_same(const uint8_t offer[CIPHER_KEY_BYTES])
{
    struct sockaddr_un address = address_for(offer);
    struct ucred owner;
    CLEANUP(close_fd) int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    return fd >= 0 && !connect(fd, (struct sockaddr *)&address, sizeof address) &&
           !getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &owner, &(socklen_t){sizeof owner}) &&
           owner.uid == geteuid();
}
