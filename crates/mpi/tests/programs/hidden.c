/* Says whether a forked child has a block that UCX has registered after ibv_fork_init, and one near it. */
#include <infiniband/verbs.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "pools.h"
#include "as_ucx.h"

static const char *in_a_child(char *block) {
    int status;
    unsigned char has_page;
    pid_t child = fork();
    if (child == 0) _exit(mincore(block - (uintptr_t)block % getpagesize(), 1, &has_page) ? errno : 0);
    CHECK(waitpid(child, &status, 0) == child && WIFEXITED(status));
    CHECK(WEXITSTATUS(status) == 0 || WEXITSTATUS(status) == ENOMEM);
    return WEXITSTATUS(status) ? "hidden" : "shown";
}

int main(int argc, char **argv) {
    CHECK(!ibv_fork_init() && !MPI_Init(&argc, &argv));
    struct ibv_pd *pd = domain_as_mpi(ibv_open_device(*ibv_get_device_list(NULL)));
    char *block = memset(take(MIB), 1, MIB), *neighbour = memset(take(MIB), 1, MIB);
    CHECK(as_ucx(pd, block, MIB, (uintptr_t)block, IBV_ACCESS_LOCAL_WRITE));
    const char *first = in_a_child(block);
    printf("the block is %s, and its neighbour %s\n", first, in_a_child(neighbour));
    MPI_Finalize();
}
