/* Preloaded into a program to give it a virtual NPU. It knows no ioctl; server.py has the other end.
 *
 * PYDELEGATE_EMULATE_ROOT is a folder that stands in for a few system folders, with a listening socket for each
 * device node. Opening a node connects to it, so dup, fork, exec and close need no help. Each call on it sends
 * a private channel down that connection, so threads and processes that share it need no lock.
 */
#define _GNU_SOURCE
#include <alloca.h>
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

enum { PATH_ROOM = 512 };
enum kind { CALL_IOCTL, CALL_MMAP, COPY_FROM_CALLER, COPY_TO_CALLER, DONE, CALL_LOCK, GIVE_DESCRIPTOR };

struct message {
    uint64_t kind, first, second;
};

/* The file that the model offers for an mmap or a lock. */
struct stand_in {
    int descriptor;
    bool inherited; /* by a forked child */
};

/* Defines libc's `name` under another C name, clear of the macros and inline wrappers in libc's headers. */
#define REPLACE(type, name, parameters)                                                   \
    __attribute__((visibility("default"))) type replace_##name parameters __asm__(#name); \
    type replace_##name parameters
#define ORIGINAL(name)                                                \
    ({                                                                \
        static __typeof__(replace_##name) *original;                  \
        if (!original) *(void **)&original = dlsym(RTLD_NEXT, #name); \
        original;                                                     \
    })
#define REDIRECTED(path) redirect(path, alloca(PATH_ROOM))

static const char *const VIRTUAL_FOLDERS[] = {
    "/dev/accel",       "/dev/dri",       "/proc/device-tree",
    "/sys/class/accel", "/sys/class/drm", "/sys/bus/platform/drivers/rocket", "/sys/bus/platform/drivers/RKNPU",
};

/* Remembered at start-up, since a program may clear its environment. */
static const char *root(void) {
    static const char *folder;
    return folder ? folder : (folder = getenv("PYDELEGATE_EMULATE_ROOT"));
}

__attribute__((constructor)) static void remember_root(void) { root(); }

/* The path's stand-in, if it lies in a folder that the root has; otherwise the path itself. */
static const char *redirect(const char *path, char *room) {
    for (size_t i = 0; path && root() && i < sizeof VIRTUAL_FOLDERS / sizeof *VIRTUAL_FOLDERS; i++) {
        size_t length = strlen(VIRTUAL_FOLDERS[i]);
        if (strncmp(path, VIRTUAL_FOLDERS[i], length) || (path[length] && path[length] != '/')) continue;
        int saved = errno;
        snprintf(room, PATH_ROOM, "%s%s", root(), VIRTUAL_FOLDERS[i]);
        bool present = syscall(SYS_faccessat, AT_FDCWD, room, F_OK) == 0;
        errno = saved;
        if (present && snprintf(room, PATH_ROOM, "%s%s", root(), path) < PATH_ROOM) return room;
    }
    return path;
}

static bool is_node(int descriptor) {
    struct sockaddr_un peer = {0};
    socklen_t size = sizeof peer;
    int saved = errno;
    bool connected = descriptor >= 0 && root() && getpeername(descriptor, (struct sockaddr *)&peer, &size) == 0;
    errno = saved;
    return connected && peer.sun_family == AF_UNIX && !strncmp(peer.sun_path, root(), strlen(root()));
}

union control {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
};

static bool send_message(int socket, struct message message, int descriptor) {
    union control control = {.header = {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET,
                                        .cmsg_type = SCM_RIGHTS}};
    memcpy(CMSG_DATA(&control.header), &descriptor, sizeof descriptor);
    struct iovec data = {&message, sizeof message};
    struct msghdr packet = {.msg_iov = &data, .msg_iovlen = 1, .msg_control = &control,
                            .msg_controllen = sizeof control};
    return TEMP_FAILURE_RETRY(sendmsg(socket, &packet, MSG_NOSIGNAL)) == sizeof message;
}

static bool receive_message(int socket, struct message *message, int *descriptor) {
    union control control = {0};
    struct iovec data = {message, sizeof *message};
    struct msghdr packet = {.msg_iov = &data, .msg_iovlen = 1, .msg_control = &control,
                            .msg_controllen = sizeof control};
    if (TEMP_FAILURE_RETRY(recvmsg(socket, &packet, MSG_CMSG_CLOEXEC)) != sizeof *message) return false;
    if (CMSG_FIRSTHDR(&packet)) memcpy(descriptor, CMSG_DATA(&control.header), sizeof *descriptor);
    return true;
}

/* Copies memory as the model asks, until it is done. Returns its errno, or 0.
 * The socket calls touch the caller's memory, so a bad pointer is an error and not a crash, as with a kernel. */
static int serve(int channel, struct stand_in *file) {
    struct message message;
    for (int descriptor = -1; receive_message(channel, &message, &descriptor); descriptor = -1) {
        if (message.kind == DONE) {
            if (file) *file = (struct stand_in){descriptor, message.second};
            return (int)message.first;
        }
        if (message.kind == GIVE_DESCRIPTOR) {
            if (descriptor < 0) return EMFILE;
            TEMP_FAILURE_RETRY(send(channel, &descriptor, sizeof descriptor, MSG_NOSIGNAL));
            continue;
        }
        void *address = (void *)(uintptr_t)message.first;
        ssize_t size = (ssize_t)message.second;
        bool copied;
        if (message.kind == COPY_FROM_CALLER) {
            copied = TEMP_FAILURE_RETRY(send(channel, address, size, MSG_NOSIGNAL)) == size;
        } else {
            copied = TEMP_FAILURE_RETRY(recv(channel, address, size, 0)) == size;
        }
        if (!copied) return EFAULT;
    }
    return ENODEV;
}

static int result(int error) {
    if (error) errno = error;
    return error ? -1 : 0;
}

static int call(int node, struct message message, struct stand_in *file) {
    int channel[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, channel)) return -1;
    bool sent = send_message(node, message, channel[1]);
    close(channel[1]);
    int error = sent ? serve(channel[0], file) : ENODEV;
    close(channel[0]);
    return result(error);
}

static int connect_node(const char *path, int flags) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (strlen(path) >= sizeof address.sun_path) return result(ENAMETOOLONG);
    strcpy(address.sun_path, path);
    int node = socket(AF_UNIX, SOCK_SEQPACKET | (flags & O_CLOEXEC ? SOCK_CLOEXEC : 0), 0);
    if (node < 0) return -1;
    bool connected = TEMP_FAILURE_RETRY(connect(node, (struct sockaddr *)&address, sizeof address)) == 0;
    int error = connected ? serve(node, NULL) : ENODEV;
    if (!error) return node;
    close(node);
    return result(error);
}

