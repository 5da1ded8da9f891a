/* The heap is above the program, where OpenSHMEM does not take it for static data. Given a number of MiB, it checks that
 * malloc has that many to give, for a run under `ulimit -v`. */
#include "support.h"

extern char _end;

int main(int count, char **words) {
    CHECK((char *)malloc(100) > &_end && (char *)malloc(MIB) > &_end);
    for (int left = count > 1 ? atoi(words[1]) : 0; left > 0; left--) CHECK(malloc(MIB));
}
