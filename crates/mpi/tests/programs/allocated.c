/* MPI_Win_allocate under RDMA_HEAP_WINDOWS=1 and RDMA_HEAP_LIMIT=256M. Two ranks, linked with our library first. */
#include <mpi.h>
#include <rdma_heap.h>

#include "check.h"

#if MPI_VERSION < 4
/* Our library has it whatever the MPI, and mpi4py calls it if it is there. */
int MPI_Win_allocate_c(MPI_Aint size, MPI_Aint unit, MPI_Info info, MPI_Comm comm, void *base, MPI_Win *window);
#endif

static int rank;

static size_t in_use(void) {
    rdma_heap_stats now;
    CHECK(rdma_heap_get_stats(&now, sizeof now) == 0);
    return now.in_use.current;
}

static void *attribute(MPI_Win window, int key) {
    void *value;
    int found;
    CHECK(MPI_Win_get_attr(window, key, &value, &found) == MPI_SUCCESS && found);
    return value;
}

static int flavor(MPI_Win window) { return *(int *)attribute(window, MPI_WIN_CREATE_FLAVOR); }

static int allocate_with(const char *key, const char *value, MPI_Aint size, MPI_Comm comm, char **base, MPI_Win *window) {
    MPI_Info info;
    MPI_Info_create(&info);
    MPI_Info_set(info, key, value);
    int code = MPI_Win_allocate(size, 1, info, comm, base, window);
    MPI_Info_free(&info);
    return code;
}

/* Rank 0 writes the last `len` bytes of rank 1's window, which has `size`. */
static void put_and_free(MPI_Win *window, char *base, int size, int len, int unit) {
    static char bytes[300 << 10];
    memset(bytes, bytes[0] + 1, len);
    CHECK(flavor(*window) == MPI_WIN_FLAVOR_ALLOCATE);
    MPI_Win_fence(0, *window);
    if (rank == 0) MPI_Put(bytes, len, MPI_BYTE, 1, (size - len) / unit, len, MPI_BYTE, *window);
    MPI_Win_fence(0, *window);
    CHECK(rank == 0 || is_filled(base + size - len, bytes[0], len));
    CHECK(MPI_Win_free(window) == MPI_SUCCESS && *window == MPI_WIN_NULL && in_use() == 0);
}

static int deletions;

static int on_deletion(MPI_Win window, int key, void *base, void *state) {
    (void)window, (void)key, (void)state;
    deletions += rdma_heap_usable_size(base) != 0 && in_use() >= MIB;
    return MPI_SUCCESS;
}

static void a_window_has_the_attributes_of_an_allocated_one(void) {
    char *base;
    int key;
    MPI_Win window;
    CHECK(!MPI_Win_allocate(MIB, 8, MPI_INFO_NULL, MPI_COMM_WORLD, &base, &window) && rdma_heap_usable_size(base) >= MIB);
    CHECK(attribute(window, MPI_WIN_BASE) == base && *(MPI_Aint *)attribute(window, MPI_WIN_SIZE) == MIB);
    CHECK(*(int *)attribute(window, MPI_WIN_DISP_UNIT) == 8);
    MPI_Win_create_keyval(MPI_WIN_NULL_COPY_FN, on_deletion, &key, NULL);
    MPI_Win_set_attr(window, key, base);
    put_and_free(&window, base, MIB, 300 << 10, 8);
    CHECK(deletions == 1 && !MPI_Win_free_keyval(&key));
    CHECK(!MPI_Win_allocate_c(MIB, 4, MPI_INFO_NULL, MPI_COMM_WORLD, &base, &window) && rdma_heap_usable_size(base));
    put_and_free(&window, base, MIB, 64, 4);
}

