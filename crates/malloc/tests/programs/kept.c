/* Once malloc has been told never to give pages back, a freed block keeps them, as a cache with no hooks needs.
 * With an argument it says so by mallopt, and otherwise the environment must. */
#include "support.h"

int main(int count, char **words) {
    (void)words;
    if (count > 1) CHECK(mallopt(M_TRIM_THRESHOLD, -1) && mallopt(M_MMAP_MAX, 0));
    size_t before = kernel_kib("Rss:");
    char *block = memset(malloc(160 * MIB), 1, 160 * MIB), *wall = malloc(8 * MIB);
    /* Moving a block, clearing one and trimming could each drop pages. */
    block = realloc(block, 200 * MIB);
    free(block), free(wall);
    free(calloc(1, 160 * MIB));
    malloc_trim(0);
    puts(kernel_kib("Rss:") >= before + (160 << 10) ? "kept" : "given back");
}
