/* After a burst of sent buffers is freed, only the first region stays pinned, and later messages are right.
 * The argument is the burst's size in MiB. */
#include <mpi.h>
#include <unistd.h>

#include "check.h"

/* The slack is for what MPI pins for itself as the traffic grows. */
enum { LARGEST = 300, SLACK = 4 << 20 };

static int rank, sent;

/* Sends `count` buffers of 1 MiB that are all alive at once, and returns the bytes that were pinned. */
static size_t burst(int count) {
    char *live[LARGEST];
    for (int i = 0; i < count; i++) {
        int byte = 1 + sent++ % 251;
        MPI_Alloc_mem(MIB, MPI_INFO_NULL, &live[i]);
        if (rank == 0) MPI_Send(memset(live[i], byte, MIB), MIB, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
        else MPI_Recv(live[i], MIB, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        CHECK(is_filled(live[i], byte, MIB));
    }
    size_t peak = pinned();
    for (int i = 0; i < count; i++) MPI_Free_mem(live[i]);
    return peak;
}

/* Calls nothing of MPI's meanwhile: the memory must go without its help. */
static size_t settle(size_t floor) {
    for (int tenths = 0; pinned() > floor + SLACK; tenths++) CHECK(tenths < 1200 && !usleep(100000));
    return pinned();
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    int size = atoi(argv[1]);
    CHECK(size <= LARGEST);
    size_t first = burst(2), peak = burst(size), after = settle(first);
    CHECK(peak >= first + (size - 4) * MIB);
    printf("pinned: %zu MiB at first, %zu MiB in the burst, %zu MiB after\n", first / MIB, peak / MIB, after / MIB);
    /* The second of these gets addresses for which MPI once had keys. */
    for (int i = 0; i < 2; i++) CHECK(burst(16) > first + SLACK && settle(first));
    MPI_Finalize();
}
