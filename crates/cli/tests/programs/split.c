/* Holds a known number of bytes in each of four functions, in blocks of very different sizes. At the peak there are
 * 400 MiB in `small`, 300 in `medium`, 200 in `grown` and 100 in `large`. At exit only those of `medium` are left.
 * `brief` allocates more than any of them, and holds none of it. The blocks are hardly touched. */
#include <stdlib.h>

#define APART __attribute__((noipa))
enum { KIB = 1 << 10, MIB = 1 << 20 };

/* Each block begins with the address of the one before it. */
static void *chain(void *block, void *before) {
    if (!block) abort();
    *(void **)block = before;
    return block;
}

static void release(void *block) {
    for (void *before; block; block = before) {
        before = *(void **)block;
        free(block);
    }
}

APART static void *small(void) {
    void *last = NULL;
    for (int i = 0; i < 400 * KIB; i++) last = chain(malloc(KIB), last);
    return last;
}

APART static void *medium(void) {
    void *last = NULL;
    for (int i = 0; i < 4800; i++) last = chain(aligned_alloc(64, 64 * KIB), last);
    return last;
}

APART static void *grown(void) {
    void *last = NULL;
    for (int i = 0; i < 400; i++) last = chain(realloc(malloc(100), 512 * KIB), last);
    return last;
}

APART static void *large(void) {
    void *last = NULL;
    for (int i = 0; i < 10; i++) last = chain(calloc(10, MIB), last);
    return last;
}

APART static void brief(void) {
    for (int i = 0; i < 20000; i++) release(chain(malloc(100 * KIB), NULL));
}

void *kept;

int main(void) {
    brief();
    kept = medium();
    void *lists[] = {small(), grown(), large()};
    for (int i = 0; i < 3; i++) release(lists[i]);
    brief();
}
