/* Opens the libfabric provider that it is given, and has it register the first of three MPI_Alloc_mem blocks.
 * With -DLIBRARY it is a libfabric that has every provider, its libibverbs, and an MPI whose own blocks come from
 * the heap with a header, as they do where the heap is malloc. */
#include <infiniband/verbs.h>
#include <mpi.h>
#include <rdma/fabric.h>
#include <rdma_heap.h>
#include <stdio.h>
#include <stdlib.h>

/* Debian's header is too old to have it. */
int fi_fabric2(struct fi_info *info, struct fid_fabric **fabric, uint64_t flags, void *context);

#ifdef LIBRARY
int fi_fabric2(struct fi_info *info, struct fid_fabric **fabric, uint64_t flags, void *context) { return 0; }
int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context) { return 0; }

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned flags) {
    static struct ibv_mr granted;
    return &granted;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *device) { return calloc(1, sizeof(struct ibv_pd)); }

/* It makes this library the job's own. */
void pshmem_init(void) {}

int register_as_provider(void *block) {
    return ibv_reg_mr_iova2(ibv_alloc_pd(NULL), block, 4096, (uintptr_t)block, IBV_ACCESS_LOCAL_WRITE) != NULL;
}

int MPI_Alloc_mem(MPI_Aint size, MPI_Info info, void *base) {
    *(char **)base = getenv("POOL") ? (char *)rdma_heap_alloc(size + 64, 0) + 64 : malloc(size);
    return 0;
}

int MPI_Free_mem(void *base) { return puts("MPI freed its own") < 0; }
#else
int register_as_provider(void *block);

int main(int argc, char **argv) {
    struct fid_fabric *fabric;
    void *block;
    MPI_Init(&argc, &argv);
    struct fi_fabric_attr attr = {.prov_name = argv[1]};
    if (getenv("POOL")) fi_fabric2(&(struct fi_info){.fabric_attr = &attr}, &fabric, 0, NULL);
    else fi_fabric(&attr, &fabric, NULL);
    for (int i = 0; i < 3; i++) {
        MPI_Alloc_mem(4096, MPI_INFO_NULL, &block);
        if (i == 0 && argc > 2) register_as_provider(block);
        MPI_Free_mem(block);
    }
    return MPI_Finalize();
}
#endif
