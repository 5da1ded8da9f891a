/* A shared arena, with a forked child as the other process. */
#include <rdma_heap.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

static rdma_heap_arena *create(rdma_heap_arena_options options) {
    rdma_heap_arena *arena;
    CHECK(rdma_heap_arena_create(&options, sizeof options, &arena) == 0 || !puts(rdma_heap_last_error()));
    return arena;
}

static char *map(int fd, int protection) {
    struct stat file;
    CHECK(fstat(fd, &file) == 0);
    return mmap(NULL, file.st_size, protection, MAP_SHARED | MAP_NORESERVE, fd, 0);
}

static void another_process_finds_a_block_by_its_offset(void) {
    rdma_heap_arena *arena = create((rdma_heap_arena_options){.limit = 16 * MIB, .flags = RDMA_HEAP_ARENA_SHARED});
    char *first = rdma_heap_arena_alloc(arena, MIB, 0), *value = memset(rdma_heap_arena_alloc(arena, 100, 0), 7, 100);
    int readable, writable, status;
    size_t offset;
    CHECK(!rdma_heap_arena_open_file(arena, 0, &readable) && !rdma_heap_arena_open_file(arena, 1, &writable));
    CHECK(!rdma_heap_arena_file_offset(arena, value + 50, &offset));
    if (fork() == 0) {
        CHECK(is_filled(map(readable, PROT_READ) + offset, 7, 50) && map(readable, PROT_WRITE) == MAP_FAILED);
        memset(map(writable, PROT_READ | PROT_WRITE) + offset, 8, 50);
        CHECK(ftruncate(writable, 0) == -1 && errno == EPERM);
        NO_BLOCK(rdma_heap_arena_alloc(arena, 100, 0), EPERM, "parent");
        rdma_heap_free(value);
        rdma_heap_free(first);
        rdma_heap_arena_destroy(arena);
        exit(0);
    }
    CHECK(wait(&status) > 0 && status == 0 && is_filled(value, 7, 50) && is_filled(value + 50, 8, 50));
    REFUSED(rdma_heap_arena_file_offset(arena, &offset, &offset), EINVAL, "not in arena");
    REFUSED(rdma_heap_arena_open_file(arena, 0, NULL), EINVAL, "`fd` is NULL");
}

static void moving_a_large_block_keeps_its_bytes_and_the_files_pages(void) {
    rdma_heap_arena *arena = create((rdma_heap_arena_options){.limit = 256 * MIB, .flags = RDMA_HEAP_ARENA_SHARED});
    char *block = memset(rdma_heap_arena_alloc(arena, 64 * MIB, 0), 7, 64 * MIB);
    struct stat file;
    size_t offset;
    int fd;
    block = rdma_heap_realloc(block, 100 * MIB, 0);
    CHECK(!rdma_heap_arena_open_file(arena, 0, &fd) && !rdma_heap_arena_file_offset(arena, block, &offset));
    CHECK(!fstat(fd, &file) && (size_t)file.st_size == 256 * MIB && (size_t)file.st_blocks * 512 >= 128 * MIB);
    CHECK(is_filled(map(fd, PROT_READ) + offset, 7, 64 * MIB));
}

static void an_arena_that_is_not_shared_says_so(void) {
    rdma_heap_arena_options unlimited = {.flags = RDMA_HEAP_ARENA_SHARED};
    rdma_heap_arena *refused, *local = create((rdma_heap_arena_options){0});
    int fd = 0;
    REFUSED(rdma_heap_arena_create(&unlimited, sizeof unlimited, &refused), EINVAL, "no limit");
    REFUSED(rdma_heap_arena_open_file(local, 0, &fd), EINVAL, "RDMA_HEAP_ARENA_SHARED");
    CHECK(fd == -1);
    REFUSED(rdma_heap_arena_revoke(local), EINVAL, "local");
    REFUSED(rdma_heap_arena_revoke(NULL), EINVAL, "`arena` is NULL");
}

int main(void) {
    another_process_finds_a_block_by_its_offset();
    moving_a_large_block_keeps_its_bytes_and_the_files_pages();
    an_arena_that_is_not_shared_says_so();
}
