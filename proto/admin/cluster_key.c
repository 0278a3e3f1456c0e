#include "proto/admin/cluster_key.h"

#include <errno.h>
#include <fcntl.h>
#include <sodium.h>
#include <string.h>
#include <sys/stat.h>

#define ENCODING sodium_base64_VARIANT_ORIGINAL
#define ENCODED_SIZE sodium_base64_ENCODED_LEN(CLUSTER_KEY_BYTES, ENCODING)

/* Root may share its file with a group, which is also how systemd passes a credential. */
static const char *file_check(int fd)
{
    struct stat file;
    if (fd < 0 || fstat(fd, &file))
        return strerror(errno);
    if (!S_ISREG(file.st_mode))
        return "it is not a regular file";
    if (file.st_uid != 0 && file.st_uid != geteuid())
        return "it must belong to root or to the daemon's user";
    if (file.st_mode & (S_IRWXO | S_IWGRP | (file.st_uid ? S_IRGRP : 0)))
        return "other users can read or change it; run `chmod 600` on it";
    return NULL;
}

static const char *key_decode(struct cluster_key *key, int fd)
{
    char text[4 * ENCODED_SIZE];
    ssize_t length = read(fd, text, sizeof text);
    if (length < 0)
        return strerror(errno);
    size_t bytes = 0;
    key->present = !sodium_base642bin(key->bytes, sizeof key->bytes, text, (size_t)length,
                                      " \t\r\n", &bytes, NULL, ENCODING) &&
                   bytes == sizeof key->bytes && !sodium_is_zero(key->bytes, bytes);
    sodium_memzero(text, sizeof text);
    return key->present ? NULL : "it does not hold a key; make one with `colld-ctl keygen`";
}

coll_status cluster_key_read(struct cluster_key *key, const char *path, struct error *err)
{
    CLEANUP(close_fd) int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    const char *why = file_check(fd);
    if (why || (why = key_decode(key, fd)))
        return error_set(err, COLL_ERR_INVALID, "cannot use the cluster key %s: %s", path, why);
    return COLL_OK;
}

coll_status cluster_key_create(const char *path, struct error *err)
{
    if (sodium_init() < 0)
        return error_set(err, COLL_ERR_UNSUPPORTED, "cannot initialize libsodium");
    CLEANUP(close_fd) int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0)
        return error_set(err, COLL_ERR_INVALID, "cannot create %s: %s", path,
                         errno == EEXIST ? "it exists, and a key is never replaced"
                                         : strerror(errno));
    uint8_t bytes[CLUSTER_KEY_BYTES];
    char text[ENCODED_SIZE];
    randombytes_buf(bytes, sizeof bytes);
    sodium_bin2base64(text, sizeof text, bytes, sizeof bytes, ENCODING);
    text[sizeof text - 1] = '\n';
    errno = ENOSPC; /* of a short write */
    int error = write(fd, text, sizeof text) == sizeof text ? 0 : errno;
    sodium_memzero(bytes, sizeof bytes);
    sodium_memzero(text, sizeof text);
    if (!error)
        return COLL_OK;
    unlink(path);
    return error_set(err, COLL_ERR_INVALID, "cannot write %s: %s", path, strerror(error));
}

const char *cluster_key_fingerprint(char text[FINGERPRINT_SIZE], const struct cluster_key *key)
{
    static const uint8_t purpose[] = "colld key fingerprint";
    uint8_t hash[crypto_generichash_BYTES];
    crypto_generichash(hash, sizeof hash, purpose, sizeof purpose - 1, key->bytes,
                       sizeof key->bytes);
    return sodium_bin2hex(text, FINGERPRINT_SIZE, hash, FINGERPRINT_SIZE / 2);
}
