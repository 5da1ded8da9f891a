/* How much is pinned beyond what UCX asks for, by the guest kernel's counts. One rank, off RDMA as for views.c, with
 * no CAP_IPC_LOCK, no limit to begin with, RDMA_HEAP_PAGES=base and RDMA_HEAP_UPKEEP=0. */
#include <infiniband/verbs.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "pools.h"
#include "as_ucx.h"

enum { LITTLE = 16 << 10, BLOCKS = 60 };

static struct ibv_pd *pd;

static struct ibv_mr *ask(void *addr, size_t length) {
    return as_ucx(pd, addr, length, (uintptr_t)addr, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ);
}

static int is_view(struct ibv_mr *mr) { return mr->handle == UINT32_MAX; }

static char *other_memory(size_t size) {
    return mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

static void an_untouched_neighbour_is_left_for_its_first_touch(void) {
    char *sent = memset(take(2 * MIB), 1, 2 * MIB), *neighbour = take(4 * MIB);
    unsigned char has_page;
    CHECK(neighbour > sent && neighbour < sent + 12 * MIB);
    struct ibv_mr *view = ask(sent, 2 * MIB);
    CHECK(is_view(view) && !mincore(neighbour + 2 * MIB, 1, &has_page) && !has_page);
    ibv_dereg_mr(view), give(sent), give(neighbour);
}

static void a_little_of_a_large_block_pins_a_little(void) {
    char *block = memset(take(40 * MIB), 1, 40 * MIB);
    struct ibv_mr *little = ask(block, LITTLE);
    CHECK(little && pinned() <= 18 * MIB);
    struct ibv_mr *most = ask(block, 30 * MIB);
    CHECK(is_view(most));
    ibv_dereg_mr(little), ibv_dereg_mr(most), give(block);
}

/* Asks for a little of each of many blocks, and keeps the answers as UCX would. Returns the bytes pinned. */
static size_t scatter(void (*meanwhile)(void)) {
    char *blocks[BLOCKS];
    struct ibv_mr *regions[BLOCKS];
    for (int i = 0; i < BLOCKS; i++) CHECK(regions[i] = ask(blocks[i] = take(2 * MIB), LITTLE));
    CHECK(is_view(regions[0]) && !is_view(regions[BLOCKS - 1]));
    size_t during = pinned();
    meanwhile();
    for (int i = 0; i < BLOCKS; i++) ibv_dereg_mr(regions[i]), give(blocks[i]);
    return during;
}

static size_t resident_before;

static void little_more_is_resident(void) { CHECK(resident() <= resident_before + 35 * MIB); }

static void many_sparse_blocks_do_not_become_resident(void) {
    resident_before = resident();
    scatter(little_more_is_resident);
}

static void nearly_all_of_the_limit_is_left(void) {
    struct ibv_mr *region = ask(other_memory(28 * MIB), 28 * MIB);
    CHECK(region && !ibv_dereg_mr(region));
}

static void scattered_messages_take_a_sixteenth_of_the_limit(void) {
    CHECK(scatter(nearly_all_of_the_limit_is_left) <= 3 * MIB);
}

static void a_registration_goes_for_room_only_when_it_has_no_view(void) {
    char *block = take(20 * MIB), *other = other_memory(20 * MIB);
    struct ibv_mr *view = ask(block, 20 * MIB);
    CHECK(is_view(view) && !ask(other, 20 * MIB) && errno == ENOMEM && pinned() == 20 * MIB);
    ibv_dereg_mr(view);
    struct ibv_mr *region = ask(other, 20 * MIB);
    CHECK(region && pinned() == 20 * MIB);
    /* Now it is ours that does not fit, which is said. */
    CHECK(!ask(block, 20 * MIB) && errno == ENOMEM && !ibv_dereg_mr(region));
    CHECK(is_view(view = ask(block, 20 * MIB)) && !ibv_dereg_mr(view));
    give(block);
}

int main(int argc, char **argv) {
    CHECK(!MPI_Init(&argc, &argv));
    struct ibv_context *device = ibv_open_device(*ibv_get_device_list(NULL));
    void (*tests[])(void) = {
        an_untouched_neighbour_is_left_for_its_first_touch,
        a_little_of_a_large_block_pins_a_little,
        many_sparse_blocks_do_not_become_resident,
        scattered_messages_take_a_sixteenth_of_the_limit,
        a_registration_goes_for_room_only_when_it_has_no_view,
    };
    for (int i = 0; i < 5; i++) {
        if (i == 3) CHECK(!setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){32 * MIB, 32 * MIB}));
        pd = domain_as_mpi(device);
        tests[i]();
        CHECK(!ibv_dealloc_pd(pd) && pinned() == 0);
        rdma_heap_trim();
    }
    MPI_Finalize();
}
