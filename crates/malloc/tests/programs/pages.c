/* What a pattern of use costs, by the kernel's count.
 *
 *   pages [PATTERN COUNT SIZE]... [-- MOST_MIB LEAST_PERCENT_HUGE]
 *
 * sparse  writes 100 bytes of each block       dense  fills each block as it gets it
 * columns writes a byte in each 2 MiB          freed  as dense, then frees them and trims
 * churn   as sparse, then replaces them 100 times over with blocks of random sizes up to SIZE */
#include "support.h"

static void use(const char *pattern, size_t count, size_t size) {
    char **blocks = malloc(count * sizeof *blocks);
    int is_columns = !strcmp(pattern, "columns"), is_churn = !strcmp(pattern, "churn");
    int is_sparse = is_churn || !strcmp(pattern, "sparse");
    for (size_t i = 0; i < count; i++) {
        CHECK((blocks[i] = i % 2 ? malloc(size) : calloc(size, 1)));
        for (size_t at = 0; is_columns && at < size; at += 2 * MIB) blocks[i][at] = 1;
        if (!is_columns) memset(blocks[i], 1, is_sparse ? 100 : size);
    }
    CHECK(is_served(blocks[0]));
    for (size_t step = 0; is_churn && step < 100 * count; step++) {
        char **block = &blocks[rand() % count];
        free(*block);
        CHECK((*block = malloc(100 + rand() % size)));
        memset(*block, 1, 100);
    }
    if (!strcmp(pattern, "freed")) {
        for (size_t i = 0; i < count; i++) free(blocks[i]);
        malloc_trim(0);
    }
}

int main(int count, char **words) {
    int at = 1;
    for (; at + 2 < count && strcmp(words[at], "--"); at += 3) use(words[at], atol(words[at + 1]), atol(words[at + 2]));
    size_t resident = kernel_kib("Anonymous:"), huge = 100 * kernel_kib("AnonHugePages:") / resident;
    printf("%.1f MiB resident, %zu%% on huge pages\n", resident / 1024.0, huge);
    if (at + 2 < count) CHECK(resident <= 1024 * (size_t)atol(words[at + 1]) && huge >= (size_t)atol(words[at + 2]));
}
