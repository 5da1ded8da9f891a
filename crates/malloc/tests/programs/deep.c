/* A plug-in that looks in libc first may free what the program allocated, and the program what it did.
 * With -DPLUGIN it is the plug-in. The program takes its path. */
#include "support.h"

#ifdef PLUGIN
__attribute__((constructor)) static void while_loading(void) { free(strdup("a name")); }

int which(void) { return 2; }
int own_which(void) { return which(); }

void *swap(void *theirs) {
    CHECK(malloc_usable_size(theirs) >= 100);
    free(realloc(theirs, 100000));
    return calloc(1, 100);
}
#else
int which(void) { return 1; }

int main(int count, char **words) {
    void *plugin = dlopen(words[count - 1], RTLD_LAZY | RTLD_DEEPBIND);
    CHECK(plugin && ((int (*)(void))dlsym(plugin, "own_which"))() == 2);
    void *block = ((void *(*)(void *))dlsym(plugin, "swap"))(malloc(100));
    CHECK(is_served(block));
    /* Python's ctypes frees in this way. */
    ((void (*)(void *))dlsym(dlopen("libc.so.6", RTLD_NOW), "free"))(block);
}
#endif
