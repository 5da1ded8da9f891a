/* What the C tests share. A test is a program that exits with 0. */
#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MIB ((size_t)1 << 20)

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition), exit(1)))

/* For programs that include rdma_heap.h: the last error has these words, and a call failed so. */
#define SAID(words) \
    CHECK(strstr(rdma_heap_last_error(), words) || !fprintf(stderr, "it said: %s\n", rdma_heap_last_error()))
#define REFUSED(call, error, words) do { CHECK((call) == (error)); SAID(words); } while (0)
#define ATTACH(nic, ...) \
    rdma_heap_attach_with(&(rdma_heap_attach_options){__VA_ARGS__}, sizeof(rdma_heap_attach_options), nic)
#define NO_BLOCK(call, error, words) do { errno = 0; CHECK(!(call) && errno == (error)); SAID(words); } while (0)

static inline int is_aligned(const void *block, size_t align) { return (uintptr_t)block % align == 0; }

static inline int is_filled(const void *block, int byte, size_t size) {
    const unsigned char *bytes = (const unsigned char *)block;
    return size == 0 || (bytes[0] == (unsigned char)byte && memcmp(bytes, bytes + 1, size - 1) == 0);
}

/* The kernel's count of the bytes that this process has pinned. */
static inline size_t pinned(void) {
    char line[256];
    size_t kilobytes = SIZE_MAX;
    FILE *status = fopen("/proc/self/status", "r");
    while (status && fgets(line, sizeof line, status)) sscanf(line, "VmPin: %zu", &kilobytes);
    CHECK(kilobytes != SIZE_MAX && fclose(status) == 0);
    return kilobytes << 10;
}

/* The guest kernel's count of registrations by any process. The scripts set the probe. */
static inline long kernel_registrations(void) {
    long hits;
    FILE *profile = fopen("/sys/kernel/tracing/kprobe_profile", "r");
    CHECK(profile && fscanf(profile, "%*s %ld", &hits) == 1 && fclose(profile) == 0);
    return hits;
}