/* A socket refuses to be opened with ENXIO. */
static int opened(int descriptor, const char *path, const char *actual, int flags) {
    return descriptor < 0 && errno == ENXIO && actual != path ? connect_node(actual, flags) : descriptor;
}

#define MODE_AFTER(flags)                                                   \
    ({                                                                      \
        va_list rest;                                                       \
        va_start(rest, flags);                                              \
        bool creates = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE; \
        mode_t mode = creates ? va_arg(rest, mode_t) : 0;                   \
        va_end(rest);                                                       \
        mode;                                                               \
    })
#define REPLACE_OPEN(name, parameters, arguments)                     \
    REPLACE(int, name, parameters) {                                  \
        const char *actual = REDIRECTED(path);                        \
        return opened(ORIGINAL(name) arguments, path, actual, flags); \
    }

REPLACE_OPEN(open, (const char *path, int flags, ...), (actual, flags, MODE_AFTER(flags)))
REPLACE_OPEN(open64, (const char *path, int flags, ...), (actual, flags, MODE_AFTER(flags)))
REPLACE_OPEN(openat, (int folder, const char *path, int flags, ...), (folder, actual, flags, MODE_AFTER(flags)))
REPLACE_OPEN(openat64, (int folder, const char *path, int flags, ...), (folder, actual, flags, MODE_AFTER(flags)))
/* What _FORTIFY_SOURCE turns the above into. */
REPLACE_OPEN(__open_2, (const char *path, int flags), (actual, flags))
REPLACE_OPEN(__open64_2, (const char *path, int flags), (actual, flags))
REPLACE_OPEN(__openat_2, (int folder, const char *path, int flags), (folder, actual, flags))
REPLACE_OPEN(__openat64_2, (int folder, const char *path, int flags), (folder, actual, flags))

#define REPLACE_LOOKUP(type, name, parameters, arguments) \
    REPLACE(type, name, parameters) {                     \
        path = REDIRECTED(path);                          \
        return ORIGINAL(name) arguments;                  \
    }

REPLACE_LOOKUP(FILE *, fopen, (const char *path, const char *mode), (path, mode))
REPLACE_LOOKUP(FILE *, fopen64, (const char *path, const char *mode), (path, mode))
REPLACE_LOOKUP(DIR *, opendir, (const char *path), (path))
REPLACE_LOOKUP(int, scandir, (const char *path, void *list, void *keep, void *order), (path, list, keep, order))
REPLACE_LOOKUP(int, scandir64, (const char *path, void *list, void *keep, void *order), (path, list, keep, order))
REPLACE_LOOKUP(int, access, (const char *path, int mode), (path, mode))
REPLACE_LOOKUP(int, faccessat, (int folder, const char *path, int mode, int flags), (folder, path, mode, flags))
/* For `ls -l`. */
REPLACE_LOOKUP(ssize_t, getxattr, (const char *path, const char *key, void *out, size_t n), (path, key, out, n))
REPLACE_LOOKUP(ssize_t, lgetxattr, (const char *path, const char *key, void *out, size_t n), (path, key, out, n))
REPLACE_LOOKUP(ssize_t, llistxattr, (const char *path, char *out, size_t n), (path, out, n))

