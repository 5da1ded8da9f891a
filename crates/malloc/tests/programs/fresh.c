/* Two ranks exchange new malloc buffers, which are freed, trimmed away and forked over between rounds. */
#include "support.h"

#include <mpi.h>

int main(int count, char **words) {
    int rank, status;
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int round = 0; round < 24; round++) {
        int size = (256 << 10) + 9000 * round;
        char *sent = memset(malloc(size), 2 * round + rank, size), *received = malloc(size);
        MPI_Sendrecv(sent, size, MPI_BYTE, 1 - rank, 0, received, size, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        CHECK(is_filled(received, 2 * round + 1 - rank, size));
        free(sent);
        free(received);
        if (count > 1 && round % 8 == 3) malloc_trim(0);
        if (count > 1 && round == 12) {
            pid_t child = fork();
            if (child == 0) _exit(!memset(malloc(size), 1, size));
            CHECK(waitpid(child, &status, 0) == child && status == 0);
        }
    }
    if (rank == 0) puts("result right");
    MPI_Finalize();
}
