/* A program for a sanitizer to judge. Its argument names what it does, and `right` has no fault. */
#include <pthread.h>
#include <rdma_heap.h>
#include <stdatomic.h>

#include "check.h"

static rdma_heap_arena *arena;
static char *volatile block;

static void *take(int from_arena, size_t size) {
    void *taken = from_arena ? rdma_heap_arena_alloc(arena, size, 0) : rdma_heap_alloc_zeroed(size, 0);
    CHECK(taken && (from_arena || is_filled(taken, 0, size)));
    return taken;
}

/* The threads share nothing, but get each other's memory, in blocks of other sizes. */
static void *churn(void *number) {
    void *blocks[100];
    for (size_t round = 0; round < 60; round++) {
        size_t size = (size_t)24 << (round + (size_t)number) % 13;
        for (int i = 0; i < 100; i++) memset(blocks[i] = take(i % 2, size), i, size);
        for (int i = 0; i < 100; i += 5) {
            CHECK((blocks[i] = rdma_heap_realloc(blocks[i], 3 * size, 0)) && is_filled(blocks[i], i, size));
            memset(blocks[i], i, rdma_heap_usable_size(blocks[i]));
        }
        for (int i = 0; i < 100; i++) rdma_heap_free(blocks[i]);
    }
    return NULL;
}

/* Relaxed, so that it keeps the two writes apart in time and gives the sanitizer no order. */
static atomic_int turn;

static void *race(void *number) {
    while (atomic_load_explicit(&turn, memory_order_relaxed) != (int)(size_t)number) continue;
    block[0] = 1;
    atomic_fetch_add_explicit(&turn, 1, memory_order_relaxed);
    return NULL;
}

/* The first thread makes the heap grow, and the others get the rest of the new memory. */
static void *share_growth(void *number) {
    while (atomic_load_explicit(&turn, memory_order_relaxed) != (int)(size_t)number) continue;
    for (int i = 0; i < (number ? 20 : 65); i++) memset(take(0, MIB), 1, MIB);
    atomic_fetch_add_explicit(&turn, 1, memory_order_relaxed);
    return NULL;
}

static void in_threads(void *(*work)(void *)) {
    pthread_t threads[3];
    for (size_t i = 0; i < 3; i++) CHECK(pthread_create(&threads[i], NULL, work, (void *)i) == 0);
    for (size_t i = 0; i < 3; i++) CHECK(pthread_join(threads[i], NULL) == 0);
}

/* These run on threads, whose stacks and registers are gone when the sanitizer looks for pointers. */
static void *keep(void *number) {
    void **holder = take((size_t)number == 1, (size_t)number == 2 ? 100 * MIB : 64);
    holder[1] = malloc(1000);
    return NULL;
}

static void *lose(void *number) {
    void *volatile *holder = take((size_t)number == 1, 64);
    holder[1] = malloc(1000);
    holder[1] = NULL;
    return NULL;
}

int main(int count, char **words) {
    CHECK(count >= 2 && rdma_heap_arena_create(NULL, 0, &arena) == 0);
    size_t size = count > 2 ? strtoul(words[2], NULL, 10) : 100;
    block = take(count > 3, size);
    if (!strcmp(words[1], "right")) {
        in_threads(share_growth);
        in_threads(churn);
        in_threads(keep);
    } else if (!strcmp(words[1], "race")) {
        in_threads(race);
    } else if (!strcmp(words[1], "leak")) {
        in_threads(lose);
    } else {
        CHECK(!strcmp(words[1], "use-after-free"));
        rdma_heap_free(block);
        for (int i = 0; i < 10; i++) take(count > 3, size);
        return printf("%d\n", block[size - 1]) < 0;
    }
    rdma_heap_free(block);
    rdma_heap_arena_destroy(arena);
}
