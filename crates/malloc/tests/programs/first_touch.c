/* A thread on node 0 has one array registered, as UCX would. Its untouched neighbours must still go to the node
 * that touches them first. Runs in a guest with a node for each CPU. */
#include "support.h"

#include <infiniband/verbs.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include "../../../mpi/tests/programs/as_ucx.h"

static void move_to(int cpu) {
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(cpu, &set);
    CHECK(sched_setaffinity(0, sizeof set, &set) == 0);
}

static int node_of(void *page) {
    int node;
    CHECK(syscall(SYS_move_pages, 0, 1, &page, NULL, &node, 0) == 0);
    return node;
}

int main(void) {
    /* The guest gives every block huge pages, so any block that this thread filled would place its neighbours too. */
    CHECK(prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0) == 0);
    move_to(0);
    struct ibv_pd *pd = domain_as_mpi(ibv_open_device(*ibv_get_device_list(NULL)));
    char *sent[3], *others[12];
    for (int i = 0; i < 3; i++) sent[i] = memset(aligned_alloc(2 * MIB, 2 * MIB), 1, 2 * MIB);
    for (int i = 0; i < 12; i++) others[i] = malloc(MIB);
    long before = kernel_registrations();
    for (int i = 0; i < 3; i++) CHECK(as_ucx(pd, sent[i], 2 * MIB, (uintptr_t)sent[i], IBV_ACCESS_LOCAL_WRITE));
    /* What has all its pages may still share a registration. */
    printf("registrations %ld, pinned %zu MiB\n", kernel_registrations() - before, pinned() / MIB);
    CHECK(kernel_registrations() == before + 1 && node_of(sent[2]) == 0);

    move_to(1);
    int beyond = 0;
    for (int i = 0; i < 12; i++) {
        /* One may have found room beside the program's first small blocks. */
        if (others[i] < sent[2]) continue;
        beyond++;
        CHECK(node_of((char *)memset(others[i], 1, MIB) + MIB / 2) == 1);
    }
    CHECK(beyond >= 10);
}
