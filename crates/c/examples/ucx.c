/* Attaches UCX through callbacks, and writes to a hundred blocks of an arena under one registration.
 *
 *   cc ucx.c $(pkg-config --cflags --libs rdma-heap ucx) -Wl,-rpath,PREFIX/lib -o ucx
 *
 * One worker is its own peer. A real one would be sent each block's address and packed key.
 */
#include <errno.h>
#include <rdma_heap.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucp.h>

enum { BLOCKS = 100, SIZE = 20000, ALL_RIGHTS = RDMA_HEAP_REMOTE_READ | RDMA_HEAP_REMOTE_WRITE | RDMA_HEAP_REMOTE_ATOMIC };

static void require(int holds, const char *what, const char *why) {
    if (holds) return;
    fprintf(stderr, "%s: %s\n", what, why);
    exit(1);
}

#define UCX(call) do { ucs_status_t result = (call); require(result == UCS_OK, #call, ucs_status_string(result)); } while (0)
#define HEAP(holds) do { int held = !!(holds); require(held, #holds, rdma_heap_last_error()); } while (0)

/* The heap's key for a registration points to this. */
struct key {
    ucp_mem_h memory;
    void *packed;
    size_t packed_len;
};

static int map(void *context, void *addr, size_t len, unsigned access, size_t *result) {
    ucp_mem_map_params_t range = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH, .address = addr, .length = len};
    struct key *key = malloc(sizeof *key);
    (void)access; /* It has ALL_RIGHTS, since the options below say that UCX gives those anyway. */
    if (!key) return ENOMEM;
    if (ucp_mem_map(context, &range, &key->memory) == UCS_OK) {
        if (ucp_rkey_pack(context, key->memory, &key->packed, &key->packed_len) == UCS_OK) {
            *result = (uintptr_t)key;
            return 0;
        }
        ucp_mem_unmap(context, key->memory);
    }
    free(key);
    return EIO;
}

static int unmap(void *context, size_t word) {
    struct key *key = (struct key *)word;
    ucs_status_t status = ucp_mem_unmap(context, key->memory);
    ucp_rkey_buffer_release(key->packed);
    free(key);
    return status == UCS_OK ? 0 : EIO;
}

static ucs_status_t finish(ucp_worker_h worker, ucs_status_ptr_t request) {
    ucs_status_t status;
    if (!UCS_PTR_IS_PTR(request)) return UCS_PTR_STATUS(request);
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS) ucp_worker_progress(worker);
    ucp_request_free(request);
    return status;
}

/* The peer's side, which knows only an address and a packed key. */
static void put(ucp_worker_h worker, ucp_ep_h peer, const char *bytes, uint64_t address, const void *packed) {
    ucp_request_param_t plain = {0};
    ucp_rkey_h rkey;
    UCX(ucp_ep_rkey_unpack(peer, packed, &rkey));
    UCX(finish(worker, ucp_put_nbx(peer, bytes, SIZE, address, rkey, &plain)));
    UCX(finish(worker, ucp_ep_flush_nbx(peer, &plain)));
    ucp_rkey_destroy(rkey);
}

int main(void) {
    /* The heap may call back on any thread, so the context must take a lock. */
    ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
                             .features = UCP_FEATURE_RMA, .mt_workers_shared = 1};
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_address_t *address;
    size_t address_len;
    ucp_ep_h peer;
    UCX(ucp_init(&features, NULL, &context));
    UCX(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker));
    UCX(ucp_worker_get_address(worker, &address, &address_len));
    UCX(ucp_ep_create(worker, &(ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address}, &peer));

    /* UCX opens all that it registers to peers, and its own cache keeps a key alive after ucp_mem_unmap. */
    rdma_heap_attach_options device = {
        .kind = RDMA_HEAP_CALLBACKS, .name = "ucx", .register_memory = map, .deregister_memory = unmap, .context = context,
        .added_rights = ALL_RIGHTS, .flags = RDMA_HEAP_ATTACH_LAZILY | RDMA_HEAP_ATTACH_KEYS_LINGER};
    rdma_heap_nic *ucx;
    HEAP(!rdma_heap_attach_with(&device, sizeof device, &ucx));

    rdma_heap_device_keys keys;
    char *private_block;
    HEAP(private_block = rdma_heap_alloc(SIZE, 0));
    require(rdma_heap_device_register(ucx, private_block, SIZE, 0, &keys) == EOPNOTSUPP, "a plain block", "it was opened");
    printf("a plain block is refused: %s\n", rdma_heap_last_error());

    rdma_heap_arena_options inbox = {.reserve = 4 << 20, .expose = &ucx, .expose_count = 1, .access = ALL_RIGHTS};
    rdma_heap_arena *arena;
    char *blocks[BLOCKS];
    HEAP(!rdma_heap_arena_create(&inbox, sizeof inbox, &arena));
    for (int i = 0; i < BLOCKS; i++) {
        HEAP((blocks[i] = rdma_heap_arena_alloc(arena, SIZE, 0)) && !rdma_heap_device_register(ucx, blocks[i], SIZE, 0, &keys));
        put(worker, peer, memset(private_block, i + 1, SIZE), (uintptr_t)blocks[i], ((struct key *)keys.key)->packed);
        require(!memcmp(blocks[i], private_block, SIZE), "put", "the bytes differ");
        rdma_heap_device_release(&keys);
    }
    rdma_heap_stats stats;
    HEAP(!rdma_heap_get_stats(&stats, sizeof stats));
    printf("%d blocks written, registrations %llu\n", BLOCKS, (unsigned long long)stats.registrations_made);

    UCX(finish(worker, ucp_ep_close_nbx(peer, &(ucp_request_param_t){0})));
    ucp_worker_release_address(worker, address);
    ucp_worker_destroy(worker);
    for (int i = 0; i < BLOCKS; i++) rdma_heap_free(blocks[i]);
    rdma_heap_free(private_block);
    rdma_heap_arena_destroy(arena);
    HEAP(!rdma_heap_detach(ucx));
    ucp_cleanup(context);
}
