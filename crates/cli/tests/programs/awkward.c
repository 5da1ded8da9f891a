/* Programs that a profiler could harm, or lose. The argument names one. */
#define _GNU_SOURCE
#include <execinfo.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "check.h"

void __register_frame(void *), __deregister_frame(void *);

static void *runaway(void) { return malloc(400 * MIB); }

/* Before GCC 13, libgcc allocates under its own lock as it sorts a table that was registered. */
static void unwind_beside_registered_tables(void) {
    static const unsigned char common[16] = {12, 0, 0, 0, 0, 0, 0, 0, 1, 0, 1, 0x78, 16};
    static struct { unsigned char common[16]; struct { uint32_t length, back; void *code; size_t size; } own[40001]; } table;
    static char code[40000];
    void *frames[4];
    memcpy(table.common, common, sizeof common);
    for (uint32_t at = 0; at < sizeof code; at++) {
        table.own[at].length = 20, table.own[at].back = 20 + 24 * at;
        table.own[at].code = code + at, table.own[at].size = 1;
    }
    for (int round = 0; round < 20; round++) {
        __register_frame(&table);
        backtrace(frames, 4);
        __deregister_frame(&table);
    }
}

/* push rbp; mov rbp, rsp; call rdi; pop rbp; ret */
static void generate_code(void) {
    void *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(page != MAP_FAILED);
    ((void (*)(void *(*)(void)))memcpy(page, "\x55\x48\x89\xe5\xff\xd7\x5d\xc3", 8))(runaway);
}

int main(int count, char **arguments) {
    CHECK(count == 2);
    const char *name = arguments[1];
    if (strcmp(name, "tables") == 0) unwind_beside_registered_tables();
    if (strcmp(name, "generated") == 0) generate_code();
    if (strcmp(name, "stillborn") == 0) raise(SIGKILL);
    if (strcmp(name, "fails") == 0) return runaway() ? 3 : 0;
    if (strcmp(name, "waits") == 0) runaway(), pause();
    if (strcmp(name, "killed") == 0) runaway(), sleep(2), raise(SIGKILL);
    if (strcmp(name, "last-thread") == 0) runaway(), printf("flushed\n"), pthread_exit(NULL);
    if (strcmp(name, "no-memory") == 0) {
        CHECK(runaway() && setrlimit(RLIMIT_AS, &(struct rlimit){0, 0}) == 0);
        while (malloc(4096)) continue;
        usleep(300000);
    }
}
