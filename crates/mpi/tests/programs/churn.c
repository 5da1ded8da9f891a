/* Sends messages in fresh MPI_Alloc_mem buffers and prints how often the kernel registered memory meanwhile.
 * With an argument, all but one come from malloc. Run two ranks in the guest, as scripts/checks/mpi does. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WARM_UP = 8, MESSAGES = 48, LIVE = 8, SMALLEST = 128 << 10 };

/* The guest kernel's count of registrations, read while no rank is sending. */
static long registrations(void) {
    long hits = -1;
    MPI_Barrier(MPI_COMM_WORLD);
    FILE *profile = fopen("/sys/kernel/tracing/kprobe_profile", "r");
    if (!profile || fscanf(profile, "%*s %ld", &hits) != 1) MPI_Abort(MPI_COMM_WORLD, 2);
    fclose(profile);
    MPI_Barrier(MPI_COMM_WORLD);
    return hits;
}

int main(int argc, char **argv) {
    int rank, wrong = 0;
    unsigned seed = 1;
    long before = 0;
    char *live[LIVE] = {0};
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int i = 0; i < WARM_UP + MESSAGES; i++) {
        if (i == WARM_UP) before = registrations();
        int slot = rand_r(&seed) % LIVE, size = SMALLEST + rand_r(&seed) % (3 * SMALLEST);
        if (argc > 1 && i > 0) {
            live[slot] = malloc(size);
        } else {
            if (live[slot]) MPI_Free_mem(live[slot]);
            MPI_Alloc_mem(size, MPI_INFO_NULL, &live[slot]);
        }
        if (rank == 0) {
            memset(live[slot], i, size);
            MPI_Send(live[slot], size, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
        } else {
            MPI_Recv(live[slot], size, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            for (int at = 0; at < size; at++) wrong |= live[slot][at] != i;
        }
    }
    long during = registrations() - before;
    if (rank == 1) printf("registrations %ld, data %s\n", during, wrong ? "WRONG" : "right");
    for (int slot = 0; slot < LIVE; slot++)
        if (live[slot] && argc == 1) MPI_Free_mem(live[slot]);
    MPI_Finalize();
    return wrong;
}
