/* Each invalid free gets a line, which the script counts, and leaves the heap whole. */
#include "support.h"

void *__libc_malloc(size_t);

static void *free_it(void *block) { return free(block), NULL; }

static void on_another_thread(void *block) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, free_it, block) == 0 && pthread_join(thread, NULL) == 0);
}

int main(void) {
    char *blocks[3000], *small = malloc(48), *large = malloc(MIB), *moved = malloc(48);
    for (int i = 0; i < 3000; i++) blocks[i] = malloc(48);

    /* Four that are no block's start. */
    free(small + 16);
    free(small + 1);
    free(large + 4096);
    free(large + ((size_t)100 << 30));

    /* Six that were freed: just now, long ago, in another thread's cache, by realloc, and a large one. */
    for (int i = 0; i < 3000; i += 2) free(blocks[i]);
    free(blocks[2998]);
    free(blocks[0]);
    for (int i = 1; i < 100; i += 2) free(blocks[i]);
    on_another_thread(blocks[51]);
    CHECK(realloc(moved, 100000));
    free(moved);
    free(large);
    free(large);
    CHECK(!realloc(blocks[2000], 40) && errno == EINVAL);

    for (int i = 0; i < 3000; i++) *(int *)(blocks[i] = malloc(48)) = i;
    for (int i = 0; i < 3000; i++) CHECK(*(int *)blocks[i] == i && blocks[i] != small);

    /* A live block that happens to look freed is freed in silence. */
    for (int i = 0; i < 40; i++) {
        size_t before = mallinfo2().uordblks;
        ((uintptr_t *)blocks[i])[1] = ~(uintptr_t)blocks[i];
        free(blocks[i]);
        CHECK(mallinfo2().uordblks == before - 48);
    }

    /* glibc's blocks go back to glibc, by its own count. */
    struct mallinfo2 (*glibcs)(void) = dlsym(dlopen("libc.so.6", RTLD_LAZY), "mallinfo2");
    char *foreign = realloc(strcpy(__libc_malloc(10), "foreign"), 50000);
    size_t before = glibcs().uordblks;
    CHECK(!in_heap(foreign) && !strcmp(foreign, "foreign") && malloc_usable_size(foreign) >= 50000);
    free(foreign);
    CHECK(glibcs().uordblks <= before - 50000);
}
