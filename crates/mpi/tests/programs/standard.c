/* MPI_Alloc_mem and MPI_Free_mem as the standard has them. Two ranks, linked with our library first. */
#include <mpi.h>
#include <pthread.h>
#include <rdma_heap.h>

#include "check.h"

static int is_ours(void *block) { return rdma_heap_usable_size(block) != 0; }

static rdma_heap_stats stats(void) {
    rdma_heap_stats now;
    CHECK(rdma_heap_get_stats(&now, sizeof now) == 0);
    return now;
}

static void *alloc(MPI_Aint size) {
    void *block;
    CHECK(MPI_Alloc_mem(size, MPI_INFO_NULL, &block) == MPI_SUCCESS && is_ours(block) && is_aligned(block, 16));
    return block;
}

static int alloc_with(const char *key, const char *value, void **block) {
    MPI_Info info;
    MPI_Info_create(&info);
    MPI_Info_set(info, key, value);
    int code = MPI_Alloc_mem(1000, info, block);
    MPI_Info_free(&info);
    return code;
}

static void tiny_blocks_are_aligned_and_distinct(void) {
    char *blocks[101];
    for (int size = 0; size <= 100; size++) blocks[size] = memset(alloc(size), size, size);
    void *empty = alloc(0);
    CHECK(empty != blocks[0] && MPI_Free_mem(empty) == MPI_SUCCESS);
    for (int size = 0; size <= 100; size++) CHECK(is_filled(blocks[size], size, size) && !MPI_Free_mem(blocks[size]));
}

static void a_million_pairs_do_not_grow_the_heap(void) {
    rdma_heap_stats before = stats();
    for (int i = 0; i < 1000000; i++) CHECK(MPI_Free_mem(alloc(i % 101)) == MPI_SUCCESS);
    rdma_heap_stats after = stats();
    CHECK(after.committed.peak == before.committed.peak && after.in_use.current == before.in_use.current);
    CHECK(after.registrations_made == before.registrations_made);
}

static void info_is_honoured_or_ignored(void) {
    void *block;
    char text[32];
    for (size_t align = 1; align <= (size_t)1 << 32; align *= 4) {
        snprintf(text, sizeof text, "%zu", align);
        CHECK(!alloc_with("mpi_minimum_memory_alignment", text, &block) && is_ours(block));
        CHECK(is_aligned(block, align) && is_aligned(block, 16) && !MPI_Free_mem(memset(block, 1, 1000)));
    }
    CHECK(!alloc_with("no_such_key", "1", &block) && is_ours(block) && !MPI_Free_mem(block));
    CHECK(!alloc_with("mpi_memory_alloc_kinds", "system", &block) && is_ours(block) && !MPI_Free_mem(block));
    CHECK(!alloc_with("mpich_buf_type", "network", &block) && !is_ours(block) && !MPI_Free_mem(block));
    CHECK(!alloc_with("mpi_memory_alloc_kinds", "cuda:host", &block) && !is_ours(block) && !MPI_Free_mem(block));
}

static MPI_Comm raised_on;
static int raised_class, raises;

static void record(MPI_Comm *comm, int *code, ...) {
    raised_on = *comm;
    MPI_Error_class(*code, &raised_class);
    raises++;
}

#define RAISES(call, class, comm) do { \
        int before = raises, returned; \
        MPI_Error_class(call, &returned); \
        CHECK(returned == (class) && raised_class == (class) && raises == before + 1 && raised_on == (comm)); \
    } while (0)

static void each_error_is_raised_on(MPI_Comm comm) {
    void *block;
    RAISES(MPI_Alloc_mem(-1, MPI_INFO_NULL, &block), MPI_ERR_ARG, comm);
    RAISES(MPI_Alloc_mem(1, MPI_INFO_NULL, NULL), MPI_ERR_ARG, comm);
    RAISES(MPI_Alloc_mem((MPI_Aint)1 << 60, MPI_INFO_NULL, &block), MPI_ERR_NO_MEM, comm);
    RAISES(MPI_Alloc_mem(INT64_MAX, MPI_INFO_NULL, &block), MPI_ERR_NO_MEM, comm);
    RAISES(alloc_with("mpi_minimum_memory_alignment", "24", &block), MPI_ERR_INFO_VALUE, comm);
    RAISES(alloc_with("mpi_minimum_memory_alignment", "8589934592", &block), MPI_ERR_INFO_VALUE, comm);
    block = alloc(1000);
    RAISES(MPI_Free_mem((char *)block + 16), MPI_ERR_BASE, comm);
    CHECK(MPI_Free_mem(block) == MPI_SUCCESS);
    RAISES(MPI_Free_mem(block), MPI_ERR_BASE, comm);
}

static void errors_reach_the_right_handler(void) {
    MPI_Errhandler handler;
    MPI_Comm_create_errhandler(record, &handler);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, handler);
    each_error_is_raised_on(MPI_COMM_WORLD);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, handler);
#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
    each_error_is_raised_on(MPI_COMM_SELF);
#else
    each_error_is_raised_on(MPI_COMM_WORLD);
#endif
#if MPI_VERSION < 5
    /* A bad handle is MPI's own to raise, which conda-forge's MPICH 5 is built not to do. */
    void *block;
    RAISES(MPI_Alloc_mem(1, (MPI_Info)0, &block), raised_class, raised_on);
#endif
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_ARE_FATAL);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_ARE_FATAL);
    MPI_Errhandler_free(&handler);
}

static void *churn(void *number) {
    unsigned seed = (uintptr_t)number, byte = seed;
    char *live[16] = {0};
    size_t sizes[16];
    for (int i = 0; i < 16 * 200; i++) {
        int slot = i % 16;
        if (live[slot]) CHECK(is_filled(live[slot], byte, sizes[slot]) && !MPI_Free_mem(live[slot]));
        sizes[slot] = rand_r(&seed) % (1 << rand_r(&seed) % 18);
        live[slot] = memset(alloc(sizes[slot]), byte, sizes[slot]);
    }
    for (int slot = 0; slot < 16; slot++) MPI_Free_mem(live[slot]);
    return NULL;
}

static void threads_never_share_a_block(void) {
    pthread_t threads[4];
    for (uintptr_t i = 0; i < 4; i++) CHECK(!pthread_create(&threads[i], NULL, churn, (void *)(i + 1)));
    for (int i = 0; i < 4; i++) CHECK(!pthread_join(threads[i], NULL));
}

int main(int argc, char **argv) {
    int provided;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
    CHECK(provided == MPI_THREAD_MULTIPLE);
    threads_never_share_a_block();
    tiny_blocks_are_aligned_and_distinct();
    a_million_pairs_do_not_grow_the_heap();
    info_is_honoured_or_ignored();
    errors_reach_the_right_handler();
    char *survivor = memset(alloc(MIB), 5, MIB);
    MPI_Finalize();
    CHECK(is_filled(survivor, 5, MIB) && MPI_Free_mem(survivor) == MPI_SUCCESS && stats().in_use.current == 0);
}
