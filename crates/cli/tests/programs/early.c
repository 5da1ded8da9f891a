/* A library that allocates before ours has looked for `_dl_find_object`, which glibc lacks altogether before 2.35. */
#include <stdlib.h>

static void *before_main(void) { return malloc(64 << 20); }

__attribute__((constructor)) static void start(void) { before_main(); }
