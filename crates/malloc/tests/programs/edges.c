/* The C functions at their edges. glibc must pass this too, which shows that these are its answers. */
#include "support.h"

/* The library has it, even where glibc does not. */
#if !__GLIBC_PREREQ(2, 33)
struct mallinfo2 {
    size_t arena, ordblks, smblks, hblks, hblkhd, usmblks, fsmblks, uordblks, fordblks, keepcost;
};
__attribute__((weak)) struct mallinfo2 mallinfo2(void);
#endif

#define FAILS(call, error) do { errno = 0; CHECK(!(call) && errno == (error)); } while (0)

static volatile size_t most = SIZE_MAX;
static const size_t SIZES[] = {1, 8, 16, 17, 1000, 4096, 32768, 32769, MIB, 5 * MIB + 1, 40 * MIB};
#define EACH_SIZE for (size_t each = 0, size; each < sizeof SIZES / sizeof *SIZES && (size = SIZES[each]); each++)

static void zero_bytes_get_blocks_of_their_own(void) {
    void *blocks[] = {malloc(0), malloc(0), calloc(0, 5), realloc(NULL, 0), memalign(64, 0), valloc(0), pvalloc(0)};
    for (int i = 0; i < 7; i++) CHECK(is_served(blocks[i]) && (i == 0 || blocks[i] != blocks[i - 1]));
    for (int i = 0; i < 7; i++) free(blocks[i]);
    CHECK(realloc(malloc(10), 0) == NULL && malloc_usable_size(NULL) == 0);
    free(NULL);
}

static void impossible_sizes_fail_and_leave_the_block(void) {
    char *block = strdup("kept");
    void *untouched = block;
    for (size_t size = most; size > (size_t)1 << 47; size /= 2) {
        FAILS(malloc(size), ENOMEM);
        FAILS(calloc(1, size), ENOMEM);
        FAILS(realloc(block, size), ENOMEM);
        FAILS(memalign(4096, size), ENOMEM);
        FAILS(pvalloc(size), ENOMEM);
        CHECK(posix_memalign(&untouched, 64, size) == ENOMEM);
    }
    FAILS(calloc(most / 2 + 2, 2), ENOMEM);
    FAILS(reallocarray(block, most / 2 + 2, 2), ENOMEM);
    FAILS(memalign(most, 1), EINVAL);
    FAILS(memalign(most / 4 + 1, 1), ENOMEM);
    for (size_t align = 0; align < 32; align += 4)
        CHECK(align == 8 || align == 16 || posix_memalign(&untouched, align, 1) == EINVAL);
    CHECK(untouched == block && !strcmp(block, "kept"));
    free(block);
}

static void blocks_are_aligned_and_as_large_as_they_say(void) {
    for (size_t align = 8; align <= 64 * MIB; align *= 2) EACH_SIZE {
        void *blocks[] = {memalign(align, size), aligned_alloc(align, size), NULL};
        CHECK(posix_memalign(&blocks[2], align, size) == 0);
        for (int i = 0; i < 3; i++) {
            CHECK(is_served(blocks[i]) && is_aligned(blocks[i], align) && is_aligned(blocks[i], 16));
            CHECK(malloc_usable_size(blocks[i]) >= size);
            ((char *)blocks[i])[malloc_usable_size(blocks[i]) - 1] = 1;
            free(blocks[i]);
        }
    }
    size_t page = getpagesize();
    CHECK(is_aligned(memalign(48, 1), 64) && is_aligned(valloc(1), page) && malloc_usable_size(pvalloc(page + 1)) >= 2 * page);
    /* This depends on the release of glibc. */
    void *(*glibcs)(size_t, size_t) = dlsym(dlopen("libc.so.6", RTLD_LAZY), "aligned_alloc");
    CHECK(!aligned_alloc(48, 96) == !glibcs(48, 96));
}

static void calloc_clears_what_was_used(void) {
    for (int round = 0; round < 3; round++) EACH_SIZE {
        char *block = calloc(size, 1);
        CHECK(is_served(block) && is_filled(block, 0, size));
        free(memset(block, 0xff, size));
    }
}

static void realloc_keeps_the_bytes_and_success_keeps_errno(void) {
    uint64_t seed = 1;
    size_t old = 0;
    char *block = NULL;
    for (int round = 0; round < 200; round++) {
        size_t size = 1 + next_random(&seed) % ((size_t)1 << next_random(&seed) % 25);
        block = reallocarray(block, size, 1);
        CHECK(is_served(block) && is_filled(block, round - 1, old < size ? old : size));
        memset(block, round, old = size);
    }
    free(block);
    /* So much that some goes back to the kernel. */
    void *blocks[48];
    errno = EDOM;
    for (int i = 0; i < 48; i++) blocks[i] = malloc(4 * MIB);
    for (int i = 0; i < 48; i++) free(blocks[i * 7 % 48]);
    CHECK(errno == EDOM);
}

static void the_statistics_follow_the_blocks_and_trim_gives_pages_back(void) {
    void *blocks[200];
    size_t before = mallinfo2().uordblks;
    for (int i = 0; i < 200; i++) blocks[i] = memset(malloc(60000), 1, 60000);
    struct mallinfo2 info = mallinfo2();
    CHECK(info.uordblks - before >= 200 * 60000 && info.uordblks - before < 200 * 70000 && info.arena >= info.uordblks);
    CHECK((size_t)mallinfo().uordblks == info.uordblks && mallopt(M_ARENA_MAX, 2) == 1);
    size_t resident = kernel_kib("Rss:");
    for (int i = 0; i < 199; i++) free(blocks[i]);
    CHECK(malloc_trim(0) == 1 && kernel_kib("Rss:") < resident - 4096);
    CHECK(malloc_info(1, stdout) == EINVAL && malloc_info(0, stdout) == 0);
    malloc_stats();
}

static void sized_frees_free(void) {
    void (*sized)(void *, size_t) = dlsym(RTLD_DEFAULT, "free_sized");
    void (*aligned)(void *, size_t, size_t) = dlsym(RTLD_DEFAULT, "free_aligned_sized");
    /* An older glibc has neither. */
    if (!in_heap(malloc(1))) return;
    size_t before = mallinfo2().uordblks;
    EACH_SIZE sized(malloc(size), size), aligned(aligned_alloc(256, size), 256, size);
    sized(NULL, 0);
    CHECK(mallinfo2().uordblks == before);
}

int main(void) {
    zero_bytes_get_blocks_of_their_own();
    the_statistics_follow_the_blocks_and_trim_gives_pages_back();
    impossible_sizes_fail_and_leave_the_block();
    blocks_are_aligned_and_as_large_as_they_say();
    calloc_clears_what_was_used();
    realloc_keeps_the_bytes_and_success_keeps_errno();
    sized_frees_free();
}
