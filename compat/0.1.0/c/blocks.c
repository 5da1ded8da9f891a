/* Allocating, arenas and statistics, with no device. Run it with RDMA_HEAP_INITIAL=16M RDMA_HEAP_LIMIT=256M. */
#include "check.h"

static void every_size_and_alignment_is_honoured(void) {
    size_t sizes[] = {0, 1, 17, 4096, 40000, 3 * MIB};
    for (size_t align = 0; align <= MIB; align = align ? align * 4 : 1) {
        for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
            char *block = rdma_heap_alloc(sizes[i], align);
            CHECK(block && (uintptr_t)block % (align > RDMA_HEAP_MIN_ALIGN ? align : RDMA_HEAP_MIN_ALIGN) == 0);
            CHECK((size_t)(block - (char *)rdma_heap_base()) < rdma_heap_size());
            CHECK(rdma_heap_usable_size(block) >= sizes[i]);
            memset(block, 0xff, rdma_heap_usable_size(block));
            rdma_heap_free(block);
            block = rdma_heap_alloc_zeroed(sizes[i], align);
            CHECK(block && is_filled(block, 0, sizes[i]));
            rdma_heap_free(block);
        }
    }
}

static void realloc_keeps_the_bytes_even_when_it_fails(void) {
    char *block = memset(rdma_heap_realloc(NULL, 10, 0), 7, 10);
    block = rdma_heap_realloc(block, MIB, 256);
    CHECK(block && (uintptr_t)block % 256 == 0 && is_filled(block, 7, 10));
    NO_BLOCK(rdma_heap_realloc(block, 300 * MIB, 0), ENOMEM);
    CHECK(is_filled(block, 7, 10) && (block = rdma_heap_realloc(block, 0, 0)));
    rdma_heap_free(block);
}

static void misuse_is_an_error(void) {
    char foreign;
    rdma_heap_nic *nic;
    CHECK(*rdma_heap_last_error() == 0);
    NO_BLOCK(rdma_heap_alloc(8, 24), EINVAL);
    CHECK(*rdma_heap_last_error() != 0);
    NO_BLOCK(rdma_heap_alloc(SIZE_MAX, 0), ENOMEM);
    CHECK(rdma_heap_attach(NULL, &nic) == EINVAL);
    errno = EINTR;
    rdma_heap_free(NULL);
    rdma_heap_free(&foreign);
    CHECK(errno == EINTR && rdma_heap_usable_size(&foreign) == 0);
    rdma_heap_release(NULL);
    rdma_heap_arena_destroy(NULL);
}

static void an_arena_keeps_its_limit_and_its_blocks_outlive_it(void) {
    rdma_heap_arena_options options = {.name = "sends", .reserve = 2 * MIB, .limit = 16 * MIB};
    rdma_heap_arena *arena;
    rdma_heap_arena_stats now;
    char table[8192];
    CHECK(rdma_heap_arena_create(&options, sizeof options, &arena) == 0);
    CHECK(rdma_heap_get_arena_stats(arena, &now, sizeof now) == 0);
    CHECK(now.in_use.current == 0 && now.held.current >= 2 * MIB);
    char *block = rdma_heap_arena_alloc(arena, 8 * MIB, 0);
    NO_BLOCK(rdma_heap_arena_alloc(arena, 10 * MIB, 0), EAGAIN);
    NO_BLOCK(rdma_heap_arena_alloc_timeout(arena, 10 * MIB, 0, 10), ETIMEDOUT);
    CHECK(rdma_heap_get_arena_stats(arena, &now, sizeof now) == 0);
    CHECK(now.in_use.current >= 8 * MIB && now.limit == 16 * MIB && now.refusals == 2);
    NO_BLOCK(rdma_heap_arena_alloc(arena, 17 * MIB, 0), EINVAL);
    CHECK(rdma_heap_format_stats(table, sizeof table) == strlen(table) && strstr(table, "sends"));
    rdma_heap_arena_destroy(arena);
    rdma_heap_free(memset(block, 1, 8 * MIB));
}

static void a_fixed_arena_is_at_its_offset(void) {
    rdma_heap_arena_options options = {
        .fixed_offset = 1024 * MIB, .fixed_size = 8 * MIB, .pages = RDMA_HEAP_PAGES_BASE};
    rdma_heap_arena *arena;
    CHECK(rdma_heap_arena_create(&options, sizeof options, &arena) == 0);
    CHECK(rdma_heap_arena_alloc(arena, 8 * MIB, 0) == (char *)rdma_heap_base() + 1024 * MIB);
}

static void each_statistic_is_in_its_place(void) {
    struct { rdma_heap_stats known; uint64_t after; } out = {.after = 7};
    void *block = rdma_heap_alloc(128 * MIB, 0);
    CHECK(block && rdma_heap_measure_stats(&out.known, sizeof out.known) == 0 && out.after == 7);
    rdma_heap_stats full = out.known;
    CHECK(full.in_use.current >= 128 * MIB && full.committed.current > full.in_use.current);
    CHECK(full.limit == 256 * MIB && full.regions > 0);
    CHECK(full.registered.peak == 0 && full.registrations == 0 && full.registrations_made == 0);
    rdma_heap_free(block);
    rdma_heap_trim();
    CHECK(stats().in_use.current < 128 * MIB && stats().in_use.peak >= 128 * MIB);
    CHECK(stats().committed.current < full.committed.current);
}

int main(void) {
    CHECK(rdma_heap_check_settings() == 0);
    misuse_is_an_error();
    every_size_and_alignment_is_honoured();
    realloc_keeps_the_bytes_even_when_it_fails();
    each_statistic_is_in_its_place();
    an_arena_keeps_its_limit_and_its_blocks_outlive_it();
    a_fixed_arena_is_at_its_offset();
}
