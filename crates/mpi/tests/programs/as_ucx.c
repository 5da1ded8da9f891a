/* Built as libuct_ib_test.so, so that a test can make requests that seem to come from UCX, inside an MPI. */
#include "as_ucx.h"

/* The library that defines this is taken for the job's own. */
void pshmem_init(void) {}

/* `volatile` rules out a tail call, which would hide this library. */

struct ibv_mr *as_ucx(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned flags) {
    struct ibv_mr *volatile mr = ibv_reg_mr_iova2(pd, addr, length, iova, flags);
    return mr;
}

struct ibv_pd *domain_as_mpi(struct ibv_context *device) {
    struct ibv_pd *volatile pd = ibv_alloc_pd(device);
    return pd;
}

int as_mpi(int (*work)(void)) {
    volatile int result = work();
    return result;
}
