/* Two ranks exchange 40 messages in a way that the heap cannot improve: from one buffer that MPI caches anyway
 * (reused), of a size that MPI copies (small), or from static arrays, as COMMON blocks are (static). */
#include <mpi.h>

#include "check.h"

static char fixed[40][1 << 18];

int main(int count, char **words) {
    int rank, is_static = !strcmp(words[1], "static"), size = strcmp(words[1], "small") ? 1 << 16 : 100;
    char *buffer = malloc(2 * size);
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int round = 0; round < 40; round++) {
        char *sent = memset(is_static ? fixed[round] : buffer, round + rank, size), *received = sent + size;
        MPI_Sendrecv(sent, size, MPI_BYTE, 1 - rank, 0, received, size, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        CHECK(is_filled(received, round + 1 - rank, size));
    }
    if (rank == 0) puts("result right");
    MPI_Finalize();
}