static void a_created_window_keeps_its_flavor_and_its_memory(void) {
    char *base;
    MPI_Win window;
    MPI_Alloc_mem(MIB, MPI_INFO_NULL, &base);
    MPI_Win_create(base, MIB, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    CHECK(flavor(window) == MPI_WIN_FLAVOR_CREATE && !MPI_Win_free(&window) && in_use() == MIB && !MPI_Free_mem(base));
}

#ifdef I_MPI_VERSION
/* Intel MPI 2021.19 fails on a window aligned to 64 KiB, with or without the library. */
#define ALIGNMENT "4096"
#else
#define ALIGNMENT "4194304"
#endif

static void alignment_is_honoured_and_a_rank_may_have_nothing(void) {
    char *base;
    MPI_Win window;
    CHECK(!allocate_with("mpi_minimum_memory_alignment", ALIGNMENT, 1000 * rank, MPI_COMM_WORLD, &base, &window));
    CHECK(rank == 0 ? in_use() == 0 : rdma_heap_usable_size(base) && is_aligned(base, atol(ALIGNMENT)));
    put_and_free(&window, base, 1000, 1000, 1);
}

static void what_one_rank_leaves_to_mpi_all_do(void) {
    char *base;
    MPI_Win window;
    CHECK(!allocate_with(rank ? "mpool_hints" : "no_such_key", "mpool=default", MIB, MPI_COMM_WORLD, &base, &window));
    CHECK(in_use() == 0);
    put_and_free(&window, base, MIB, 64, 1);
}

static void a_key_that_places_the_window_is_not_dropped(void) {
    char *base;
    MPI_Win window;
#if defined(MPICH_NUMVERSION) && MPICH_NUMVERSION >= 50000000 || defined(MPI_ABI_VERSION)
    puts("Not run: a symmetric window. MPICH 5 crashes on one under MPIR_CVAR_NOLOCAL, also without the library.");
#else
    CHECK(!allocate_with("symheap_required", "true", MIB, MPI_COMM_WORLD, &base, &window) && in_use() == 0);
    put_and_free(&window, base, MIB, 64, 1);
#endif
    CHECK(!allocate_with("symheap_required", "false", MIB, MPI_COMM_WORLD, &base, &window) && in_use() == MIB);
    put_and_free(&window, base, MIB, 64, 1);
}

static void one_rank_alone_gets_a_window(void) {
    char *base;
    MPI_Win window;
    CHECK(!MPI_Win_allocate(MIB, 1, MPI_INFO_NULL, MPI_COMM_SELF, &base, &window) && rdma_heap_usable_size(base));
    CHECK(flavor(window) == MPI_WIN_FLAVOR_ALLOCATE && !MPI_Win_free(&window) && in_use() == 0);
}

static int raised_class, raises;

static void record(MPI_Comm *comm, int *code, ...) {
    (void)comm;
    MPI_Error_class(*code, &raised_class);
    raises++;
}

#define RAISES(call, class) do { \
        int before = raises, returned; \
        MPI_Error_class(call, &returned); \
        CHECK(returned && returned == (class) && raised_class == returned && raises == before + 1 && in_use() == 0); \
    } while (0)

/* Every other handler is fatal. */
static void errors_reach_the_communicator_on_every_rank(void) {
    char *base;
    MPI_Win window;
    MPI_Comm comm;
    MPI_Errhandler handler;
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    MPI_Comm_create_errhandler(record, &handler);
    MPI_Comm_set_errhandler(comm, handler);
    RAISES(MPI_Win_allocate(rank ? 512 * MIB : MIB, 1, MPI_INFO_NULL, comm, &base, &window), MPI_ERR_NO_MEM);
    RAISES(allocate_with("mpi_minimum_memory_alignment", rank ? "64" : "24", MIB, comm, &base, &window), MPI_ERR_INFO_VALUE);
#if MPI_VERSION < 5
    /* These are MPI's own to raise, which conda-forge's MPICH 5 is built not to do. */
    RAISES(MPI_Win_allocate(-1, 1, MPI_INFO_NULL, comm, &base, &window), MPI_ERR_SIZE);
    RAISES(MPI_Win_allocate(MIB, 0, MPI_INFO_NULL, comm, &base, &window), raised_class);
#endif
    MPI_Errhandler_free(&handler);
    MPI_Comm_free(&comm);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    a_window_has_the_attributes_of_an_allocated_one();
    a_created_window_keeps_its_flavor_and_its_memory();
    alignment_is_honoured_and_a_rank_may_have_nothing();
    what_one_rank_leaves_to_mpi_all_do();
    a_key_that_places_the_window_is_not_dropped();
    one_rank_alone_gets_a_window();
    errors_reach_the_communicator_on_every_rank();
    MPI_Finalize();
}
