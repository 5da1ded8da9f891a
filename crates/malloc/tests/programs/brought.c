/* A program that is linked with an allocator has all its calls served by that one, each by the function of its own
 * name, as MVAPICH2 checks. Build it with -DALLOCATOR, -DPROGRAM, or both. */
#include "support.h"

enum { MALLOC, CALLOC, REALLOC, MEMALIGN, VALLOC, POSIX_MEMALIGN, FREE, CALLS };
extern int calls[CALLS];

#ifdef ALLOCATOR
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t), __libc_free(void *);
int calls[CALLS];

void *malloc(size_t size) { return calls[MALLOC]++, __libc_malloc(size); }
void *calloc(size_t count, size_t size) { return calls[CALLOC]++, __libc_calloc(count, size); }
void *realloc(void *block, size_t size) { return calls[REALLOC]++, __libc_realloc(block, size); }
void *memalign(size_t align, size_t size) { return calls[MEMALIGN]++, __libc_memalign(align, size); }
void *valloc(size_t size) { return calls[VALLOC]++, __libc_memalign(4096, size); }
int posix_memalign(void **block, size_t align, size_t size) { return calls[POSIX_MEMALIGN]++, !(*block = __libc_memalign(align, size)); }
void free(void *block) { calls[FREE]++, __libc_free(block); }
#endif

#ifdef PROGRAM
int main(void) {
    void *blocks[5] = {realloc(malloc(10), 100000), calloc(1, 10), memalign(64, 10), valloc(10)};
    CHECK(!posix_memalign(&blocks[4], 64, 10));
    for (int i = 0; i < 5; i++) CHECK(!in_heap(blocks[i])), free(blocks[i]);
    for (int i = 0; i < CALLS; i++) CHECK(calls[i] > 0);
}
#endif
