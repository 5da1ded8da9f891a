/* MPI_Alloc_mem is served from the heap. Given a number, two blocks must need that many registrations. */
#include <infiniband/verbs.h>
#include <mpi.h>

#include "check.h"

uint32_t lkey_as_ucx(struct ibv_pd *pd, void *addr, size_t length);

int main(int argc, char **argv) {
    char *blocks[2];
    int rank;
    /* With no call that only MPI has, a linker that drops unneeded libraries would drop MPI. */
    CHECK(MPI_Init(NULL, NULL) == MPI_SUCCESS && MPI_Comm_rank(MPI_COMM_WORLD, &rank) == MPI_SUCCESS);
    for (int i = 0; i < 2; i++) {
        CHECK(MPI_Alloc_mem(4096, MPI_INFO_NULL, &blocks[i]) == MPI_SUCCESS);
        CHECK((size_t)(blocks[i] - (char *)rdma_heap_base()) < rdma_heap_size());
    }
    if (argc > 1) {
        struct ibv_pd *pd = ibv_alloc_pd(ibv_open_device(*ibv_get_device_list(NULL)));
        uint32_t one = lkey_as_ucx(pd, blocks[0], 4096), other = lkey_as_ucx(pd, blocks[1], 4096);
        CHECK(one && other && 1 + (one != other) == atoi(argv[1]));
    }
    CHECK(MPI_Free_mem(blocks[0]) == MPI_SUCCESS && MPI_Free_mem(blocks[1]) == MPI_SUCCESS);
    return MPI_Finalize();
}
