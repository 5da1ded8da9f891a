/* For tests that run on either pool: MPI_Alloc_mem's, or with POOL=global under exposed.rs the global one. */
#include <mpi.h>
#include <rdma_heap.h>

#include "check.h"

static inline char *take(size_t size) {
    char *block;
    if (getenv("POOL")) CHECK(block = rdma_heap_alloc(size, size < 2 * MIB ? 0 : 2 * MIB));
    else CHECK(MPI_Alloc_mem(size, MPI_INFO_NULL, &block) == MPI_SUCCESS && rdma_heap_usable_size(block) >= size);
    return block;
}

static inline void give(void *block) {
    if (getenv("POOL")) rdma_heap_free(block);
    else CHECK(MPI_Free_mem(block) == MPI_SUCCESS);
}

/* The kernel's count of the bytes that this process has resident. */
static inline size_t resident(void) {
    char line[256];
    size_t kilobytes = SIZE_MAX;
    FILE *status = fopen("/proc/self/status", "r");
    while (status && fgets(line, sizeof line, status)) sscanf(line, "RssAnon: %zu", &kilobytes);
    CHECK(kilobytes != SIZE_MAX && fclose(status) == 0);
    return kilobytes << 10;
}
