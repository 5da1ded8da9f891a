/* Two ranks send 12 buffers of each kind, for --observe to tell apart. In the guest. */
#include <mpi.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { SIZE = 128 << 10, COUNT = 12 };

static void send(char *buffer) {
    int rank;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank == 0) MPI_Send(buffer, SIZE, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
    else MPI_Recv(buffer, SIZE, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

int main(void) {
    static char fixed[COUNT][2 * SIZE];
    char *block;
    MPI_Win windows[COUNT];
    MPI_Init(NULL, NULL);
    for (int i = 0; i < COUNT; i++) {
        send(malloc(2 * SIZE));
        MPI_Alloc_mem(2 * SIZE, MPI_INFO_NULL, &block);
        send(block);
        send(fixed[i]);
        send(mmap(NULL, 2 * SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
        MPI_Win_create(malloc(2 * SIZE), SIZE, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &windows[i]);
    }
    for (int i = 0; i < COUNT; i++) MPI_Win_free(&windows[i]);
    MPI_Finalize();
}
