/* Preloaded, it keeps libibverbs from asking the kernel whether a fork copies pinned pages. */
#include <errno.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { NETLINK_RDMA = 20 };

int socket(int family, int type, int protocol) {
    if (family != AF_NETLINK || protocol != NETLINK_RDMA) return syscall(SYS_socket, family, type, protocol);
    errno = EPROTONOSUPPORT;
    return -1;
}
