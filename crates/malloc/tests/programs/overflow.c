/* A bug that AddressSanitizer must still find. */
#include <stdlib.h>

int main(int count, char **words) {
    (void)words;
    volatile char *block = malloc(10);
    return block[9 + count];
}
