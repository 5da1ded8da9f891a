/* Allocating, arenas and statistics, with no device. Misuse must change nothing. */
#include <pthread.h>
#include <rdma_heap.h>
#include <unistd.h>

#include "check.h"

static rdma_heap_stats stats(void) {
    rdma_heap_stats now;
    CHECK(rdma_heap_get_stats(&now, sizeof now) == 0);
    return now;
}

static void every_size_and_alignment_is_honoured(void) {
    size_t sizes[] = {0, 1, 17, 4096, 40000, 3 * MIB};
    for (size_t align = 0; align <= RDMA_HEAP_MAX_ALIGN; align = align ? align * 4 : 1) {
        for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
            char *block = rdma_heap_alloc(sizes[i], align);
            CHECK(block && is_aligned(block, align > 16 ? align : 16));
            CHECK((size_t)(block - (char *)rdma_heap_base()) < rdma_heap_size());
            CHECK(rdma_heap_usable_size(block) >= sizes[i] + !sizes[i]);
            memset(block, 0xff, rdma_heap_usable_size(block));
            rdma_heap_free(block);
            block = rdma_heap_alloc_zeroed(sizes[i], align);
            CHECK(block && is_filled(block, 0, sizes[i]));
            rdma_heap_free(block);
        }
    }
}

static void realloc_keeps_the_bytes_even_when_it_fails(void) {
    char *block = rdma_heap_realloc(NULL, 10, 0);
    memset(block, 7, 10);
    for (size_t size = 10; size < 20 * MIB; size *= 5) {
        block = rdma_heap_realloc(block, 5 * size, 256);
        CHECK(block && is_aligned(block, 256) && is_filled(block, 7, size));
        memset(block, 7, 5 * size);
    }
    NO_BLOCK(rdma_heap_realloc(block, SIZE_MAX / 4, 0), ENOMEM, "");
    NO_BLOCK(rdma_heap_realloc(block + 16, 100, 0), EINVAL, "not the start");
    block = rdma_heap_realloc(block, 3, 0);
    CHECK(block && is_filled(block, 7, 3));
    rdma_heap_free(block);
}

static void impossible_requests_are_errors(void) {
    NO_BLOCK(rdma_heap_alloc(8, 24), EINVAL, "not 24");
    NO_BLOCK(rdma_heap_alloc(8, 2 * RDMA_HEAP_MAX_ALIGN), EINVAL, "4 GiB");
    NO_BLOCK(rdma_heap_alloc(SIZE_MAX, 0), ENOMEM, "negative");
    NO_BLOCK(rdma_heap_alloc_zeroed(SIZE_MAX / 2 - 100, 4096), ENOMEM, "");
    NO_BLOCK(rdma_heap_alloc(SIZE_MAX / 2 - 100, 0), ENOMEM, "");
}

static void a_bad_free_is_diagnosed_and_changes_nothing(void) {
    size_t sizes[] = {64, MIB};
    for (int i = 0; i < 2; i++) {
        char on_stack, *foreign = malloc(64), *block = rdma_heap_alloc(sizes[i], 0);
        uint64_t in_use = stats().in_use.current;
        errno = EINTR;
        rdma_heap_free(NULL);
        rdma_heap_free(&on_stack);
        SAID("did not come from this heap");
        rdma_heap_free(block + 16);
        SAID("not the start");
        rdma_heap_free(foreign);
        SAID("did not come from this heap");
        rdma_heap_free((char *)rdma_heap_base() + rdma_heap_size() / 4);
        SAID("not the start");
        CHECK(errno == EINTR && stats().in_use.current == in_use);
        CHECK(!rdma_heap_usable_size(NULL) && !rdma_heap_usable_size(foreign) && !rdma_heap_usable_size(block + 1));
        rdma_heap_free(block);
        rdma_heap_free(block);
        SAID("already freed");
        CHECK(rdma_heap_alloc(sizes[i], 0) != rdma_heap_alloc(sizes[i], 0));
        free(foreign);
    }
}

