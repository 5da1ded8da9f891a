/* The keys of malloc's blocks, held against the kernel's count. Runs in the guest, linked with the library. */
#include "support.h"

#include <infiniband/verbs.h>
#include <rdma_heap.h>

int main(void) {
    rdma_heap_nic *nic;
    rdma_heap_keys keys;
    char *early = strdup("from before there was a device");
    struct ibv_pd *pd = ibv_alloc_pd(ibv_open_device(*ibv_get_device_list(NULL)));
    long before = kernel_registrations();
    CHECK(rdma_heap_attach(pd, &nic) == 0);
    CHECK(rdma_heap_register(nic, early, strlen(early), 0, &keys) == 0 && keys.lkey != 0);
    for (size_t size = 1; size < 8 * MIB; size *= 3) {
        char *block = malloc(size);
        CHECK(rdma_heap_register(nic, block, size, IBV_ACCESS_LOCAL_WRITE, &keys) == 0 && keys.lkey != 0 && !keys.hold);
        free(block);
    }
    CHECK(kernel_registrations() == before + 1 && kernel_kib("AnonHugePages:") * 1024 >= pinned());
    /* The two families are one heap. */
    free(rdma_heap_alloc(100, 0));
    rdma_heap_free(early);
    CHECK(rdma_heap_detach(nic) == 0 && pinned() == 0);
}
