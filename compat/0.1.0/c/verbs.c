/* Keys on a real protection domain. Run it with RDMA_HEAP_INITIAL=16M RDMA_HEAP_LIMIT=16M RDMA_HEAP_NUMA_NODE=0. */
#include <infiniband/verbs.h>
#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "check.h"

static rdma_heap_nic *nic;

static void a_preallocated_heap_is_one_registration(void) {
    for (size_t size = 1; size < 4 * MIB; size *= 3) {
        rdma_heap_keys keys;
        char *block = rdma_heap_alloc(size, 0);
        CHECK(!rdma_heap_register(nic, block, size, IBV_ACCESS_LOCAL_WRITE, &keys) && keys.lkey != 0);
        rdma_heap_release(&keys);
        rdma_heap_free(block);
    }
    CHECK(stats().registrations == 1 && stats().registrations_made == 1 && stats().registered.current == 16 * MIB);
}

static void the_heap_prefers_its_node(void) {
    int policy;
    unsigned long nodes[16];
    CHECK(!syscall(SYS_get_mempolicy, &policy, nodes, 8 * sizeof nodes, rdma_heap_alloc(64, 0), MPOL_F_ADDR));
    CHECK(policy != MPOL_DEFAULT && nodes[0] == 1);
}

static void foreign_memory_is_cached_until_it_is_invalidated(void) {
    rdma_heap_cache_stats cache;
    rdma_heap_keys keys;
    char *foreign = memset(malloc(MIB), 1, MIB);
    for (int i = 0; i < 4; i++) {
        CHECK(!rdma_heap_register(nic, foreign, MIB, 0, &keys));
        rdma_heap_release(&keys);
    }
    CHECK(!rdma_heap_get_cache_stats(nic, &cache, sizeof cache) && cache.watching == 1);
    CHECK(cache.hits == 3 && cache.misses == 1 && cache.entries == 1 && cache.bytes >= MIB);
    CHECK(!rdma_heap_invalidate(nic, foreign, 1) && !rdma_heap_register(nic, foreign, MIB, 0, &keys));
    CHECK(!rdma_heap_get_cache_stats(nic, &cache, sizeof cache) && cache.misses == 2);
    rdma_heap_release(&keys);
}

static void held_keys_keep_the_device_attached(void) {
    rdma_heap_keys local, remote;
    char *block = rdma_heap_alloc(4096, 0);
    CHECK(!rdma_heap_register(nic, block, 4096, 0, &local));
    CHECK(!rdma_heap_register(nic, block, 4096, IBV_ACCESS_REMOTE_READ, &remote));
    CHECK(remote.hold && remote.rkey != local.rkey && rdma_heap_detach(nic) == EBUSY);
    rdma_heap_release(&remote);
    rdma_heap_release(&remote);
    rdma_heap_release(&local);
}

int main(void) {
    struct ibv_device **devices = ibv_get_device_list(NULL);
    CHECK(devices && *devices);
    struct ibv_pd *pd = ibv_alloc_pd(ibv_open_device(*devices));
    CHECK(!rdma_heap_check_settings() && !rdma_heap_attach(pd, &nic));
    a_preallocated_heap_is_one_registration();
    the_heap_prefers_its_node();
    foreign_memory_is_cached_until_it_is_invalidated();
    held_keys_keep_the_device_attached();
    CHECK(!rdma_heap_detach(nic) && !ibv_dealloc_pd(pd));
}
