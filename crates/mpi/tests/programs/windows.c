/* Two ranks put and get through MPI_Alloc_mem memory, in a created and in a dynamic window, across a fork. */
#include <mpi.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

enum { SIZE = 300 << 10 };

static int rank;

/* The peer's window has two halves, from `base` on: we put to the first, and get from the second. */
static void exchange(MPI_Win window, char *ours, MPI_Aint base, int round) {
    int peer = 1 - rank;
    char *put, *got;
    MPI_Alloc_mem(SIZE, MPI_INFO_NULL, &put);
    MPI_Alloc_mem(SIZE, MPI_INFO_NULL, &got);
    memset(put, round + rank, SIZE);
    memset(ours + SIZE, round + 2 + rank, SIZE);
    MPI_Win_fence(0, window);
    MPI_Put(put, SIZE, MPI_BYTE, peer, base, SIZE, MPI_BYTE, window);
    MPI_Get(got, SIZE, MPI_BYTE, peer, base + SIZE, SIZE, MPI_BYTE, window);
    MPI_Win_fence(0, window);
    CHECK(is_filled(ours, round + peer, SIZE) && is_filled(got, round + 2 + peer, SIZE));
    MPI_Free_mem(put);
    MPI_Free_mem(got);
}

/* UCX gives up its cached registrations from a fork handler, which must not meet the heap's locks. */
static void fork_and_read(const char *ours) {
    int status, first = *ours;
    pid_t child = fork();
    if (child == 0) _exit(!is_filled(ours, first, SIZE));
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

int main(int argc, char **argv) {
    MPI_Win window;
    MPI_Aint address, peers;
    char *ours;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Alloc_mem(2 * SIZE, MPI_INFO_NULL, &ours);

    MPI_Win_create(ours, 2 * SIZE, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    exchange(window, ours, 0, 10);
    MPI_Win_free(&window);
    fork_and_read(ours);

    MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_attach(window, ours, 2 * SIZE);
    MPI_Get_address(ours, &address);
    MPI_Sendrecv(&address, 1, MPI_AINT, 1 - rank, 0, &peers, 1, MPI_AINT, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    exchange(window, ours, peers, 20);
    MPI_Win_detach(window, ours);
    MPI_Win_free(&window);

    MPI_Free_mem(ours);
    MPI_Finalize();
}
