/* Allocates and frees 64 bytes over and over, for counting instructions. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* These come from the preloaded library. */
__attribute__((weak)) void *rdma_heap_alloc(size_t size, size_t align);
__attribute__((weak)) void rdma_heap_free(void *block);

int main(int count, char **words) {
    if (count == 3 && !strcmp(words[1], "malloc"))
        for (long left = atol(words[2]); left; left--) free(malloc(64));
    else if (count == 3 && !strcmp(words[1], "calls") && rdma_heap_alloc)
        for (long left = atol(words[2]); left; left--) rdma_heap_free(rdma_heap_alloc(64, 0));
    else
        return fputs("usage: pairs malloc|calls COUNT, where calls needs the heap preloaded\n", stderr), 2;
}
