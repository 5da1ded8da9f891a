/* What the programs share. Each passes by exiting with 0. */
#include <errno.h>
#include <rdma_heap.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MIB ((size_t)1 << 20)

#define CHECK(condition)                                                                          \
    ((condition) ? (void)0                                                                        \
                 : (fprintf(stderr, "%s:%d: failed: %s\nlast error: %s\n", __FILE__, __LINE__,    \
                            #condition, rdma_heap_last_error()), exit(1)))
#define NO_BLOCK(call, error) (errno = 0, CHECK(!(call) && errno == (error)))

static inline int is_filled(const void *block, int byte, size_t size) {
    const unsigned char *bytes = block;
    return size == 0 || (bytes[0] == (unsigned char)byte && memcmp(bytes, bytes + 1, size - 1) == 0);
}

static inline rdma_heap_stats stats(void) {
    rdma_heap_stats now;
    CHECK(rdma_heap_get_stats(&now, sizeof now) == 0);
    return now;
}
