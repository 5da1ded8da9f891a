/* Has libraries take memory, and unloads them, so that others get their addresses. It runs in a folder that has
 * first/lib.so, second/lib.so and third/lib.so, and its argument names one of the cases below. With NAME and SIZE
 * defined, this is such a library. */
#include <dlfcn.h>
#include <sys/resource.h>
#include <unistd.h>

#include "check.h"

#ifdef NAME
static void *NAME(void) { return malloc(SIZE * MIB); }

void *entry(void) { return NAME(); }
#else
static void *library, *(*entry)(void);

/* Replaces the loaded library. The test means nothing unless the new one gets the same addresses. */
static void load(const char *folder) {
    void *previous = entry;
    CHECK(!library || dlclose(library) == 0);
    CHECK(chdir(folder) == 0 && (library = dlopen("./lib.so", RTLD_NOW)) && chdir("..") == 0);
    entry = dlsym(library, "entry");
    CHECK(!previous || entry == previous);
}

int main(int count, char **arguments) {
    CHECK(count == 2);
    /* The profile's own records are mapped now, and so not where a library has been. */
    free(malloc(16 * MIB));
    load("first");
    entry();
    load("second");
    if (strcmp(arguments[1], "reloaded") == 0) {
        entry();
        for (int round = 0; round < 400; round++) {
            load(round % 2 ? "first" : "second");
            free(entry());
        }
        load("third");
    } else if (strcmp(arguments[1], "no-descriptor") == 0) {
        struct rlimit limit;
        CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0);
        CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, limit.rlim_max}) == 0);
        entry();
        CHECK(setrlimit(RLIMIT_NOFILE, &limit) == 0);
    } else {
        CHECK(strcmp(arguments[1], "rebuilt") == 0 && rename("third/lib.so", "first/lib.so") == 0);
        load("first");
        entry();
    }
}
#endif
