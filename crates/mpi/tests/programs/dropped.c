/* A rank that drops or replaces pages of its own block still sends and receives the right bytes, from that block and
 * from later ones. Two ranks over RDMA, in the guest. With an argument, the blocks come from malloc. */
#define _GNU_SOURCE
#include <mpi.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "check.h"

enum { SIZE = 192 << 10, PAGE = 4096, RW = PROT_READ | PROT_WRITE, PRIVATE = MAP_PRIVATE | MAP_ANONYMOUS };

static int rank, uses_malloc, sent;

static void discard(char *pages) { CHECK(!madvise(pages, SIZE, MADV_DONTNEED)); }
static void discard_one(char *pages) { CHECK(!madvise(pages + SIZE / 2, PAGE, MADV_DONTNEED)); }
static void map_over(char *pages) { CHECK(mmap(pages, SIZE, RW, PRIVATE | MAP_FIXED, -1, 0) == pages); }

static void unmap_and_map(char *pages) {
    CHECK(!munmap(pages, SIZE) && mmap(pages, SIZE, RW, PRIVATE | MAP_FIXED_NOREPLACE, -1, 0) == pages);
}

/* No hook hears of the rest, so they are right without us only on pages that MPI has not registered yet. */

static void discard_raw(char *pages) { CHECK(!syscall(SYS_madvise, pages, SIZE, MADV_DONTNEED)); }
static void discard_locked(char *pages) { CHECK(!madvise(pages, SIZE, 24 /* MADV_DONTNEED_LOCKED */)); }

static void move_onto(char *pages) {
    CHECK(syscall(SYS_mremap, mmap(NULL, SIZE, RW, PRIVATE, -1, 0), SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, pages) != -1);
}

static void move_away(char *pages) {
    CHECK(syscall(SYS_mremap, pages, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_DONTUNMAP, NULL) != -1);
}

/* The kernel sends no event for it. */
static void attach_over(char *pages) {
    int id = shmget(IPC_PRIVATE, SIZE, 0600);
    CHECK(syscall(SYS_shmat, id, pages, SHM_REMAP) != -1 && !shmctl(id, IPC_RMID, NULL));
    map_over(pages);
}

/* The block has room for its rounding, and a margin that keeps MPI from merging it with its neighbours. */
static char *take(char **block) {
    if (uses_malloc) *block = malloc(SIZE + 3 * PAGE);
    else MPI_Alloc_mem(SIZE + 3 * PAGE, MPI_INFO_NULL, block);
    return *block + 2 * PAGE - (uintptr_t)*block % PAGE;
}

static void give(char *block) {
    if (uses_malloc) free(block);
    else MPI_Free_mem(block);
}

/* Sends one message each way. */
static void exchange(char *buffer, const char *way) {
    for (int sender = 0; sender < 2; sender++) {
        int byte = 1 + sent++ % 251;
        if (rank == sender) MPI_Send(memset(buffer, byte, SIZE), SIZE, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD);
        else MPI_Recv(memset(buffer, 0, SIZE), SIZE, MPI_BYTE, sender, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        CHECK(is_filled(buffer, byte, SIZE) || !fprintf(stderr, "wrong bytes after %s\n", way));
    }
}

int main(int argc, char **argv) {
#define WAY(name, is_hooked) {#name, name, is_hooked}
    struct { const char *name; void (*change)(char *); int is_hooked; } ways[] = {
        WAY(discard, 1), WAY(discard_one, 1), WAY(map_over, 1), WAY(unmap_and_map, 1), WAY(discard_raw, 0),
        WAY(discard_locked, 0), WAY(move_onto, 0), WAY(move_away, 0), WAY(attach_over, 0),
    };
    char *block;
    uses_malloc = argc > 1;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    /* This has the blocks after it registered too. */
    exchange(take(&block), "nothing");
    for (size_t i = 0; i < sizeof ways / sizeof *ways; i++) {
        char *buffer = take(&block);
        if (ways[i].is_hooked) exchange(buffer, "nothing");
        if (rank == 0) ways[i].change(buffer);
        exchange(buffer, ways[i].name);
        give(block);
        exchange(take(&block), ways[i].name);
    }
    MPI_Finalize();
}