static void null_handles_are_errors(void) {
    rdma_heap_nic *nic = (rdma_heap_nic *)1;
    rdma_heap_keys keys = {1, 1, &keys};
    rdma_heap_fabric_keys fabric_keys = {0};
    rdma_heap_cache_stats cache;
    REFUSED(rdma_heap_attach(NULL, &nic), EINVAL, "ibv_alloc_pd");
    CHECK(nic == NULL);
    REFUSED(rdma_heap_attach(NULL, NULL), EINVAL, "`nic` is NULL");
    REFUSED(rdma_heap_fabric_attach(NULL, NULL, 0, &nic), EINVAL, "fi_domain");
    REFUSED(rdma_heap_register(NULL, &keys, 1, 0, NULL), EINVAL, "`keys` is NULL");
    REFUSED(rdma_heap_register(NULL, &keys, 1, 0, &keys), EINVAL, "`nic` is NULL");
    REFUSED(rdma_heap_detach(NULL), EINVAL, "`nic` is NULL");
    REFUSED(rdma_heap_invalidate(NULL, &keys, 1), EINVAL, "`nic` is NULL");
    REFUSED(rdma_heap_get_cache_stats(NULL, &cache, sizeof cache), EINVAL, "`nic` is NULL");
    REFUSED(rdma_heap_get_stats(NULL, sizeof(rdma_heap_stats)), EINVAL, "`stats` is NULL");
    REFUSED(rdma_heap_arena_create(NULL, 0, NULL), EINVAL, "`arena` is NULL");
    NO_BLOCK(rdma_heap_arena_alloc(NULL, 1, 0), EINVAL, "`arena` is NULL");
    rdma_heap_release(&keys);
    rdma_heap_release(NULL);
    rdma_heap_fabric_release(&fabric_keys);
    rdma_heap_arena_destroy(NULL);
}

static void *free_soon(void *block) {
    CHECK(*rdma_heap_last_error() == 0);
    usleep(50000);
    rdma_heap_free(block);
    return NULL;
}

static void an_arena_keeps_its_limit_and_its_blocks_outlive_it(void) {
    rdma_heap_arena_options options = {.name = "sends", .limit = 4 * MIB};
    rdma_heap_arena *arena;
    rdma_heap_arena_stats now;
    pthread_t thread;
    CHECK(rdma_heap_arena_create(&options, sizeof options, &arena) == 0);
    char *block = rdma_heap_arena_alloc(arena, 3 * MIB, 0);
    NO_BLOCK(rdma_heap_arena_alloc(arena, 2 * MIB, 0), EAGAIN, "sends");
    NO_BLOCK(rdma_heap_arena_alloc(arena, 5 * MIB, 0), EINVAL, "never");
    NO_BLOCK(rdma_heap_arena_alloc_timeout(arena, 2 * MIB, 0, 10), ETIMEDOUT, "timed out");
    CHECK(rdma_heap_get_arena_stats(arena, &now, sizeof now) == 0);
    CHECK(now.in_use.current == 3 * MIB && now.limit == 4 * MIB && now.refusals == 3);
    CHECK(pthread_create(&thread, NULL, free_soon, block) == 0);
    CHECK((block = rdma_heap_arena_alloc_timeout(arena, 2 * MIB, 0, UINT64_MAX)) && pthread_join(thread, NULL) == 0);
    NO_BLOCK(rdma_heap_realloc(block, 5 * MIB, 0), EINVAL, "sends");
    rdma_heap_arena_destroy(arena);
    memset(block, 1, 2 * MIB);
    rdma_heap_free(block);
}

static void arena_options_are_checked(void) {
    rdma_heap_arena *arena;
    rdma_heap_nic *none = NULL;
#define CREATE(...) \
    rdma_heap_arena_create(&(rdma_heap_arena_options){__VA_ARGS__}, sizeof(rdma_heap_arena_options), &arena)
    REFUSED(CREATE(.pages = 99), EINVAL, "99");
    REFUSED(CREATE(.flags = 0x60), EINVAL, "0x60");
    REFUSED(CREATE(.numa_node = 1), EINVAL, "RDMA_HEAP_ARENA_NUMA_NODE");
    REFUSED(CREATE(.access = RDMA_HEAP_REMOTE_READ), EINVAL, "expose");
    REFUSED(CREATE(.expose_count = 1), EINVAL, "`expose` is NULL");
    REFUSED(CREATE(.expose = &none, .expose_count = 1), EINVAL, "`expose[]` is NULL");
    REFUSED(CREATE(.reserve = 2 * MIB, .limit = MIB), EINVAL, "above its limit");
    CHECK(CREATE(.fixed_offset = 8 * MIB, .fixed_size = 8 * MIB, .pages = RDMA_HEAP_PAGES_BASE) == 0);
    CHECK(rdma_heap_arena_alloc(arena, 8 * MIB, 0) == (char *)rdma_heap_base() + 8 * MIB);
}

