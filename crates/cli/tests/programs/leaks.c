/* leaks SECONDS [MIB]: each rank builds a mesh, and a matrix after a third of the time. Rank 2 also leaks this many MiB a
 * second. All of it goes through a wrapper, and is touched. */
#include <mpi.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)

static void *solver_malloc(size_t size) { return memset(malloc(size), 1, size); }
static void *build_mesh(void) { return solver_malloc(24 * MIB); }
static void *build_matrix(void) { return solver_malloc(16 * MIB); }
static void *keep_history(size_t size) { return solver_malloc(size); }

int main(int count, char **arguments) {
    int rank, steps = 10 * atoi(arguments[1]), leak = count > 2 ? atoi(arguments[2]) : 0;
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    build_mesh();
    for (int step = 0; step < steps; step++) {
        if (step == steps / 3) build_matrix();
        if (rank == 2 && leak) keep_history(leak * MIB / 10);
        usleep(100000);
    }
    MPI_Finalize();
}
