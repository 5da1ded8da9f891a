size_t size = 4096, len = size;
struct ibv_pd *pd = ibv_alloc_pd(ibv_open_device(*ibv_get_device_list(NULL)));
char *block = rdma_heap_alloc(size, 0), *value = block;
rdma_heap_nic *nic;
rdma_heap_keys keys;
rdma_heap_arena *arena;
struct stat file;
uint64_t offset;
int fd;
/* In a domain of its own, so that an example can attach and detach `pd`. */
if (rdma_heap_attach(ibv_alloc_pd(pd->context), &nic)) die(rdma_heap_last_error());
