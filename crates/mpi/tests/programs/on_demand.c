/* Registers one block of MPI_Alloc_mem and one of malloc on demand, as UCX does on Grace.
 * With -DLIBRARY it is the libibverbs that says yes, since the guest's usual kernel has no on-demand paging. */
#include <infiniband/verbs.h>
#include <stdlib.h>

#ifdef LIBRARY
struct ibv_pd *ibv_alloc_pd(struct ibv_context *device) { return calloc(1, sizeof(struct ibv_pd)); }

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned flags) {
    static struct ibv_mr granted;
    return flags & IBV_ACCESS_ON_DEMAND ? &granted : NULL;
}
#else
#include <mpi.h>
#include "as_ucx.h"

int main(void) {
    struct ibv_pd *pd = domain_as_mpi(NULL);
    void *blocks[2] = {malloc(4096)};
    MPI_Init(NULL, NULL);
    MPI_Alloc_mem(4096, MPI_INFO_NULL, &blocks[1]);
    for (int i = 0; i < 2; i++)
        if (!as_ucx(pd, blocks[i], 4096, (uintptr_t)blocks[i], IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_ON_DEMAND)) return 1;
    return MPI_Finalize();
}
#endif
