/* A window's key reaches that window alone, even if MPI has a view of its memory already. The kernel shows it: it pins
 * the window's own pages again. Two ranks over RDMA, in the guest. With an argument, the blocks come from malloc. */
#include <mpi.h>

#include "check.h"

enum { SIZE = 256 << 10 };

static int rank, uses_malloc;

/* A block that has been sent. */
static char *viewed_block(void) {
    char *block = uses_malloc ? malloc(SIZE) : NULL;
    if (!block) MPI_Alloc_mem(SIZE, MPI_INFO_NULL, &block);
    if (rank == 0) MPI_Send(memset(block, 1, SIZE), SIZE, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
    else MPI_Recv(block, SIZE, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    return block;
}

#define PINS_THE_WINDOW(call) do { \
        size_t before = pinned(); \
        CHECK(!(call) && pinned() >= before + SIZE); \
    } while (0)

int main(int argc, char **argv) {
    MPI_Win windows[4];
    char *block;
    int count = 0;
    uses_malloc = argc > 1;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    /* The first window has MPI set itself up. */
    MPI_Win_create(viewed_block(), SIZE, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &windows[count++]);

    block = viewed_block();
    PINS_THE_WINDOW(MPI_Win_create(block, SIZE, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &windows[count++]));
    if (uses_malloc) free(viewed_block());
    PINS_THE_WINDOW(MPI_Win_allocate(SIZE, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &block, &windows[count++]));
#ifdef OPEN_MPI
    /* MPICH registers nothing for a dynamic window. */
    MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &windows[count]);
    block = viewed_block();
    PINS_THE_WINDOW(MPI_Win_attach(windows[count], block, SIZE));
    MPI_Win_detach(windows[count++], block);
#endif
    while (count) MPI_Win_free(&windows[--count]);
    MPI_Finalize();
}
