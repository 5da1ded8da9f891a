/* Which requests get a view, and what a view is like, held against the guest kernel's counts.
 * MPI itself must be kept off RDMA: UCX registers pools of its own from a thread, at any moment. */
#include <infiniband/verbs.h>
#include <mpi.h>
#include <rdma_heap.h>

#include "check.h"
#include "as_ucx.h"

enum { ALL = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC };

static struct ibv_pd *pd;

static char *alloc(size_t size) {
    char *block;
    CHECK(MPI_Alloc_mem(size, MPI_INFO_NULL, &block) == MPI_SUCCESS);
    return block;
}

static struct ibv_mr *ask(void *addr, size_t length, unsigned flags) {
    return as_ucx(pd, addr, length, (uintptr_t)addr, flags);
}

/* Ends the region, if there is one. */
static int was_view(struct ibv_mr *mr) {
    int is_view = mr && mr->handle == UINT32_MAX;
    CHECK(!mr || ibv_dereg_mr(mr) == 0);
    return is_view;
}

static void views_share_one_registration_for_each_set_of_flags(void) {
    long before = kernel_registrations();
    char *one = alloc(5000), *other = alloc(MIB);
    struct ibv_mr *first = ask(one + 8, 100, ALL), *second = ask(other, MIB, ALL);
    CHECK(kernel_registrations() == before + 1 && first->lkey == second->lkey && first->rkey == second->rkey);
    CHECK(first->addr == one + 8 && first->length == 100 && first->pd == pd && first->context == pd->context);
    CHECK(is_filled(first + 1, 0, 128));
    struct ibv_mr *weaker = ask(one, 100, IBV_ACCESS_REMOTE_READ);
    struct ibv_mr *relaxed = ask(one, 100, ALL | IBV_ACCESS_RELAXED_ORDERING);
    CHECK(kernel_registrations() == before + 3 && weaker->rkey != first->rkey && relaxed->rkey != first->rkey);
    CHECK(ibv_rereg_mr(first, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, 0) == IBV_REREG_MR_ERR_INPUT);
    CHECK(was_view(first) && was_view(second) && was_view(weaker) && was_view(relaxed));
    for (int size = 1; size <= 100000; size++) {
        char *block = alloc(size % 101);
        CHECK((size % 1000 || was_view(ask(block, 1, ALL))) && !MPI_Free_mem(block));
    }
    CHECK(kernel_registrations() == before + 3);
}

static void every_other_request_passes_through(void) {
    rdma_heap_arena *placed;
    rdma_heap_arena_options options = {.pages = RDMA_HEAP_PAGES_BASE};
    CHECK(!rdma_heap_arena_create(&options, sizeof options, &placed));
    char *block = alloc(MIB);
    long before = kernel_registrations();
    CHECK(!was_view(ibv_reg_mr(pd, block, MIB, ALL)) && kernel_registrations() == before + 1);
    CHECK(!was_view(ask(malloc(100), 100, ALL)));
    CHECK(!was_view(ask(rdma_heap_alloc(100, 0), 100, ALL)));
    CHECK(!was_view(ask(rdma_heap_arena_alloc(placed, 100, 0), 100, ALL)));
    CHECK(!was_view(ask(block, MIB, ALL | IBV_ACCESS_MW_BIND)));
    CHECK(!was_view(as_ucx(pd, block, MIB, (uintptr_t)block + MIB, ALL)));
    CHECK(kernel_registrations() == before + 6);
    CHECK(!was_view(ask(block, 0, ALL)) && !was_view(ask(block, 1024 * MIB, ALL)) && !was_view(ask(block, SIZE_MAX, ALL)));
    CHECK(!was_view(ask(block, MIB, ALL | IBV_ACCESS_ON_DEMAND)) && !was_view(ask(block, MIB, ALL | 1 << 25)));
    CHECK(!ask(block, MIB, IBV_ACCESS_REMOTE_WRITE) && errno == EINVAL);
}

/* NIXL's UCX is such a one, and its peers are not the job's ranks. */
static void a_domain_that_mpi_did_not_make_gets_no_views(void) {
    struct ibv_pd *other = ibv_alloc_pd(pd->context);
    char *block = alloc(MIB);
    CHECK(was_view(ask(block, MIB, ALL)));
    struct ibv_mr *region = as_ucx(other, block, MIB, (uintptr_t)block, ALL);
    CHECK(region && !was_view(region) && !ibv_dealloc_pd(other) && !MPI_Free_mem(block));
}

static void a_view_keeps_its_addresses_out_of_use_but_no_pages(void) {
    size_t before = pinned();
    char *block = alloc(80 * MIB);
    struct ibv_mr *view = ask(block, 80 * MIB, ALL);
    CHECK(pinned() == before + 80 * MIB && !MPI_Free_mem(block));
    rdma_heap_trim();
    char *next = alloc(80 * MIB);
    CHECK(pinned() == before && (next >= block + 80 * MIB || next + 80 * MIB <= block) && !MPI_Free_mem(next));
    rdma_heap_trim();
    CHECK(was_view(view) && alloc(80 * MIB) == block);
}

int main(int argc, char **argv) {
    int ranks;
    CHECK(!MPI_Init(&argc, &argv) && !MPI_Comm_size(MPI_COMM_WORLD, &ranks) && ranks == 1);
    CHECK(pinned() == 0);
    pd = domain_as_mpi(ibv_open_device(*ibv_get_device_list(NULL)));
    views_share_one_registration_for_each_set_of_flags();
    every_other_request_passes_through();
    a_domain_that_mpi_did_not_make_gets_no_views();
    a_view_keeps_its_addresses_out_of_use_but_no_pages();
    CHECK(ibv_dealloc_pd(pd) == 0);
    CHECK(pinned() == 0);
    MPI_Finalize();
}
