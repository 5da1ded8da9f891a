/* Uses a block of the heap, and says which glibc and page size it ran on. */
#include <gnu/libc-version.h>
#include <rdma_heap.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

int main(void)
{
    char *block = rdma_heap_alloc(1 << 20, 0);
    if (!block) return 1;
    memset(block, 7, 1 << 20);
    rdma_heap_free(block);
    printf("glibc %s, pages of %ld\n", gnu_get_libc_version(), sysconf(_SC_PAGESIZE));
    return 0;
}
