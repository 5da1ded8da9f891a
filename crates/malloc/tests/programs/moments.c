/* malloc at every awkward moment of a process's life. With -DMODULE it is a library with a thread-local, and
 * with -DHOOKS one that is initialised before ours and allocates in its mmap hooks and fork handlers. */
#include "support.h"

#include <stdatomic.h>
#include <sys/syscall.h>

static inline void churn(void) {
    for (size_t size = 1; size < 4 * MIB; size *= 7) {
        char *block = realloc(calloc(size, 1), 2 * size);
        CHECK(block && block[size - 1] == 0);
        free(block);
    }
}

#if defined(MODULE)

static __thread char local[5000];
char *touch(void) { return memset(local, 1, sizeof local); }
__attribute__((constructor, destructor)) static void in_the_loader(void) { churn(); }

#elif defined(HOOKS)

atomic_int hooked;
static __thread __attribute__((tls_model("initial-exec"))) int is_inside;

static void hook(void) {
    if (is_inside++ == 0) {
        hooked++;
        free(malloc(300));
        free(malloc(100000));
    }
    is_inside--;
}
void *mmap(void *at, size_t len, int protection, int flags, int file, off_t offset) {
    return hook(), (void *)syscall(SYS_mmap, at, len, protection, flags, file, offset);
}
int munmap(void *at, size_t len) { return hook(), syscall(SYS_munmap, at, len); }
int madvise(void *at, size_t len, int advice) { return hook(), syscall(SYS_madvise, at, len, advice); }

__attribute__((constructor)) static void before_ours(void) {
    CHECK(pthread_atfork(churn, churn, churn) == 0 && is_served(malloc(1)));
}

#else

extern atomic_int hooked;
static char *earliest;
static atomic_int is_done;
static char *(*_Atomic newest)(void);
static pthread_key_t key;

static void before_libc(void) { earliest = strdup("earliest"); }
__attribute__((section(".preinit_array"), used)) static void (*preinit)(void) = before_libc;

/* Runs in every round of destructors, the last too. */
static void at_thread_exit(void *block) {
    free(block);
    churn();
    pthread_setspecific(key, malloc(10));
}

static void *short_lived(void *block) { return pthread_setspecific(key, block), NULL; }

/* Each dlopen leaves this thread's table of thread-locals out of date, and in time too short. */
static void *busy(void *unused) {
    while (!is_done) {
        churn();
        if (newest) newest();
    }
    return unused;
}

static void *forking(void *unused) {
    for (int round = 0, status; round < 20; round++) {
        pid_t child = fork();
        if (child == 0) churn(), _exit(0);
        CHECK(waitpid(child, &status, 0) == child && status == 0);
    }
    return unused;
}

static void *bursting(void *unused) {
    char *blocks[40];
    for (int round = 0; round < 10; round++) {
        for (int i = 0; i < 40; i++) *(blocks[i] = malloc(6 * MIB)) = i;
        for (int i = 0; i < 40; i++) CHECK(*blocks[i] == i), free(blocks[i]);
    }
    return unused;
}

/* No call of the family is a cancellation point, though ours read /proc and /sys and may wait for a lock. */
static void *cancelled(void *got_through) {
    CHECK(pthread_cancel(pthread_self()) == 0);
    churn(), bursting(NULL), malloc_trim(0);
    *(int *)got_through = 1;
    pthread_testcancel();
    return NULL;
}

static pthread_barrier_t loaded;

/* Its first call of all comes after the modules were loaded. */
static void *late(void *unused) { return pthread_barrier_wait(&loaded), churn(), unused; }

__attribute__((destructor)) static void after_exit(void) { churn(), free(earliest), puts("after exit"); }

/* Takes copies of the module. */
int main(int count, char **modules) {
    alarm(120);
    void *(*work[])(void *) = {busy, busy, forking, bursting, late};
    pthread_t threads[5], thread;
    CHECK(!strcmp(earliest = realloc(earliest, 5000), "earliest"));
    CHECK(pthread_key_create(&key, at_thread_exit) == 0 && pthread_barrier_init(&loaded, NULL, 2) == 0);
    for (int i = 0; i < 100; i++) CHECK(atexit(churn) == 0);
    for (int i = 0; i < 5; i++) CHECK(pthread_create(&threads[i], NULL, work[i], NULL) == 0);
    for (int i = 1; i < count; i++) {
        CHECK((newest = dlsym(dlopen(modules[i], RTLD_NOW), "touch")));
        CHECK(pthread_create(&thread, NULL, short_lived, malloc(10)) == 0 && pthread_join(thread, NULL) == 0);
    }
    void *result;
    int got_through = 0;
    CHECK(pthread_create(&thread, NULL, cancelled, &got_through) == 0 && pthread_join(thread, &result) == 0);
    CHECK(result == PTHREAD_CANCELED && got_through);
    pthread_barrier_wait(&loaded);
    for (int i = 2; i < 5; i++) CHECK(pthread_join(threads[i], NULL) == 0);
    is_done = 1;
    for (int i = 0; i < 2; i++) CHECK(pthread_join(threads[i], NULL) == 0);
    /* The loader frees a closed module's thread-locals at the thread's next look-up of any. */
    for (int i = 1; i < count; i++) {
        void *module = dlopen(modules[i], RTLD_NOW);
        ((char *(*)(void))dlsym(module, "touch"))();
        CHECK(dlclose(module) == 0 && dlclose(module) == 0);
        churn();
    }
    CHECK(!dlopen("/no/such/library", RTLD_NOW) && (churn(), strstr(dlerror(), "/no/such/library")));
    CHECK(hooked > 0 && is_served(malloc(1)));
}

#endif
