/* A real io_uring, the stand-in for CUDA, a device of callbacks, and options that make no sense. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/io_uring.h>
#include <rdma_heap.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "check.h"

enum { SIZE = 100000, READ = RDMA_HEAP_REMOTE_READ, WRITE = RDMA_HEAP_REMOTE_WRITE };

static rdma_heap_nic *nic;
static rdma_heap_device_keys keys;

/* Reads zeros into a fixed buffer, through a ring of one entry, and returns the result. */
static int read_fixed(int ring, const struct io_uring_params *layout, char *to, unsigned index) {
    char *queues = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQ_RING);
    struct io_uring_sqe *request = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQES);
    /* Not /dev/zero, whose reads through a ring come up short on a busy machine. */
    FILE *zeros = tmpfile();
    CHECK(zeros && ftruncate(fileno(zeros), SIZE) == 0);
    *request = (struct io_uring_sqe){.opcode = IORING_OP_READ_FIXED, .fd = fileno(zeros),
                                     .addr = (uintptr_t)to, .len = SIZE, .buf_index = index};
    ++*(unsigned *)(queues + layout->sq_off.tail);
    CHECK(syscall(SYS_io_uring_enter, ring, 1, 1, IORING_ENTER_GETEVENTS, NULL, 0) == 1);
    unsigned head = (*(unsigned *)(queues + layout->cq_off.head))++;
    return ((struct io_uring_cqe *)(queues + layout->cq_off.cqes))[head % layout->cq_entries].res;
}

static void a_ring_reads_into_any_memory(void) {
    struct io_uring_params layout = {0};
    rdma_heap_grant grant;
    rdma_heap_keys verbs_keys;
    int ring = syscall(SYS_io_uring_setup, 1, &layout);
    REFUSED(ATTACH(&nic, .kind = RDMA_HEAP_IO_URING, .ring_fd = -1), EINVAL, "io_uring_setup");
    REFUSED(ATTACH(&nic, .kind = RDMA_HEAP_IO_URING, .ring_fd = open("/dev/null", O_RDONLY)), EINVAL, "not a ring");
    REFUSED(ATTACH(&nic, .kind = RDMA_HEAP_IO_URING, .ring_fd = ring, .ring_slots = 20000), EINVAL, "20000 slots");
    CHECK(!ATTACH(&nic, .kind = RDMA_HEAP_IO_URING, .ring_fd = ring, .flags = RDMA_HEAP_ATTACH_LAZILY));
    char *blocks[] = {rdma_heap_alloc(SIZE, 0), malloc(SIZE)};
    for (int i = 0; i < 2; i++) {
        CHECK(!rdma_heap_device_register(nic, memset(blocks[i], 1, SIZE), SIZE, RDMA_HEAP_LOCAL_WRITE, &keys));
        CHECK(read_fixed(ring, &layout, blocks[i], keys.key + 1) == -EFAULT);
        CHECK(read_fixed(ring, &layout, blocks[i], keys.key) == SIZE && is_filled(blocks[i], 0, SIZE));
        rdma_heap_device_release(&keys);
    }
    REFUSED(rdma_heap_device_register(nic, blocks[0], SIZE, READ, &keys), EINVAL, "no peers");
    REFUSED(rdma_heap_grant_create(nic, blocks[0], SIZE, READ, &grant), EINVAL, "no peers");
    REFUSED(rdma_heap_register(nic, blocks[0], SIZE, 0, &verbs_keys), EINVAL, "rdma_heap_device_register");
    CHECK(!rdma_heap_pd(nic) && !rdma_heap_flush(nic) && !rdma_heap_detach(nic));
}

static int is_pinned_for_cuda(void *byte) {
    int (*ask)(unsigned, int *, void **, void *) = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuPointerGetAttributes");
    int memory_type = 2, answer = 0;
    CHECK(!ask(1, &memory_type, &(void *){&answer}, byte));
    return answer == 1;
}

