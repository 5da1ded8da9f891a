/* Replaces blocks of mixed small sizes at random, for comparing preloaded allocators by instructions or CPU time.
 *
 *   cc -O2 -fno-builtin bench/c/malloc_pairs.c -o pairs
 *   valgrind --tool=callgrind --trace-children=yes env LD_PRELOAD=librdma_heap_malloc.so ./pairs 1000000 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

int main(int count, char **words) {
    static char *blocks[1024];
    long pairs = count == 2 ? atol(words[1]) : 0;
    if (pairs <= 0) return fputs("usage: pairs COUNT\n", stderr), 2;
    for (uint64_t state = 1; pairs--;) {
        state = state * 6364136223846793005u + 1442695040888963407u;
        char **block = &blocks[state >> 54];
        free(*block);
        *block = malloc(1 + (state >> 40) % 512);
        **block = 1;
    }
}
