/* A GPU's memory, linked with the stand-ins for CUDA and libibverbs. */
#include <fcntl.h>
#include <rdma_heap.h>
#include <unistd.h>

#include "check.h"

int cuInit(unsigned), cuDevicePrimaryCtxRetain(void **, int), cuCtxSetCurrent(void *);
int cuStreamCreate(void **, unsigned), cuStreamSynchronize(void *), cuLaunchHostFunc(void *, void (*)(void *), void *);
int cuStreamBeginCapture_v2(void *, int), cuStreamEndCapture(void *, void **);
int cuMemAlloc_v2(char **, size_t), cuMemcpyDtoHAsync_v2(void *, void *, size_t, void *);
int cuMemGetHandleForAddressRange(int *, void *, size_t, int, uint64_t);
char *reach(unsigned key, void *address, size_t len, unsigned access);
extern int live_regions;

#define OPTIONS(...) &(rdma_heap_arena_options){__VA_ARGS__}, sizeof(rdma_heap_arena_options)
#define EXPOSED .expose = &nic, .expose_count = 1, .access = RDMA_HEAP_REMOTE_WRITE

static rdma_heap_nic *nic;
static rdma_heap_gpu_arena *arena;
static void *stream;

static void work(void *unused) { (void)unused; }

/* Counts down the bytes that it may still be asked for. */
static int clear(void *context, void *addr, size_t len) {
    size_t *left = context;
    return !addr || len > *left ? ENOSPC : (*left -= len, 0);
}

/* Whether what a peer writes with this key shows on the GPU. */
static int peer_writes(unsigned rkey, char *block) {
    static int last;
    int seen = 0;
    char *place = reach(rkey, block, sizeof last, RDMA_HEAP_REMOTE_WRITE);
    last++;
    if (place) memcpy(place, &last, sizeof last);
    CHECK(!cuMemcpyDtoHAsync_v2(&seen, block, sizeof seen, NULL));
    return seen == last;
}

static void every_block_has_the_arenas_one_key(void) {
    rdma_heap_keys keys;
    void *start;
    size_t len;
    CHECK(!rdma_heap_gpu_arena_create(OPTIONS(.reserve = 3 * MIB, EXPOSED), 0, &arena));
    CHECK(!rdma_heap_gpu_arena_range(arena, &start, &len) && len == 4 * MIB);
    char *blocks[] = {rdma_heap_gpu_alloc(arena, 100, 0, 0), rdma_heap_gpu_alloc(arena, MIB, MIB, 0)};
    CHECK(blocks[0] == start && blocks[1] == blocks[0] + MIB);
    NO_BLOCK(rdma_heap_gpu_alloc(arena, 3 * MIB, 0, 0), EAGAIN, "no room");
    NO_BLOCK(rdma_heap_gpu_alloc(arena, 3 * MIB, 0, 1), ETIMEDOUT, "no room");
    REFUSED(rdma_heap_register(nic, blocks[1], 4 * MIB, 0, &keys), EINVAL, "partly inside");
    rdma_heap_gpu_arena_destroy(arena);
    for (int i = 0; i < 2; i++) {
        CHECK(!rdma_heap_register(nic, blocks[i], 100, 0, &keys) && peer_writes(keys.rkey, blocks[i]) && live_regions == 1);
        rdma_heap_release(&keys);
        rdma_heap_gpu_free(blocks[i]);
    }
    CHECK(live_regions == 0);
    rdma_heap_gpu_free(blocks[0]);
    SAID("not a live block");
}

static void a_vendors_memory_is_granted_by_the_block(void) {
    rdma_heap_grant grant;
    char *memory;
    int file;
    CHECK(!cuMemAlloc_v2(&memory, 4 * MIB) && !cuMemGetHandleForAddressRange(&file, memory, 4 * MIB, 1, 0));
    REFUSED(rdma_heap_gpu_arena_create_over(OPTIONS(.reserve = MIB), memory, 999, 0, NULL, NULL, &arena), EBADF, "999");
    REFUSED(rdma_heap_gpu_arena_create_over(OPTIONS(.reserve = 8 * MIB), memory, file, 0, NULL, NULL, &arena), EINVAL, "only 4 MiB");
    REFUSED(rdma_heap_gpu_arena_create_over(OPTIONS(.reserve = MIB, EXPOSED), memory, file, 0, NULL, NULL, &arena), EINVAL, "`clear`");
    size_t may_clear = MIB + 4096;
    CHECK(!rdma_heap_gpu_arena_create_over(OPTIONS(.reserve = MIB, EXPOSED), memory, file, 0, clear, &may_clear, &arena));
    rdma_heap_gpu_free(rdma_heap_gpu_alloc(arena, 100, 0, 0));
    CHECK(may_clear == 0);
    NO_BLOCK(rdma_heap_gpu_alloc(arena, 100, 0, 0), ENOSPC, "`clear` failed");
    rdma_heap_gpu_arena_destroy(arena);
    CHECK(!rdma_heap_gpu_arena_create_over(OPTIONS(.reserve = MIB), memory + MIB, file, MIB, NULL, NULL, &arena) && !close(file));
    REFUSED(rdma_heap_torch_serve(arena), EINVAL, "CUDA GPU");
    char *block = rdma_heap_gpu_alloc(arena, 100, 0, 0);
    CHECK(!rdma_heap_grant_create(nic, block + 8, 4, RDMA_HEAP_REMOTE_WRITE, &grant));
    unsigned rkey = grant.rkey;
    CHECK(peer_writes(rkey, block + 8) && !peer_writes(rkey, block + 9));
    CHECK(!rdma_heap_grant_revoke(&grant) && !peer_writes(rkey, block + 8));
    rdma_heap_gpu_free(block);
    rdma_heap_gpu_arena_destroy(arena);
}

