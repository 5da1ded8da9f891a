/* Faults for the checked mode, and a known split for a profile. It is built on each allocator of ours:
 * with -DMALLOC, with -DMPI, or on the C library. Its first argument names what it does. */
#include "check.h"

#if defined MALLOC
#define TAKE(size) malloc(size)
#define GIVE(block) free(block)
#elif defined MPI
#include <mpi.h>
#define TAKE(size) ({ void *base = NULL; MPI_Alloc_mem(size, MPI_INFO_NULL, &base); base; })
#define GIVE(block) MPI_Free_mem(block)
#else
#include <rdma_heap.h>
#define TAKE(size) rdma_heap_alloc(size, 0)
#define GIVE(block) rdma_heap_free(block)
#endif

void holds_small(void) {
    for (size_t i = 0; i < 64 * MIB / 500; i++) CHECK(TAKE(500));
}

void holds_large(void) {
    for (size_t i = 0; i < 128; i++) CHECK(TAKE(MIB));
}

void holds_nothing(void) {
    for (size_t i = 0; i < 64 * MIB / 500; i++) GIVE(TAKE(500));
}

static void misuse(const char *how, size_t size) {
    char *volatile block = TAKE(size);
    if (!strcmp(how, "foreign")) GIVE(&size);
    if (!strcmp(how, "inside")) GIVE(block + 16);
    GIVE(block);
    for (int i = 0; i < 100; i++) GIVE(TAKE(size));
    if (!strcmp(how, "twice")) GIVE(block);
    if (!strcmp(how, "write")) block[9] = 'x';
}

int main(int count, char **words) {
    CHECK(count == 3);
#ifdef MPI
    MPI_Init(NULL, NULL);
#endif
    if (!strcmp(words[1], "split")) {
        holds_nothing();
        holds_small();
        holds_large();
#if !defined MALLOC && !defined MPI
        REFUSED(rdma_heap_write_profile(NULL), EINVAL, "`path` is NULL");
        REFUSED(rdma_heap_write_profile("/no/such/folder/now.heap"), ENOENT, "/no/such/folder/now.heap");
        CHECK(rdma_heap_write_profile(words[2]) == 0);
#endif
    } else {
        misuse(words[1], strtoul(words[2], NULL, 10));
    }
#ifdef MPI
    MPI_Finalize();
#endif
}
