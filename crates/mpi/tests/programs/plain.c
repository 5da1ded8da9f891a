/* Allocates and frees as many bytes as each argument says. As a shared library, it is a Python module's MPI. */
#include <mpi.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    void *block;
    MPI_Init(NULL, NULL);
    for (int i = 1; i < argc; i++) {
        MPI_Alloc_mem(atol(argv[i]), MPI_INFO_NULL, &block);
        MPI_Free_mem(block);
    }
    return MPI_Finalize();
}