static void blocks_of_both_kinds_wait_for_a_stream(void) {
    rdma_heap_arena *host;
    rdma_heap_arena_stats stats;
    CHECK(!rdma_heap_gpu_arena_create(OPTIONS(.reserve = 2 * MIB), 0, &arena));
    CHECK(!rdma_heap_arena_create(OPTIONS(.limit = 2 * MIB), &host));
    void *blocks[] = {rdma_heap_gpu_alloc(arena, 2 * MIB, 0, 0), rdma_heap_arena_alloc(host, 2 * MIB, 0)};
    CHECK(!cuStreamBeginCapture_v2(stream, 0));
    for (int i = 0; i < 2; i++) REFUSED(rdma_heap_free_after(blocks[i], 0, stream), EINVAL, "captured");
    CHECK(!cuStreamEndCapture(stream, NULL) && !cuLaunchHostFunc(stream, work, NULL));
    for (int i = 0; i < 2; i++) CHECK(blocks[i] && !rdma_heap_free_after(blocks[i], 0, stream));
    REFUSED(rdma_heap_free_after(blocks[0], 0, stream), EINVAL, "Nothing was freed");
    CHECK(!rdma_heap_get_gpu_arena_stats(arena, &stats, sizeof stats) && stats.in_use.current == 2 * MIB);
    NO_BLOCK(rdma_heap_arena_alloc(host, 2 * MIB, 0), EAGAIN, "no room");
    CHECK(!cuStreamSynchronize(stream) && rdma_heap_arena_alloc_timeout(host, 2 * MIB, 0, 30000));

    CHECK(!rdma_heap_torch_serve(arena) && rdma_heap_torch_alloc(2 * MIB, 0, stream) == blocks[0]);
    CHECK(!rdma_heap_torch_alloc(1, 0, stream) && !rdma_heap_torch_alloc(1, 1, stream));
    rdma_heap_torch_free(blocks[0], 2 * MIB, 0, stream);
    CHECK(rdma_heap_torch_alloc(1, 0, stream) == blocks[0]);
}

static void options_that_make_no_sense_are_refused(void) {
    REFUSED(rdma_heap_gpu_arena_create(NULL, 0, 0, &arena), EINVAL, "`options` is NULL");
    REFUSED(rdma_heap_gpu_arena_create(OPTIONS(.name = "kv"), 0, &arena), EINVAL, "a reserve");
    REFUSED(rdma_heap_gpu_arena_create(OPTIONS(.reserve = MIB), -1, &arena), EINVAL, "-1");
    REFUSED(rdma_heap_gpu_arena_create(OPTIONS(.reserve = MIB), 7, &arena), ENODEV, "cuda:7");
    REFUSED(rdma_heap_gpu_arena_create(OPTIONS(.reserve = SIZE_MAX), 0, &arena), ENOMEM, "is free");
    REFUSED(rdma_heap_gpu_arena_create(OPTIONS(.reserve = MIB, .flags = RDMA_HEAP_ARENA_SHARED), 0, &arena), EINVAL, "host's");
    REFUSED(rdma_heap_gpu_arena_create(OPTIONS(.reserve = MIB, .expose_count = 1), 0, &arena), EINVAL, "`expose` is NULL");
    CHECK(!arena);
}

int main(void) {
    void *context;
    CHECK(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxSetCurrent(context) && !cuStreamCreate(&stream, 0));
    CHECK(!ATTACH(&nic, .name = "nic_2", .flags = RDMA_HEAP_ATTACH_LAZILY));
    every_block_has_the_arenas_one_key();
    a_vendors_memory_is_granted_by_the_block();
    blocks_of_both_kinds_wait_for_a_stream();
    options_that_make_no_sense_are_refused();
    return rdma_heap_detach(nic);
}
