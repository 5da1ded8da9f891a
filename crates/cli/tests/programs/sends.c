/* An ordinary MPI program, in which rank 1 posts 40,000 small sends before it waits for any. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { MESSAGES = 40000 };

static int *make_values(void) {
    int *values = malloc(MESSAGES * sizeof *values);
    for (int i = 0; i < MESSAGES; i++) values[i] = i;
    return values;
}

static void send_values(const int *values) {
    MPI_Request *requests = malloc(MESSAGES * sizeof *requests);
    for (int i = 0; i < MESSAGES; i++) MPI_Issend(&values[i], 1, MPI_INT, 0, 0, MPI_COMM_WORLD, &requests[i]);
    MPI_Barrier(MPI_COMM_WORLD);
    for (int i = 0; i < MESSAGES; i++) MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
    free(requests);
}

static void receive_values(const int *values) {
    int right = 0;
    MPI_Barrier(MPI_COMM_WORLD);
    for (int i = 0, value; i < MESSAGES; i++) {
        MPI_Recv(&value, 1, MPI_INT, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        right += value == values[i];
    }
    printf("%d messages are right\n", right);
}

int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    int *values = make_values();
    if (rank == 0) receive_values(values);
    if (rank == 1) send_values(values);
    free(values);
    MPI_Finalize();
}
