/* A library in which a static function holds the memory. It lies just after `neighbour`, whose name it must not get
 * once the library is stripped. With PROGRAM defined, this is the program that calls it. */
#include <stdlib.h>

void *entry(void);

#ifdef PROGRAM
int main(void) { return !entry(); }
#else
int neighbour(void) { return 1; }

static void *hidden(void) { return malloc(64 << 20); }

void *entry(void) { return hidden(); }
#endif