static void older_and_newer_structs_work(void) {
    struct { rdma_heap_stats known; uint64_t later; } out;
    memset(&out, 0xff, sizeof out);
    CHECK(rdma_heap_get_stats(&out.known, sizeof out.known.in_use) == 0);
    CHECK(out.known.in_use.current == stats().in_use.current && out.known.committed.current == UINT64_MAX);
    CHECK(rdma_heap_measure_stats(&out.known, sizeof out) == 0 && out.known.committed.current > 0 && out.later == 0);
    REFUSED(rdma_heap_get_stats(&out.known, 0), EINVAL, "sizeof");

    struct { rdma_heap_arena_options known; uint64_t later; } in = {{.pages = 99}, 0};
    rdma_heap_arena *arena;
    CHECK(rdma_heap_arena_create(&in.known, offsetof(rdma_heap_arena_options, access), &arena) == 0);
    in.known.pages = 0;
    CHECK(rdma_heap_arena_create(&in.known, sizeof in, &arena) == 0);
    REFUSED(rdma_heap_arena_create(&in.known, sizeof(void *), &arena), EINVAL, "sizeof");
    in.later = 1;
    REFUSED(rdma_heap_arena_create(&in.known, sizeof in, &arena), E2BIG, "too old");
}

static void trim_gives_a_burst_back(void) {
    rdma_heap_trim();
    uint64_t before = stats().committed.current;
    void *block = rdma_heap_alloc(200 * MIB, 0);
    CHECK(stats().committed.current >= before + 100 * MIB);
    rdma_heap_free(block);
    rdma_heap_trim();
    CHECK(stats().committed.current <= before);
}

static void a_cache_compacts_itself(void) {
    enum { VALUES = 40000, SIZE = 8000, KEPT = 20 };
    static char *values[VALUES];
    for (int i = 0; i < VALUES; i++) CHECK((values[i] = rdma_heap_alloc(SIZE, 0)) != NULL);
    CHECK(!rdma_heap_should_move(values[VALUES / 2]) && !rdma_heap_should_move(NULL) && !rdma_heap_should_move(values));
    for (int i = 0; i < VALUES; i++)
        if (i % KEPT) rdma_heap_free(values[i]);
    rdma_heap_trim();
    CHECK(stats().committed.current > 280 * MIB);
    for (int i = 0; i < VALUES; i += KEPT) {
        if (!rdma_heap_should_move(values[i])) continue;
        char *moved = rdma_heap_alloc(SIZE, 0);
        CHECK(moved != NULL);
        rdma_heap_free(values[i]);
        values[i] = moved;
    }
    rdma_heap_trim();
    CHECK(stats().committed.current <= (64 + 16) * MIB + VALUES / KEPT * SIZE * 3 / 2);
    for (int i = 0; i < VALUES; i += KEPT) rdma_heap_free(values[i]);
}

static void the_table_is_cut_like_snprintf(void) {
    char text[12];
    memset(text, 'x', sizeof text);
    CHECK(rdma_heap_format_stats(NULL, 0) > sizeof text && rdma_heap_format_stats(text, 8) > sizeof text);
    CHECK(strlen(text) > 0 && strlen(text) < 8 && text[8] == 'x');
}

int main(void) {
    CHECK(rdma_heap_check_settings() == 0);
    every_size_and_alignment_is_honoured();
    realloc_keeps_the_bytes_even_when_it_fails();
    impossible_requests_are_errors();
    a_bad_free_is_diagnosed_and_changes_nothing();
    null_handles_are_errors();
    an_arena_keeps_its_limit_and_its_blocks_outlive_it();
    arena_options_are_checked();
    older_and_newer_structs_work();
    trim_gives_a_burst_back();
    a_cache_compacts_itself();
    the_table_is_cut_like_snprintf();
}
