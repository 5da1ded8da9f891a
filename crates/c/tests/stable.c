/* A stable arena on a device of callbacks that takes 8 MiB at once: ranges, blocks, leases and workers. */
#include <rdma_heap.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

#define CREATE(arena, ...) \
    rdma_heap_arena_create(&(rdma_heap_arena_options){__VA_ARGS__}, sizeof(rdma_heap_arena_options), arena)
#define STABLE(size) .reserve = (size), .limit = (size)

enum { BLOCK = 528000, STRIDE = 528384 };

static rdma_heap_nic *nic;
static rdma_heap_arena *tier;
static rdma_heap_device_keys keys;
static size_t registered;

/* The key is the first address. */
static int pin(void *context, void *addr, size_t len, unsigned access, size_t *key) {
    (void)context, (void)access;
    registered += len;
    *key = (size_t)addr;
    return 0;
}

static int unpin(void *context, size_t key) {
    (void)context, (void)key;
    return 0;
}

static void note(void *last, size_t done, size_t total) {
    CHECK(total == 20 * MIB && done > *(size_t *)last);
    *(size_t *)last = done;
}

static void blocks_are_numbered_and_lie_in_one_range_each(void) {
    rdma_heap_range ranges[3];
    size_t done = 0, count, stride, number, taken = 0;
    char *block, *last = NULL;
    CHECK(!CREATE(&tier, STABLE(20 * MIB), .block_size = BLOCK, .progress = note, .progress_context = &done));
    CHECK(done == 20 * MIB && registered == 20 * MIB);
    REFUSED(rdma_heap_arena_ranges(tier, NULL, 0, &count), ERANGE, "3 ranges");
    CHECK(count == 3 && !rdma_heap_arena_ranges(tier, ranges, 3, &count));
    CHECK(ranges[2].offset == 16 * MIB && ranges[2].length == 4 * MIB);
    CHECK(!rdma_heap_arena_blocks(tier, &stride, &count) && stride == STRIDE && count == 20 * MIB / STRIDE);
    NO_BLOCK(rdma_heap_arena_alloc(tier, BLOCK + 1, 0), EINVAL, "528000 bytes");
    for (; (block = rdma_heap_arena_alloc(tier, BLOCK, 0)); last = block, taken++) {
        CHECK(!rdma_heap_arena_block_number(tier, block + BLOCK - 1, &number));
        CHECK(block == (char *)ranges[0].addr + number * STRIDE);
        rdma_heap_range range = ranges[number * STRIDE / (8 * MIB)];
        CHECK(block + BLOCK <= (char *)range.addr + range.length);
        CHECK(!rdma_heap_device_register(nic, range.addr, range.length, RDMA_HEAP_LOCAL_WRITE, &keys));
        CHECK(keys.key == (size_t)range.addr && !keys.hold);
    }
    CHECK(taken == count - 2 && registered == 20 * MIB);
    REFUSED(rdma_heap_arena_block_number(tier, &done, &number), EINVAL, "none of this arena's blocks");

    const rdma_heap_lease *entry, *reader;
    REFUSED(rdma_heap_lease_create(last + 1, &entry), EINVAL, "not the start");
    CHECK(!rdma_heap_lease_create(last, &entry));
    reader = rdma_heap_lease_hold(entry);
    CHECK(rdma_heap_lease_holders(entry) == 2);
    rdma_heap_lease_release(entry);
    NO_BLOCK(rdma_heap_arena_alloc(tier, BLOCK, 0), EAGAIN, "limit");
    rdma_heap_lease_release(reader);
    CHECK(rdma_heap_arena_alloc(tier, BLOCK, 0) == last);
}

static void a_worker_registers_its_own_mapping(void) {
    int fd;
    CHECK(!CREATE(&tier, STABLE(6 * MIB), .flags = RDMA_HEAP_ARENA_SHARED) && !rdma_heap_arena_open_file(tier, 1, &fd));
    char *view = mmap(NULL, 6 * MIB, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, fd, 0);
    CHECK(!rdma_heap_device_register(nic, view, 6 * MIB, RDMA_HEAP_LOCAL_WRITE, &keys) && keys.key == (size_t)view);
    rdma_heap_device_release(&keys);
}

static void a_hidden_arena_is_not_in_a_child(void) {
    int status;
    CHECK(!CREATE(&tier, STABLE(2 * MIB), .flags = RDMA_HEAP_ARENA_HIDDEN));
    volatile char *block = rdma_heap_arena_alloc(tier, 100, 0);
    if (fork() == 0) {
        NO_BLOCK(rdma_heap_arena_alloc(tier, 100, 0), EPERM, "parent");
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
        exit(*block);
    }
    CHECK(wait(&status) > 0 && WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV);
}

static void options_that_make_no_sense_are_refused(void) {
    size_t count;
    unsigned nodes[] = {0, 1};
    REFUSED(CREATE(&tier, .limit = 4 * MIB, .block_size = BLOCK), EINVAL, "stable");
    REFUSED(CREATE(&tier, .numa_nodes = nodes, .numa_node_count = 2), EINVAL, "stable");
    REFUSED(CREATE(&tier, STABLE(2 * MIB), .numa_node_count = 2), EINVAL, "`numa_nodes`");
    REFUSED(CREATE(&tier, STABLE(MIB << 26)), ENOMEM, "the machine has");
    CHECK(!CREATE(&tier, .limit = 4 * MIB));
    REFUSED(rdma_heap_arena_ranges(tier, NULL, 0, &count), EINVAL, "stable");
    REFUSED(rdma_heap_arena_block_number(tier, NULL, &count), EINVAL, "`block_size`");
}

int main(void) {
    CHECK(!ATTACH(&nic, .kind = RDMA_HEAP_CALLBACKS, .register_memory = pin, .deregister_memory = unpin,
                  .max_len = 8 * MIB));
    blocks_are_numbered_and_lie_in_one_range_each();
    a_worker_registers_its_own_mapping();
    a_hidden_arena_is_not_in_a_child();
    options_that_make_no_sense_are_refused();
}