static void a_gpu_pins_only_what_it_is_asked_to(void) {
    rdma_heap_arena *arena;
    char *block = rdma_heap_alloc(SIZE, 0);
    REFUSED(ATTACH(&nic, .kind = RDMA_HEAP_CUDA, .gpu = 7), ENODEV, "cuda:7");
    CHECK(!ATTACH(&nic, .kind = RDMA_HEAP_CUDA) && !rdma_heap_arena_create(NULL, 0, &arena));
    char *buffer = rdma_heap_arena_alloc(arena, SIZE, 0);
    CHECK(is_pinned_for_cuda(buffer) && !is_pinned_for_cuda(block));
    CHECK(!rdma_heap_device_register(nic, block, 100, RDMA_HEAP_LOCAL_WRITE, &keys));
    CHECK(is_pinned_for_cuda(block) && !is_pinned_for_cuda(block + 100));
    rdma_heap_device_release(&keys);
    CHECK(!is_pinned_for_cuda(block) && !rdma_heap_detach(nic) && !is_pinned_for_cuda(buffer));
    rdma_heap_free(buffer);
    rdma_heap_arena_destroy(arena);

    CHECK(!ATTACH(&nic, .kind = RDMA_HEAP_CUDA, .flags = RDMA_HEAP_ATTACH_WHOLE_HEAP));
    CHECK(!rdma_heap_device_register(nic, block, 100, 0, &keys) && is_pinned_for_cuda(block + 100));
    rdma_heap_device_release(&keys);
    CHECK(!rdma_heap_detach(nic));
}

static struct device { int live, error; } device;
struct key { char *start; size_t len; unsigned access; int number; };

static int make_key(void *context, void *addr, size_t len, unsigned access, size_t *key) {
    struct device *it = context;
    if (it->error) return it->error;
    struct key *made = rdma_heap_alloc(sizeof *made, 0);
    *made = (struct key){addr, len, access, __atomic_fetch_add(&it->live, 1, __ATOMIC_RELAXED)};
    *key = (uintptr_t)made;
    return 0;
}

static int end_key(void *context, size_t key) {
    rdma_heap_free((void *)key);
    return __atomic_sub_fetch(&((struct device *)context)->live, 1, __ATOMIC_RELAXED), 0;
}

static int opens(uintptr_t word, char *bytes, unsigned access) {
    struct key *key = (struct key *)word;
    return key->start <= bytes && bytes + SIZE <= key->start + key->len && key->access == access;
}

#define CALLBACKS .kind = RDMA_HEAP_CALLBACKS, .register_memory = make_key, .deregister_memory = end_key, .context = &device

static void callbacks_get_the_rights_and_give_the_keys(void) {
    rdma_heap_grant grant;
    char *block = rdma_heap_alloc(SIZE, 0);
    device.error = -ENOLINK;
    REFUSED(ATTACH(&nic, CALLBACKS, .name = "fpga0"), ENOLINK, "fpga0 refused");
    device.error = 0;
    CHECK(!ATTACH(&nic, CALLBACKS) && device.live > 0 && !rdma_heap_device_register(nic, block, SIZE, 0, &keys));
    CHECK(opens(keys.key, block, RDMA_HEAP_LOCAL_WRITE));
    rdma_heap_device_release(&keys);
    CHECK(!rdma_heap_grant_create(nic, block, SIZE, READ, &grant) && opens(grant.rkey, block, READ));
    REFUSED(rdma_heap_detach(nic), EBUSY, "still held");
    CHECK(!rdma_heap_grant_revoke(&grant) && !rdma_heap_detach(nic) && device.live == 0);

    CHECK(!ATTACH(&nic, CALLBACKS, .max_len = 4096, .flags = RDMA_HEAP_ATTACH_LAZILY | RDMA_HEAP_ATTACH_KEYS_LINGER));
    REFUSED(rdma_heap_device_register(nic, block, SIZE, 0, &keys), EOPNOTSUPP, "at most 4 KiB");
    REFUSED(rdma_heap_grant_create(nic, block, 64, READ, &grant), EOPNOTSUPP, "could not revoke");
    CHECK(!rdma_heap_detach(nic));
}

