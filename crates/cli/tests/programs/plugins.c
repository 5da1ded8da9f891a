/* Loads each library that it is given, has it take memory, and unloads it, many times over. The last one only
 * takes the others' addresses. With NAME and MIB defined, this is such a library. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#ifdef NAME
static void *NAME(void) { return malloc(MIB << 20); }

void *entry(void) { return NAME(); }
#else
enum { ROUNDS = 200 };

int main(int count, char **paths) {
    int reused = 0;
    void *(*previous)(void) = NULL;
    for (int round = 1; round <= ROUNDS; round++) {
        for (int index = 1; index < count - 1; index++) {
            void *library = dlopen(paths[index], RTLD_NOW);
            if (!library) return 1;
            void *(*entry)(void) = dlsym(library, "entry");
            reused += entry == previous;
            previous = entry;
            void *block = entry();
            if (round < ROUNDS) free(block);
            dlclose(library);
        }
    }
    void *last = dlopen(paths[count - 1], RTLD_NOW);
    if (reused && last && dlsym(last, "entry") == previous) puts("the libraries had the same addresses");
    /* Their paths may be relative. */
    return chdir("/");
}
#endif
