/* What these programs share. They find the library at run time, so each runs on glibc's malloc too. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <dlfcn.h>
#include <malloc.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

static inline int in_heap(const void *block) {
    void *(*base)(void) = (void *(*)(void))dlsym(RTLD_DEFAULT, "rdma_heap_base");
    size_t (*size)(void) = (size_t(*)(void))dlsym(RTLD_DEFAULT, "rdma_heap_size");
    return base && (uintptr_t)block - (uintptr_t)base() < size();
}

/* Whether a block is the heap's, if the library is there. */
static inline int is_served(const void *block) {
    return block && (in_heap(block) || !dlsym(RTLD_DEFAULT, "rdma_heap_base"));
}

/* A figure of the kernel's for this process, in KiB: "Rss:" or "AnonHugePages:". */
static inline size_t kernel_kib(const char *label) {
    char line[256];
    size_t kib = SIZE_MAX;
    FILE *rollup = fopen("/proc/self/smaps_rollup", "r");
    while (rollup && fgets(line, sizeof line, rollup))
        if (!strncmp(line, label, strlen(label))) kib = strtoul(line + strlen(label), NULL, 10);
    CHECK(kib != SIZE_MAX && fclose(rollup) == 0);
    return kib;
}

static inline uint64_t next_random(uint64_t *state) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return *state >> 33;
}