static void added_rights_reach_only_memory_that_was_meant_to_have_them(void) {
    char *block = rdma_heap_alloc(SIZE, 0);
    REFUSED(ATTACH(&nic, CALLBACKS, .added_rights = WRITE), EOPNOTSUPP, "lazily");
    CHECK(!ATTACH(&nic, CALLBACKS, .added_rights = WRITE, .flags = RDMA_HEAP_ATTACH_LAZILY));
    REFUSED(rdma_heap_device_register(nic, block, SIZE, 0, &keys), EOPNOTSUPP, "REMOTE_WRITE");
    REFUSED(rdma_heap_device_register(nic, block, SIZE, READ, &keys), EOPNOTSUPP, "REMOTE_WRITE");
    CHECK(device.live == 0 && !rdma_heap_device_register(nic, block, SIZE, WRITE, &keys));
    rdma_heap_device_release(&keys);
    CHECK(!rdma_heap_detach(nic) && !ATTACH(&nic, CALLBACKS, .added_rights = WRITE, .expose_heap = WRITE));
    CHECK(!rdma_heap_detach(nic) && device.live == 0);
}

static uint64_t number_of(void *context, size_t key) { return (void)context, ((struct key *)key)->number; }

static void a_revoked_number_does_not_open_the_next_grant(void) {
    char *block = rdma_heap_alloc(SIZE, 0);
    for (int is_told = 0; is_told <= 1; is_told++) {
        uint64_t numbers[2];
        CHECK(!ATTACH(&nic, CALLBACKS, .reusable_rkey = is_told ? number_of : NULL, .flags = RDMA_HEAP_ATTACH_LAZILY));
        for (int i = 0; i < 2; i++) {
            rdma_heap_grant grant;
            CHECK(!rdma_heap_grant_create(nic, block, SIZE, WRITE, &grant));
            numbers[i] = number_of(NULL, grant.rkey);
            CHECK(!rdma_heap_grant_revoke(&grant));
        }
        CHECK((numbers[0] != numbers[1]) == is_told && !rdma_heap_detach(nic) && device.live == 0);
    }
}

static void no_option_is_ignored(void) {
    struct { rdma_heap_attach_options known; uint64_t newer; } longer = {{CALLBACKS}, 1};
    REFUSED(rdma_heap_attach_with(NULL, sizeof longer.known, &nic), EINVAL, "`options` is NULL");
    REFUSED(rdma_heap_attach_with(&longer.known, sizeof &longer, &nic), EINVAL, "sizeof *options");
    REFUSED(rdma_heap_attach_with(&longer.known, sizeof longer, &nic), E2BIG, "Upgrade");
    REFUSED(ATTACH(&nic, .kind = 5), EINVAL, "`kind` is 5");
    REFUSED(ATTACH(&nic, .ring_fd = 3), EINVAL, "`ring_fd` is set, but `kind` is RDMA_HEAP_VERBS");
    REFUSED(ATTACH(&nic, .kind = RDMA_HEAP_CUDA, .flags = RDMA_HEAP_ATTACH_WINDOWS), EINVAL, "0x10");
    REFUSED(ATTACH(&nic, .name = "mlx5_0", .pd = (void *)&longer), EINVAL, "Set one");
    REFUSED(ATTACH(&nic, .kind = RDMA_HEAP_CALLBACKS, .register_memory = make_key), EINVAL, "`deregister_memory`");
    REFUSED(ATTACH(&nic, CALLBACKS, .expose_heap = READ, .flags = RDMA_HEAP_ATTACH_LAZILY), EINVAL, "combined");
    CHECK(!nic && device.live == 0);
}

int main(void) {
    a_ring_reads_into_any_memory();
    a_gpu_pins_only_what_it_is_asked_to();
    callbacks_get_the_rights_and_give_the_keys();
    added_rights_reach_only_memory_that_was_meant_to_have_them();
    a_revoked_number_does_not_open_the_next_grant();
    no_option_is_ignored();
}
