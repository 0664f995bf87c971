/* Keeps Slurm's programs on loopback, which they have no setting for, without any privilege. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <netdb.h>
#include <netinet/in.h>
#include <stddef.h>

int bind(int fd, const struct sockaddr *address, socklen_t size) {
    int (*real)(int, const struct sockaddr *, socklen_t) = dlsym(RTLD_NEXT, "bind");
    if (address->sa_family != AF_INET)
        return real(fd, address, size);
    struct sockaddr_in local = *(const struct sockaddr_in *)address;
    local.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    return real(fd, (struct sockaddr *)&local, sizeof local);
}

/* Every name is this computer. AI_ADDRCONFIG would find nothing where loopback is all there is. */
int getaddrinfo(const char *name, const char *service, const struct addrinfo *hints,
                struct addrinfo **found) {
    int (*real)(const char *, const char *, const struct addrinfo *, struct addrinfo **) =
        dlsym(RTLD_NEXT, "getaddrinfo");
    struct addrinfo plain = {.ai_family = AF_INET, .ai_socktype = SOCK_STREAM};
    plain.ai_flags = hints ? hints->ai_flags & ~AI_ADDRCONFIG : 0;
    return real("127.0.0.1", service, &plain, found);
}
