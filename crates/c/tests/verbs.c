/* Keys on a real protection domain, held against the kernel's counts. Runs in the guest. */
#include <infiniband/verbs.h>
#include <rdma_heap.h>
#include <sys/mman.h>

#include "check.h"

static rdma_heap_nic *nic;

static rdma_heap_keys keys_for(const void *addr, size_t len, unsigned access) {
    rdma_heap_keys keys;
    CHECK(rdma_heap_register(nic, addr, len, access, &keys) == 0 || !puts(rdma_heap_last_error()));
    return keys;
}

static void the_heap_is_registered_once(void) {
    long before = kernel_registrations();
    for (size_t size = 1; size < 4 * MIB; size *= 3) {
        char *block = rdma_heap_alloc(size, 0);
        rdma_heap_keys keys = keys_for(block + size / 2, size - size / 2, IBV_ACCESS_LOCAL_WRITE);
        CHECK(keys.lkey != 0);
        rdma_heap_release(&keys);
        rdma_heap_free(block);
    }
    CHECK(kernel_registrations() == before);
}

static void foreign_memory_is_cached_until_it_is_unmapped(void) {
    rdma_heap_cache_stats cache;
    long before = kernel_registrations();
    char *pages = mmap(NULL, MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (int round = 1; round <= 3; round++) {
        for (int i = 0; i < 5; i++) {
            rdma_heap_keys keys = keys_for(pages, MIB, 0);
            rdma_heap_release(&keys);
            rdma_heap_release(&keys);
        }
        CHECK(kernel_registrations() == before + round);
        if (round == 1) CHECK(rdma_heap_invalidate(nic, pages, 1) == 0);
        else CHECK(mmap(pages, MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == pages);
    }
    CHECK(rdma_heap_get_cache_stats(nic, &cache, sizeof cache) == 0);
    CHECK(cache.watching && cache.hits == 12 && cache.misses == 3);
}

static void remote_rights_end_with_their_keys(void) {
    char *block = rdma_heap_alloc(MIB, 4096);
    rdma_heap_keys local = keys_for(block, MIB, 0), remote = keys_for(block, MIB, IBV_ACCESS_REMOTE_READ);
    size_t held = pinned();
    CHECK(remote.rkey != local.rkey);
    REFUSED(rdma_heap_detach(nic), EBUSY, "still held");
    rdma_heap_release(&remote);
    rdma_heap_release(&local);
    CHECK(pinned() <= held - MIB);
    rdma_heap_free(block);
}

static void an_exposed_arena_has_keys_of_its_own(void) {
    rdma_heap_arena_options options = {
        .reserve = 2 * MIB, .expose = &nic, .expose_count = 1, .access = RDMA_HEAP_REMOTE_WRITE};
    rdma_heap_arena *arena;
    CHECK(rdma_heap_arena_create(&options, sizeof options, &arena) == 0);
    long before = kernel_registrations();
    void *mailbox = rdma_heap_arena_alloc(arena, 64, 0), *plain = rdma_heap_alloc(64, 0);
    CHECK(keys_for(mailbox, 64, 0).rkey != keys_for(plain, 64, 0).rkey && kernel_registrations() == before);

    /* A device that the arena does not name has local keys for it, even if it comes later. */
    rdma_heap_nic *other;
    rdma_heap_keys keys;
    rdma_heap_cache_stats cache;
    struct ibv_pd *pd = ibv_alloc_pd(ibv_open_device(*ibv_get_device_list(NULL)));
    CHECK(rdma_heap_attach(pd, &other) == 0);
    before = kernel_registrations();
    CHECK(rdma_heap_register(other, mailbox, 64, 0, &keys) == 0 && !keys.hold && kernel_registrations() == before);
    CHECK(rdma_heap_get_cache_stats(other, &cache, sizeof cache) == 0 && cache.misses == 0);
    rdma_heap_release(&keys);
    CHECK(rdma_heap_detach(other) == 0 && ibv_dealloc_pd(pd) == 0);

    rdma_heap_free(mailbox);
    rdma_heap_arena_destroy(arena);
}

static void a_tenant_pins_what_it_uses_and_nothing_after_a_revocation(void) {
    rdma_heap_nic *tenant;
    rdma_heap_arena *arena;
    rdma_heap_keys before, after;
    rdma_heap_arena_options options = {
        .limit = 32 << 10, .expose = &tenant, .expose_count = 1, .access = RDMA_HEAP_REMOTE_WRITE};
    struct ibv_pd *pd = ibv_alloc_pd(ibv_open_device(*ibv_get_device_list(NULL)));
    rdma_heap_trim();
    size_t others = pinned();
    CHECK(ATTACH(&tenant, .pd = pd, .flags = RDMA_HEAP_ATTACH_LAZILY) == 0 && pinned() == others);
    CHECK(rdma_heap_arena_create(&options, sizeof options, &arena) == 0);
    char *mailbox = memset(rdma_heap_arena_alloc(arena, 4096, 0), 7, 4096);
    /* The program's own device has local access. */
    others += 64 << 10;
    CHECK(rdma_heap_register(tenant, mailbox, 4096, 0, &before) == 0 && pinned() == others + (64 << 10));
    rdma_heap_release(&before);

    CHECK(rdma_heap_arena_revoke(arena) == 0 && pinned() == others && is_filled(mailbox, 7, 4096));
    NO_BLOCK(rdma_heap_arena_alloc(arena, 4096, 0), EKEYREVOKED, "revoked");
    CHECK(rdma_heap_register(tenant, mailbox, 4096, 0, &after) == 0 && pinned() > others);
    rdma_heap_release(&after);
    rdma_heap_free(mailbox);
    rdma_heap_arena_destroy(arena);
    CHECK(rdma_heap_detach(tenant) == 0 && ibv_dealloc_pd(pd) == 0);
}

static void bad_ranges_and_flags_are_errors(void) {
    static const char constant[] = "read-only";
    rdma_heap_keys keys;
    rdma_heap_fabric_keys fabric_keys;
    char *block = rdma_heap_alloc(64, 0);
    REFUSED(rdma_heap_register(nic, block, 64, IBV_ACCESS_MW_BIND, &keys), EINVAL, "0x10");
    REFUSED(rdma_heap_register(nic, NULL, 64, 0, &keys), EINVAL, "pointer");
    REFUSED(rdma_heap_register(nic, block, SIZE_MAX, 0, &keys), EINVAL, "length");
    REFUSED(rdma_heap_register(nic, block, 1024 * MIB, 0, &keys), EFAULT, "length");
    REFUSED(rdma_heap_register(nic, constant, 4, IBV_ACCESS_LOCAL_WRITE, &keys), EINVAL, "read-only");
    REFUSED(rdma_heap_fabric_register(nic, block, 64, 0, &fabric_keys), EINVAL, "rdma_heap_register");
    keys = keys_for(NULL, 0, 0);
    rdma_heap_release(&keys);
}

static void the_best_device_follows_the_variable_and_never_overflows_its_buffer(void) {
    char name[5];
    CHECK(rdma_heap_best_device(name, 5) == 0 && !strcmp(name, "rxe0"));
    REFUSED(rdma_heap_best_device(name, 4), ERANGE, "5 bytes");
    CHECK(name[0] == 0);
    REFUSED(rdma_heap_best_device(NULL, 5), EINVAL, "NULL");
    REFUSED(rdma_heap_best_device(NULL, 0), ERANGE, "is 0");
    CHECK(!setenv("RDMA_HEAP_DEVICE", "rxe1", 1) && rdma_heap_best_device(name, 5) == 0 && !strcmp(name, "rxe1"));
    setenv("RDMA_HEAP_DEVICE", "rxe9", 1);
    REFUSED(rdma_heap_best_device(name, 5), ENODEV, "RDMA_HEAP_DEVICE");
    unsetenv("RDMA_HEAP_DEVICE");
}

int main(void) {
    the_best_device_follows_the_variable_and_never_overflows_its_buffer();
    CHECK(RDMA_HEAP_LOCAL_WRITE == IBV_ACCESS_LOCAL_WRITE && RDMA_HEAP_REMOTE_WRITE == IBV_ACCESS_REMOTE_WRITE);
    CHECK(RDMA_HEAP_REMOTE_READ == IBV_ACCESS_REMOTE_READ && RDMA_HEAP_REMOTE_ATOMIC == IBV_ACCESS_REMOTE_ATOMIC);
    struct ibv_pd *pd = ibv_alloc_pd(ibv_open_device(*ibv_get_device_list(NULL)));
    long before = kernel_registrations();
    CHECK(rdma_heap_attach(pd, &nic) == 0 && kernel_registrations() == before + 1);
    CHECK(rdma_heap_watch_foreign(nic) == 0);
    the_heap_is_registered_once();
    a_tenant_pins_what_it_uses_and_nothing_after_a_revocation();
    foreign_memory_is_cached_until_it_is_unmapped();
    REFUSED(rdma_heap_watch_foreign(nic), EBUSY, "in use");
    remote_rights_end_with_their_keys();
    an_exposed_arena_has_keys_of_its_own();
    bad_ranges_and_flags_are_errors();
    CHECK(rdma_heap_detach(nic) == 0 && pinned() == 0 && ibv_dealloc_pd(pd) == 0);
}
