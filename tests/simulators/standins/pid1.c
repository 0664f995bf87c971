/* Preloaded, it sends /proc/1/... to the folder $SIMULATED_PID1. Containers have no PID
   namespace here, so /proc/1/environ and /proc/1/fd/1 would otherwise be the test machine's. */
#define _GNU_SOURCE
#undef _FORTIFY_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *redirect(const char *path, char *buffer) {
    const char *folder = getenv("SIMULATED_PID1");
    if (!folder || !path || strncmp(path, "/proc/1/", 8)) return path;
    snprintf(buffer, PATH_MAX, "%s/%s", folder, path + 8);
    return buffer;
}

#define READ_MODE                                              \
    mode_t mode = 0;                                           \
    if ((flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE) { \
        va_list rest;                                          \
        va_start(rest, flags);                                 \
        mode = va_arg(rest, mode_t);                           \
        va_end(rest);                                          \
    }

#define WRAP_OPEN(name)                                             \
    int name(const char *path, int flags, ...) {                    \
        char buffer[PATH_MAX];                                      \
        READ_MODE                                                   \
        int (*real)(const char *, int, ...) = dlsym(RTLD_NEXT, #name); \
        return real(redirect(path, buffer), flags, mode);           \
    }

#define WRAP_FOPEN(name)                                                 \
    FILE *name(const char *path, const char *how) {                      \
        char buffer[PATH_MAX];                                           \
        FILE *(*real)(const char *, const char *) = dlsym(RTLD_NEXT, #name); \
        return real(redirect(path, buffer), how);                        \
    }

WRAP_OPEN(open)
WRAP_OPEN(open64)
WRAP_FOPEN(fopen)
WRAP_FOPEN(fopen64)