/* A node must look like a character device. On a 64-bit machine, struct stat64 is struct stat. */
#define AS_DEVICE(mode) ((mode) = ((mode) & ~S_IFMT) | S_IFCHR)
#define REPLACE_STAT(name, parameters, arguments, mode)                   \
    REPLACE(int, name, parameters) {                                      \
        const char *actual = REDIRECTED(path);                            \
        int failed = ORIGINAL(name) arguments;                            \
        if (!failed && actual != path && S_ISSOCK(mode)) AS_DEVICE(mode); \
        return failed;                                                    \
    }
#define REPLACE_FSTAT(name)                                                                    \
    REPLACE(int, name, (int descriptor, struct stat *out)) {                                   \
        int failed = ORIGINAL(name)(descriptor, out);                                          \
        if (!failed && S_ISSOCK(out->st_mode) && is_node(descriptor)) AS_DEVICE(out->st_mode); \
        return failed;                                                                         \
    }

REPLACE_STAT(stat, (const char *path, struct stat *out), (actual, out), out->st_mode)
REPLACE_STAT(stat64, (const char *path, struct stat *out), (actual, out), out->st_mode)
REPLACE_STAT(lstat, (const char *path, struct stat *out), (actual, out), out->st_mode)
REPLACE_STAT(lstat64, (const char *path, struct stat *out), (actual, out), out->st_mode)
REPLACE_STAT(fstatat, (int at, const char *path, struct stat *out, int how), (at, actual, out, how), out->st_mode)
REPLACE_STAT(fstatat64, (int at, const char *path, struct stat *out, int how), (at, actual, out, how), out->st_mode)
REPLACE_STAT(statx, (int at, const char *path, int how, unsigned mask, struct statx *out),
             (at, actual, how, mask, out), out->stx_mode)
/* What programs built against glibc before 2.33 call. */
REPLACE_STAT(__xstat, (int version, const char *path, struct stat *out), (version, actual, out), out->st_mode)
REPLACE_STAT(__xstat64, (int version, const char *path, struct stat *out), (version, actual, out), out->st_mode)
REPLACE_FSTAT(fstat)
REPLACE_FSTAT(fstat64)

REPLACE(int, ioctl, (int descriptor, unsigned long request, ...)) {
    va_list rest;
    va_start(rest, request);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    if (_IOC_TYPE(request) != 'd' || !is_node(descriptor)) return ORIGINAL(ioctl)(descriptor, request, argument);
    return call(descriptor, (struct message){CALL_IOCTL, (uint32_t)request, (uintptr_t)argument}, NULL);
}

/* Each connection is an inode of its own, so a lock on a node is taken on a file that the model keeps open for it. */
#define REPLACE_FCNTL(name)                                                                          \
    REPLACE(int, name, (int descriptor, int command, ...)) {                                         \
        va_list rest;                                                                                \
        va_start(rest, command);                                                                     \
        void *argument = va_arg(rest, void *);                                                       \
        va_end(rest);                                                                                \
        bool locks = command == F_OFD_GETLK || command == F_OFD_SETLK || command == F_OFD_SETLKW;    \
        if (!locks || !is_node(descriptor)) return ORIGINAL(name)(descriptor, command, argument);    \
        struct stand_in file = {.descriptor = -1};                                                   \
        if (call(descriptor, (struct message){CALL_LOCK, 0, 0}, &file)) return -1;                   \
        int error = ORIGINAL(name)(file.descriptor, command, argument) ? errno : 0;                  \
        close(file.descriptor);                                                                      \
        return result(error);                                                                        \
    }

REPLACE_FCNTL(fcntl)
REPLACE_FCNTL(fcntl64)

/* Allocators call mmap, and dlsym can allocate, so this goes straight to the kernel. */
static void *map(void *address, size_t size, int protection, int flags, int descriptor, off_t offset) {
    return (void *)syscall(SYS_mmap, address, size, (long)protection, (long)flags, (long)descriptor, offset);
}

REPLACE(void *, mmap, (void *address, size_t size, int protection, int flags, int descriptor, off_t offset)) {
    if (flags & MAP_ANONYMOUS || !is_node(descriptor)) return map(address, size, protection, flags, descriptor, offset);
    struct stand_in memory = {.descriptor = -1};
    if (result(flags & MAP_SHARED ? 0 : EINVAL)) return MAP_FAILED;
    if (call(descriptor, (struct message){CALL_MMAP, offset, size}, &memory)) return MAP_FAILED;
    void *mapping = map(address, size, protection, flags, memory.descriptor, 0);
    close(memory.descriptor);
    if (mapping != MAP_FAILED && !memory.inherited) madvise(mapping, size, MADV_DONTFORK);
    return mapping;
}

REPLACE(void *, mmap64, (void *address, size_t size, int protection, int flags, int descriptor, off_t offset)) {
    return replace_mmap(address, size, protection, flags, descriptor, offset);
}
