/* With no device, malloc makes only the system calls that a sandbox allows other allocators. */
#include "support.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

int main(void) {
    int usual[] = {SYS_brk, SYS_mmap, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_madvise, SYS_futex, SYS_clock_gettime,
                   SYS_getpid, SYS_gettid, SYS_exit_group};
    struct sock_filter rules[32] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0)}, *next = rules + 1;
    for (size_t i = 0; i < sizeof usual / sizeof *usual; i++) {
        *next++ = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ, usual[i], 0, 1);
        *next++ = (struct sock_filter)BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW);
    }
    *next++ = (struct sock_filter)BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS);
    CHECK(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    CHECK(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){next - rules, rules}));

    /* For each size: a peak, its scattered survivors, and their replacement. */
    static char *blocks[100000];
    for (size_t size = 1000; size < 20 * MIB; size *= 9) {
        size_t count = 96 * MIB / size < 100000 ? 96 * MIB / size : 100000;
        for (size_t i = 0; i < count; i++) memset(blocks[i] = i % 2 ? malloc(size) : calloc(1, size), 1, size);
        for (size_t i = 0; i < count; i++) blocks[i] = realloc(blocks[i], i % 10 ? 0 : 2 * size);
        for (size_t i = 0; i < count; i++) free(blocks[i]);
    }
    malloc_trim(0);
}
