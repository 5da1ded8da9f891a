/* Each of these invalid frees gets a line, which the script counts, and leaves the heap whole. */
#include "support.h"

void *__libc_malloc(size_t);

int main(void) {
    char *blocks[3000], *small = malloc(48), *large = malloc(MIB);
    for (int i = 0; i < 3000; i++) blocks[i] = malloc(48);

    /* Two that are no large block's start, and two that have just been freed. The checked mode finds the rest. */
    free(large + 4096);
    free(large + ((size_t)100 << 30));
    for (int i = 0; i < 3000; i += 2) free(blocks[i]);
    free(blocks[2998]);
    free(large);
    free(large);
    CHECK(!realloc(large, 40) && errno == EINVAL);

    for (int i = 0; i < 3000; i++) *(int *)(blocks[i] = malloc(48)) = i;
    for (int i = 0; i < 3000; i++) CHECK(*(int *)blocks[i] == i && blocks[i] != small);

    /* glibc's blocks go back to glibc, by its own count. */
    struct mallinfo (*glibcs)(void) = dlsym(dlopen("libc.so.6", RTLD_LAZY), "mallinfo");
    char *foreign = realloc(strcpy(__libc_malloc(10), "foreign"), 50000);
    int before = glibcs().uordblks;
    CHECK(!in_heap(foreign) && !strcmp(foreign, "foreign") && malloc_usable_size(foreign) >= 50000);
    free(foreign);
    CHECK(glibcs().uordblks <= before - 50000);
}
