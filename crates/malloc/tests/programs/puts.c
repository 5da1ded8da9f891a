/* Two OpenSHMEM processes put 24 new malloc buffers into each other's symmetric heap, and a count into static data. */
#include <shmem.h>

#include "check.h"

enum { SIZE = 128 << 10, ROUNDS = 24 };

static int rounds;

int main(void) {
    shmem_init();
    int rank = shmem_my_pe();
    char *symmetric = shmem_malloc(SIZE);
    for (int round = 0; round < ROUNDS; round++) {
        shmem_putmem(symmetric, memset(malloc(2 * SIZE), round + rank, SIZE), SIZE, 1 - rank);
        shmem_int_p(&rounds, round + 1, 1 - rank);
        shmem_barrier_all();
        CHECK(is_filled(symmetric, round + 1 - rank, SIZE) && rounds == round + 1);
        shmem_barrier_all();
    }
    if (rank == 0) puts("result right");
    shmem_finalize();
}
