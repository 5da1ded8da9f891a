/* Jobs that fit their limits without the library must fit them with it. Two ranks over RDMA, in the guest, with
 * RDMA_HEAP_UPKEEP=0, so that nothing goes merely because time has passed, and RDMA_HEAP_WINDOWS=1. */
#include <sys/mman.h>
#include <sys/resource.h>

#include "pools.h"

enum { MESSAGE = 256 << 10 };

static int rank, sent;

static void send_from(char *buffer) {
    int byte = 1 + sent++ % 251;
    if (rank == 0) MPI_Send(memset(buffer, byte, MESSAGE), MESSAGE, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
    else MPI_Recv(buffer, MESSAGE, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    CHECK(is_filled(buffer, byte, MESSAGE));
}

/* Has MPI register all of a buffer, but moves only its end, since the guest is slow. Returns the bytes pinned. */
static size_t put_through_a_window(char *buffer, size_t size) {
    MPI_Win window;
    char tail[64];
    MPI_Win_create(buffer, size, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    size_t during = pinned();
    memset(tail, 1 + sent++ % 251, sizeof tail);
    MPI_Win_fence(0, window);
    MPI_Put(tail, sizeof tail, MPI_BYTE, 1 - rank, size - sizeof tail, sizeof tail, MPI_BYTE, window);
    MPI_Win_fence(0, window);
    CHECK(is_filled(buffer + size - sizeof tail, tail[0], sizeof tail));
    MPI_Win_free(&window);
    return during;
}

static void with_other_memory(size_t size) {
    char *other = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    put_through_a_window(other, size);
    munmap(other, size);
}

static void a_small_message_leaves_room_for_a_window(void) {
    static char foreign[MESSAGE];
    send_from(foreign);
    char *block = take(MESSAGE);
    size_t before = pinned();
    send_from(block);
    CHECK(pinned() == before + 2 * MIB);
    with_other_memory(32 * MIB);
    give(block);
}

static void idle_memory_goes_when_mpi_needs_the_room(void) {
    char *block = take(40 * MIB);
    CHECK(put_through_a_window(block, 40 * MIB) + 40 * MIB > 128 * MIB);
    give(block);
    CHECK(pinned() + 40 * MIB > 128 * MIB);
    with_other_memory(40 * MIB);
}

static void a_little_of_a_large_block_leaves_the_rest_untouched(void) {
    size_t before = resident();
    char *block = take(512 * MIB);
    send_from(block + 100 * MIB);
    CHECK(resident() < before + 8 * MIB);
    give(block);
}

static void a_growing_buffer_does_not_keep_its_old_selves_pinned(void) {
    size_t before = pinned(), most = 0, size;
    for (size = 12 * MIB; size <= 48 * MIB; size += 4 * MIB) {
        char *block = take(size);
        size_t during = put_through_a_window(block, size);
        CHECK(during >= size);
        most = during > most ? during : most;
        give(block);
    }
    printf("a buffer that grew to 48 MiB had %zu MiB pinned\n", (most - before) / MIB);
    CHECK(most <= before + (48 + 16) * MIB);
}

/* Takes "memlock" under a limit of 128 MiB, and otherwise nothing. */
int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (argc > 1) {
        a_small_message_leaves_room_for_a_window();
        idle_memory_goes_when_mpi_needs_the_room();
    } else {
        with_other_memory(MIB);
        send_from(malloc(MESSAGE));
        a_little_of_a_large_block_leaves_the_rest_untouched();
        a_growing_buffer_does_not_keep_its_old_selves_pinned();
    }
    MPI_Finalize();
}
