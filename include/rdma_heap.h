/* rdma-heap: a size-aligned slab heap on huge pages, registered once with the RDMA NIC.
 *
 * A call that returns `int` returns 0 or an errno. One that returns a block returns NULL and sets
 * `errno`. Either way, `rdma_heap_last_error` then has the cause and the fix.
 * Every call may be made from any thread.
 *
 *   EINVAL, E2BIG        A bad argument; an option that is newer than the library
 *   ENOMEM               No memory, the heap's limit, or `ulimit -l`
 *   EAGAIN, ETIMEDOUT    The arena is at its limit
 *   EKEYREVOKED          The arena has been revoked
 *   EFAULT               The range begins in the heap and runs past its block
 *   EBUSY                `rdma_heap_detach` with keys or grants still held
 *   EPERM                A forked child used its parent's device or shared arena
 *   EOPNOTSUPP, ELIBACC  The device or kernel cannot do it; its library cannot be loaded
 *   ENODEV, ENETDOWN     There is no such device; no port is up
 *   ENOTRECOVERABLE      A bug in the library
 *   Any other            The device's own
 *
 * SPDX-License-Identifier: MIT OR Apache-2.0
 * Generated from crates/c by `scripts/checks/c --header`. Do not edit. */

#ifndef RDMA_HEAP_H
#define RDMA_HEAP_H

#include <stddef.h>
#include <stdint.h>

struct ibv_pd;
struct fid_domain;
struct fid_ep;
struct fi_info;

/**
 * The alignment that every block has.
 */
#define RDMA_HEAP_MIN_ALIGN 16

/**
 * The largest alignment that a block may ask for: 4 GiB.
 */
#define RDMA_HEAP_MAX_ALIGN 4294967296

/**
 * The local device may write the memory, as for a receive. It can always read.
 * These four have the values of the `IBV_ACCESS_` flags of the same names.
 */
#define RDMA_HEAP_LOCAL_WRITE 1

/**
 * Peers may write the memory. Implies local writes.
 */
#define RDMA_HEAP_REMOTE_WRITE 2

/**
 * Peers may read the memory.
 */
#define RDMA_HEAP_REMOTE_READ 4

/**
 * Peers may do atomic operations on the memory. Implies local writes.
 */
#define RDMA_HEAP_REMOTE_ATOMIC 8

/**
 * For an arena's `pages`: transparent huge pages, or else base pages.
 */
#define RDMA_HEAP_PAGES_AUTO 1

/**
 * Transparent huge pages, or failure.
 */
#define RDMA_HEAP_PAGES_TRANSPARENT 2

/**
 * 2 MiB pages from the hugetlb pool, or failure.
 */
#define RDMA_HEAP_PAGES_2M 3

/**
 * 1 GiB pages from the hugetlb pool, or failure.
 */
#define RDMA_HEAP_PAGES_1G 4

/**
 * The kernel's base pages.
 */
#define RDMA_HEAP_PAGES_BASE 5

/**
 * For an arena's `flags`: its `numa_node` is set.
 */
#define RDMA_HEAP_ARENA_NUMA_NODE 1

/**
 * For an arena's `flags`: it is in a file that other processes can map. See `rdma_heap_arena_open_file`.
 * It needs a `limit` or a `fixed_size`. A forked child cannot allocate from it, and gets `EPERM`.
 */
#define RDMA_HEAP_ARENA_SHARED 2

/**
 * For a stable arena's `flags`: it is left out of forked children, which would otherwise get a copy of
 * every pinned page. A child that touches it gets `SIGSEGV`, and one that allocates gets `EPERM`.
 */
#define RDMA_HEAP_ARENA_HIDDEN 4

/**
 * For the `kind` of a device: a NIC. Keys come from `rdma_heap_register`.
 */
#define RDMA_HEAP_VERBS 0

/**
 * A libfabric domain. Keys come from `rdma_heap_fabric_register`.
 */
#define RDMA_HEAP_FABRIC 1

/**
 * An io_uring's fixed buffers. For this and the next two, keys come from `rdma_heap_device_register`.
 */
#define RDMA_HEAP_IO_URING 2

/**
 * A CUDA GPU, which pins arenas, and not the heap.
 */
#define RDMA_HEAP_CUDA 3

/**
 * A device of your own, such as UCX.
 */
#define RDMA_HEAP_CALLBACKS 4

/**
 * For the `flags` of any device: registers nothing until it is asked, and then the 2 MiB around a block
 * or as much again as is pinned. An arena that is exposed on it is registered as it grows.
 */
#define RDMA_HEAP_ATTACH_LAZILY 2

/**
 * libfabric: accepts the remote rights that some providers add unasked. A peer that has a key can then
 * reach a whole region of the heap, or the pages of a cached foreign buffer.
 */
#define RDMA_HEAP_ATTACH_IMPLIED_RIGHTS 1

/**
 * Verbs: the NIC may reorder its writes, so a message's last byte may arrive before the rest.
 * Completions keep their meaning. The newest mlx5 devices register nothing without this.
 */
#define RDMA_HEAP_ATTACH_RELAXED_ORDERING 4

/**
 * Verbs: pins nothing, and the NIC faults pages in. Callbacks: says that the device does so.
 */
#define RDMA_HEAP_ATTACH_ON_DEMAND 8

/**
 * Verbs: grants of heap memory use memory windows, and register nothing. Attaching fails with
 * `EOPNOTSUPP` if the NIC has none, or fails their self-test as Soft-RoCE does. Leave the flag out then.
 */
#define RDMA_HEAP_ATTACH_WINDOWS 16

/**
 * Verbs: the same, but accepts a NIC on which a peer's key may reach the heap around its grant. It is
 * for tests on Soft-RoCE.
 */
#define RDMA_HEAP_ATTACH_UNBOUNDED_WINDOWS 32

/**
 * CUDA: pins any block of the heap, with its neighbours. All code in the process must then wait for an
 * asynchronous copy before it touches or frees the host's side, which some of NVIDIA's libraries do not.
 */
#define RDMA_HEAP_ATTACH_WHOLE_HEAP 64

/**
 * Callbacks: peers may keep their access after a deregistration, as under a cache of the device's own.
 * Grants and `rdma_heap_arena_revoke` then fail.
 */
#define RDMA_HEAP_ATTACH_KEYS_LINGER 128

/**
 * Callbacks: the heap's own threads never deregister idle memory. That waits for `rdma_heap_trim`.
 */
#define RDMA_HEAP_ATTACH_NO_BACKGROUND 256

/**
 * For `rdma_heap_fabric_attach`: as `RDMA_HEAP_ATTACH_IMPLIED_RIGHTS`.
 */
#define RDMA_HEAP_FABRIC_IMPLIED_RIGHTS 1

/**
 * For `rdma_heap_fabric_attach`: as `RDMA_HEAP_ATTACH_LAZILY`.
 */
#define RDMA_HEAP_FABRIC_LAZILY 2

/**
 * A pool of blocks with a limit, whose memory goes back after a burst.
 */
typedef struct rdma_heap_arena rdma_heap_arena;

/**
 * An arena over one range of a GPU's memory, which the CPU cannot touch.
 */
typedef struct rdma_heap_gpu_arena rdma_heap_gpu_arena;

/**
 * Owns a block for several holders, and frees it when the last has let go.
 */
typedef struct rdma_heap_lease rdma_heap_lease;

/**
 * A device with the heap registered on it.
 */
typedef struct rdma_heap_nic rdma_heap_nic;

/**
 * The key of some memory on a ring, a GPU or a device of callbacks.
 */
typedef struct {
    /**
     * A request's `buf_index`, or what the callback chose. It is 0 on a GPU, and for no bytes.
     */
    size_t key;
    /**
     * For `rdma_heap_device_release`.
     */
    void *hold;
} rdma_heap_device_keys;

/**
 * Hears that `done` of a stable arena's `total` bytes have been touched, on the thread that is creating
 * it. The two are equal only in the last call.
 */
typedef void (*rdma_heap_progress_fn)(void *context, size_t done, size_t total);

/**
 * Describes an arena. Zero is the default for every field. Later versions may add fields at the end.
 */
typedef struct {
    /**
     * Names it in errors and statistics. It is copied.
     */
    const char *name;
    /**
     * The bytes to take and register at once, and to keep for its life. If that equals `limit`, and is
     * 2 MiB or more, the arena is stable: see `rdma_heap_arena_ranges`.
     */
    size_t reserve;
    /**
     * The most bytes that its blocks may take.
     */
    size_t limit;
    /**
     * With `fixed_size`, makes it a stable arena at this offset from
     * `rdma_heap_base`. The same calls then give the same offsets in every process.
     */
    size_t fixed_offset;
    /**
     * See `fixed_offset`. Both are multiples of 2 MiB.
     */
    size_t fixed_size;
    /**
     * The devices whose peers get `access` to it. The others have local access only.
     * An rkey reaches the other blocks too, and outlives its own, until `rdma_heap_arena_revoke`.
     */
    rdma_heap_nic *const *expose;
    /**
     * How many there are in `expose`.
     */
    size_t expose_count;
    /**
     * The peers' rights: `RDMA_HEAP_REMOTE_` flags.
     */
    unsigned int access;
    /**
     * One of `RDMA_HEAP_PAGES_`, which gives it memory of its own.
     */
    unsigned int pages;
    /**
     * Gives it memory of its own on this node, if `flags` has `RDMA_HEAP_ARENA_NUMA_NODE`.
     */
    unsigned int numa_node;
    /**
     * `RDMA_HEAP_ARENA_` flags.
     */
    unsigned int flags;
    /**
     * Cuts a stable arena into equal blocks, each on a boundary of 4 KiB. Every allocation takes one.
     */
    size_t block_size;
    /**
     * In place of `numa_node`, the nodes over which a stable arena's pages are spread. With neither, they
     * go near its devices.
     */
    const unsigned int *numa_nodes;
    /**
     * How many there are in `numa_nodes`.
     */
    size_t numa_node_count;
    /**
     * Is called while a stable arena's pages are touched.
     */
    rdma_heap_progress_fn progress;
    /**
     * Is passed to `progress`.
     */
    void *progress_context;
} rdma_heap_arena_options;

/**
 * The keys of some memory on a libfabric domain.
 */
typedef struct {
    /**
     * The `desc` argument of `fi_send`, `fi_write` and the rest.
     */
    void *desc;
    /**
     * The `key` argument of a peer's `fi_read` or `fi_write`.
     */
    uint64_t rkey;
    /**
     * The `addr` argument that goes with it: an address or an offset, as the domain's `mr_mode` has it.
     */
    uint64_t remote_addr;
    /**
     * For `rdma_heap_fabric_release`.
     */
    void *hold;
} rdma_heap_fabric_keys;

/**
 * A part of a stable arena that no block straddles.
 */
typedef struct {
    /**
     * Its first byte.
     */
    void *addr;
    /**
     * Its length in bytes.
     */
    size_t length;
    /**
     * How far it is from the start of the arena, and of its file if it is shared.
     */
    size_t offset;
} rdma_heap_range;

/**
 * The keys of some memory on a protection domain.
 */
typedef struct {
    /**
     * For an `ibv_sge`.
     */
    uint32_t lkey;
    /**
     * For peers, who use it with the memory's own address. It opens only memory that has remote rights.
     */
    uint32_t rkey;
    /**
     * For `rdma_heap_release`.
     */
    void *hold;
} rdma_heap_keys;

/**
 * Registers all of `len` bytes for `access`, or none, and returns 0 or an errno. `ENOMEM` has the heap
 * release idle registrations and try again.
 *
 * `*key` is yours to choose: a handle, or a pointer to keys of any length. It is given to whoever asks
 * for this memory's key, and at last to the `rdma_heap_deregister_fn`.
 *
 * Both callbacks may run on any thread, and on several at once. They may allocate, but not from an arena.
 */
typedef int (*rdma_heap_register_fn)(void *context, void *addr, size_t len, unsigned int access, size_t *key);

/**
 * Undoes a registration, and returns 0 or an errno. After a failure the heap never reuses those pages.
 */
typedef int (*rdma_heap_deregister_fn)(void *context, size_t key);

/**
 * Gives the number that peers know a live key by.
 */
typedef uint64_t (*rdma_heap_rkey_fn)(void *context, size_t key);

/**
 * Describes a device. Zero is the default for every field, and those of other kinds must be zero.
 * Later versions may add fields at the end.
 */
typedef struct {
    /**
     * `RDMA_HEAP_VERBS`, `_FABRIC`, `_IO_URING`, `_CUDA` or `_CALLBACKS`.
     */
    unsigned int kind;
    /**
     * `RDMA_HEAP_ATTACH_` flags.
     */
    unsigned int flags;
    /**
     * Verbs: the NIC to open, if there is no `pd`. With neither, it is that of `rdma_heap_best_device`.
     * Callbacks: names the device in errors. It is copied.
     */
    const char *name;
    /**
     * Verbs: your own domain, from the shared libibverbs.
     */
    struct ibv_pd *pd;
    /**
     * libfabric: a domain that is never bound with `FI_REG_MR`. On `lnx`, which registers with no lock,
     * open and close no region of your own while it is attached.
     */
    struct fid_domain *domain;
    /**
     * libfabric: what was given to `fi_domain`. It is read during the call only.
     */
    const struct fi_info *info;
    /**
     * libfabric: the endpoint through which peers will come. A provider with `FI_MR_ENDPOINT`, such as
     * `cxi`, gives remote rights only with this, and only under `FI_THREAD_SAFE`. Others ignore it.
     */
    struct fid_ep *endpoint;
    /**
     * io_uring: the ring's descriptor, which is duplicated. The heap takes over its table of buffers.
     */
    int ring_fd;
    /**
     * io_uring: the size of that table, up to 16384. The default is 4096.
     */
    unsigned int ring_slots;
    /**
     * CUDA: the GPU's ordinal. Memory is pinned for all of them, so attach just one.
     */
    unsigned int gpu;
    /**
     * `RDMA_HEAP_REMOTE_` flags that open **the whole heap** to any peer that has or guesses a key.
     * An exposed arena or a grant opens only what you choose.
     */
    unsigned int expose_heap;
    /**
     * Callbacks: registers memory.
     */
    rdma_heap_register_fn register_memory;
    /**
     * Callbacks: undoes that.
     */
    rdma_heap_deregister_fn deregister_memory;
    /**
     * Callbacks: set it if the device may give an ended key's number to a later registration, as mlx5
     * does. The heap then keeps a revoked key from opening anything else for a while.
     */
    rdma_heap_rkey_fn reusable_rkey;
    /**
     * Callbacks: their first argument.
     */
    void *context;
    /**
     * Callbacks: the most bytes in one registration.
     */
    size_t max_len;
    /**
     * Callbacks: the most registrations at one time.
     */
    unsigned int max_registrations;
    /**
     * Callbacks: the `RDMA_HEAP_REMOTE_` rights that the device gives peers whatever it is asked for.
     * It then gets only memory that is meant to have them, so attach it lazily.
     */
    unsigned int added_rights;
} rdma_heap_attach_options;

/**
 * Peers' access to some bytes. Send them the first three fields.
 */
typedef struct {
    /**
     * The address that a peer puts in its request. On libfabric it may be an offset.
     */
    uint64_t remote_addr;
    /**
     * The bytes granted.
     */
    uint64_t length;
    /**
     * The remote key. On verbs it fits 32 bits. On a device of callbacks it is the key that they chose.
     */
    uint64_t rkey;
    /**
     * For `rdma_heap_grant_revoke`.
     */
    void *hold;
} rdma_heap_grant;

/**
 * A number of bytes, and the most that it has been.
 */
typedef struct {
    /**
     * Now.
     */
    uint64_t current;
    /**
     * The most so far.
     */
    uint64_t peak;
} rdma_heap_usage;

/**
 * The heap at one moment.
 */
typedef struct {
    /**
     * In live blocks, each rounded up to its size class. The peak counts whole slabs.
     */
    rdma_heap_usage in_use;
    /**
     * Mapped, touched or not.
     */
    rdma_heap_usage committed;
    /**
     * On huge pages by the kernel's count, as of the last `rdma_heap_measure_stats`.
     */
    rdma_heap_usage huge;
    /**
     * Registered, foreign memory included. Each device counts the same memory again.
     */
    rdma_heap_usage registered;
    /**
     * The heap's limit, or 0 if it has none.
     */
    uint64_t limit;
    /**
     * The arenas that have a handle or a buffer.
     */
    uint64_t arenas;
    /**
     * The registrations now.
     */
    uint64_t registrations;
    /**
     * The registrations ever made.
     */
    uint64_t registrations_made;
    /**
     * The registrations that a device ever refused, those that a retry made good included.
     */
    uint64_t registrations_failed;
} rdma_heap_stats;

/**
 * An arena at one moment.
 */
typedef struct {
    /**
     * In live blocks, each rounded up to its size class. The peak counts whole slabs.
     */
    rdma_heap_usage in_use;
    /**
     * Taken from the heap, in use or not.
     */
    rdma_heap_usage held;
    /**
     * Its limit, or 0 if it has none.
     */
    uint64_t limit;
    /**
     * The allocations that failed or timed out.
     */
    uint64_t refusals;
} rdma_heap_arena_stats;

/**
 * One device's cache of registrations. Local access to the heap is neither a hit nor a miss.
 */
typedef struct {
    /**
     * Calls that an entry served.
     */
    uint64_t hits;
    /**
     * Calls that went to the device.
     */
    uint64_t misses;
    /**
     * Idle entries that went to make room.
     */
    uint64_t evictions;
    /**
     * Entries that went because their pages did.
     */
    uint64_t invalidations;
    /**
     * Misses whose memory could not be watched, and whose entry therefore went with its keys.
     */
    uint64_t unwatchable;
    /**
     * The entries now.
     */
    uint64_t entries;
    /**
     * The sum of their lengths.
     */
    uint64_t bytes;
    /**
     * 0 if no entry can outlive its keys, as where userfaultfd is forbidden. Otherwise 1.
     */
    uint64_t watching;
} rdma_heap_cache_stats;

/**
 * Sets `len` bytes of a GPU's memory to zero, and returns 0 once that is done, or else an errno. It may run
 * on any thread that allocates.
 */
typedef int (*rdma_heap_clear_fn)(void *context, void *addr, size_t len);

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * A block of at least `size` bytes, at a multiple of `align`, which is a power of two or 0 for 16.
 * A size of 0 gets a block of its own.
 *
 * Fails with `ENOMEM`, or `EINVAL` for a bad alignment.
 */
void *rdma_heap_alloc(size_t size, size_t align);

/**
 * Like `rdma_heap_alloc`, with the `size` bytes set to zero.
 */
void *rdma_heap_alloc_zeroed(size_t size, size_t align);

/**
 * Gives a block a new size and alignment, and keeps its bytes. An arena's block stays in its arena.
 * NULL gets a new block, and a size of 0 does not free. After a failure the block is as it was.
 *
 * # Safety
 * After a success, use only the returned pointer.
 */
void *rdma_heap_realloc(void *block, size_t size, size_t align);

/**
 * Frees a block of the heap or of an arena, and leaves `errno` alone. NULL is ignored. Any other
 * pointer that is not a block, or that this thread has just freed, gets one line on standard error,
 * and changes nothing. `RDMA_HEAP_CHECK=1` catches a later second free too.
 *
 * # Safety
 * Nothing uses the block afterwards, nor does a transfer that is still posted.
 */
void rdma_heap_free(void *block);

/**
 * The bytes that a block really has, all of which may be used. 0 if it is not the start of a block.
 */
size_t rdma_heap_usable_size(const void *block);

/**
 * 1 if copying this block to a new one, and freeing it, would help sparse memory to go, and otherwise 0.
 * A cache that has evicted most of its values should pass over the rest, and move those that this names.
 * Any pointer may be asked about, and it never blocks. `rdma_heap_realloc` does not do the move.
 */
int rdma_heap_should_move(const void *block);

/**
 * Gives back now all the idle memory that may go, deregistering it first.
 */
void rdma_heap_trim(void);

/**
 * The heap's first address, a multiple of `rdma_heap_size`. NULL if the kernel gave no addresses.
 */
void *rdma_heap_base(void);

/**
 * The span of addresses that the heap has reserved, a power of two.
 */
size_t rdma_heap_size(void);

/**
 * Fails with `EINVAL` if one of the heap's environment variables could not be honoured.
 */
int rdma_heap_check_settings(void);

/**
 * Why this thread's last failed call failed, with the numbers and the fix. Never NULL: it is empty
 * before the first failure. The next failure on this thread overwrites it.
 */
const char *rdma_heap_last_error(void);

/**
 * Like `rdma_heap_register`, for a ring, a GPU or a device of callbacks. `access` is made of
 * `RDMA_HEAP_LOCAL_WRITE` and the `RDMA_HEAP_REMOTE_` flags.
 *
 * On a GPU, memory that is not an arena's is pinned exactly, until `rdma_heap_device_release`.
 *
 * # Safety
 * The memory is not freed or unmapped before `rdma_heap_device_release`.
 */
int rdma_heap_device_register(rdma_heap_nic *nic,
                              const void *addr,
                              size_t len,
                              unsigned int access,
                              rdma_heap_device_keys *keys);

/**
 * Like `rdma_heap_release`, for the keys of `rdma_heap_device_register`.
 *
 * # Safety
 * No transfer is using the keys, and no copy of them is released too.
 */
void rdma_heap_device_release(rdma_heap_device_keys *keys);

/**
 * On a ring with `IORING_SETUP_SINGLE_ISSUER`, unpins the memory that other threads have released. Call
 * it on the ring's thread when that is idle. On any other device it does nothing.
 *
 * # Safety
 * `nic` is attached.
 */
int rdma_heap_flush(rdma_heap_nic *nic);

/**
 * Has `nic` keep registrations of foreign memory after their release, also on Linux 6.13 and later. There it does
 * not by default, because it cannot see `madvise(MADV_GUARD_INSTALL)`. You promise never to use that on memory
 * that you have registered.
 *
 * Call it straight after attaching. It fails with `EBUSY` once the cache is in use.
 *
 * # Safety
 * `nic` is attached.
 */
int rdma_heap_watch_foreign(rdma_heap_nic *nic);

/**
 * Deregisters everything and frees `nic`. Its domain may be destroyed afterwards.
 *
 * Fails with `EBUSY`, and changes nothing, while a grant or keys with a `hold` are left.
 * After any other failure `nic` is freed all the same. `EINVAL` means that the same device is attached
 * through another `nic` too, so no key has ended.
 *
 * # Safety
 * No other call is using `nic`, and no transfer is using its keys.
 */
int rdma_heap_detach(rdma_heap_nic *nic);

/**
 * Makes `nic` forget its cached registrations of foreign memory that touch these bytes.
 *
 * `free`, `munmap` and the like are seen without this. It is for the few operations that the kernel
 * does not report. The manual's page on the cache lists them.
 *
 * # Safety
 * `nic` is attached.
 */
int rdma_heap_invalidate(rdma_heap_nic *nic, const void *addr, size_t len);

/**
 * Makes an arena. `size` is `sizeof *options`. NULL options give the defaults.
 *
 * Fails with `E2BIG` if the options set a field that this version of the library does not have.
 *
 * # Safety
 * The devices in `expose` are attached.
 */
int rdma_heap_arena_create(const rdma_heap_arena_options *options, size_t size, rdma_heap_arena **arena);

/**
 * Like `rdma_heap_alloc`, from an arena. Free the block with `rdma_heap_free`.
 *
 * At the arena's limit it fails at once with `EAGAIN`, or with `EINVAL` if the block could never fit.
 *
 * # Safety
 * `arena` has not been destroyed.
 */
void *rdma_heap_arena_alloc(rdma_heap_arena *arena, size_t size, size_t align);

/**
 * Like `rdma_heap_arena_alloc`, but at the limit it waits for a block to be freed, and fails with
 * `ETIMEDOUT` after `milliseconds`.
 *
 * # Safety
 * `arena` has not been destroyed.
 */
void *rdma_heap_arena_alloc_timeout(rdma_heap_arena *arena, size_t size, size_t align, uint64_t milliseconds);

/**
 * Ends every rkey of an exposed arena now. Its blocks keep their bytes, and allocating from it fails
 * with `EKEYREVOKED` from then on.
 *
 * The local keys end too. `rdma_heap_register` gives new ones, with no right for peers. If this fails, a
 * device refused to let go, and its peers keep their access.
 *
 * # Safety
 * `arena` has not been destroyed, and no transfer of ours is using its keys.
 */
int rdma_heap_arena_revoke(rdma_heap_arena *arena);

/**
 * Frees `arena`. Its live blocks stay valid, and its memory goes with the last. NULL is ignored.
 *
 * # Safety
 * No other call is using `arena`.
 */
void rdma_heap_arena_destroy(rdma_heap_arena *arena);

/**
 * Like `rdma_heap_register`, for a libfabric domain. `access` is made of `RDMA_HEAP_LOCAL_WRITE` and
 * the `RDMA_HEAP_REMOTE_` flags, not of libfabric's.
 *
 * # Safety
 * The memory is not freed or unmapped before `rdma_heap_fabric_release`.
 */
int rdma_heap_fabric_register(rdma_heap_nic *nic,
                              const void *addr,
                              size_t len,
                              unsigned int access,
                              rdma_heap_fabric_keys *keys);

/**
 * Like `rdma_heap_release`, for the keys of a libfabric domain.
 *
 * # Safety
 * No transfer is using the keys, and no copy of them is released too.
 */
void rdma_heap_fabric_release(rdma_heap_fabric_keys *keys);

/**
 * Gives a new descriptor of a shared arena's file, to send to another process and then close. It is
 * close-on-exec, and read-only if `writable` is 0. After a failure `*fd` is -1.
 *
 * That process maps all `st_size` bytes with `MAP_SHARED | MAP_NORESERVE`. It cannot change the size.
 * For keys on a device of its own, it gives that mapping to `rdma_heap_register` once.
 *
 * # Safety
 * `arena` has not been destroyed.
 */
int rdma_heap_arena_open_file(const rdma_heap_arena *arena, int writable, int *fd);

/**
 * Gives the place in a shared arena's file of `addr`, which is any byte of one of its blocks.
 *
 * # Safety
 * `arena` has not been destroyed.
 */
int rdma_heap_arena_file_offset(const rdma_heap_arena *arena, const void *addr, size_t *offset);

/**
 * Lists all of a stable arena, in order, and sets `*count`. Its pages, addresses and keys never change.
 * It is one range, unless an attached device takes less than that at once, as io_uring does.
 * For a range's keys, give it to `rdma_heap_register`.
 *
 * Fails with `ERANGE`, but sets `*count`, if there are more than `capacity`.
 *
 * # Safety
 * `arena` has not been destroyed, and `ranges` has room for `capacity`.
 */
int rdma_heap_arena_ranges(const rdma_heap_arena *arena,
                           rdma_heap_range *ranges,
                           size_t capacity,
                           size_t *count);

/**
 * For an arena with a `block_size`, gives the bytes from one block to the next, and the number that every
 * block's is below. A block that would straddle two ranges is never handed out.
 *
 * # Safety
 * `arena` has not been destroyed.
 */
int rdma_heap_arena_blocks(const rdma_heap_arena *arena, size_t *stride, size_t *count);

/**
 * Gives the number of the block that `addr` is in: its offset in the arena over the stride.
 *
 * # Safety
 * `arena` has not been destroyed.
 */
int rdma_heap_arena_block_number(const rdma_heap_arena *arena, const void *addr, size_t *number);

/**
 * Takes over a block, with the caller as its one holder. A cache gives each reader a hold, and can then
 * evict the block at any time: it is not used again until they have all let go.
 *
 * # Safety
 * Nothing else frees or moves the block.
 */
int rdma_heap_lease_create(void *block, const rdma_heap_lease **lease);

/**
 * Adds a holder, and returns `lease`. NULL is ignored.
 *
 * # Safety
 * The caller holds `lease`.
 */
const rdma_heap_lease *rdma_heap_lease_hold(const rdma_heap_lease *lease);

/**
 * How many holders `lease` has, or 0 if it is NULL.
 *
 * # Safety
 * The caller holds `lease`.
 */
size_t rdma_heap_lease_holders(const rdma_heap_lease *lease);

/**
 * Lets go of one hold. The last frees the block. NULL is ignored.
 *
 * # Safety
 * The caller holds `lease`, and has no more use for the block through that hold.
 */
void rdma_heap_lease_release(const rdma_heap_lease *lease);

/**
 * Writes the name of the best device for this thread, as `ibv_get_device_name` has it. 64 bytes are
 * always enough.
 *
 * That is the device that `RDMA_HEAP_DEVICE` names. Otherwise, of those with a port up, hardware comes
 * first, then the nearest NUMA node, then the fastest link. Fails with `ENODEV` or `ENETDOWN` if there is
 * none, and with `ERANGE` if the name does not fit.
 *
 * # Safety
 * `name` has room for `size` bytes.
 */
int rdma_heap_best_device(char *name, size_t size);

/**
 * The protection domain of `nic`, in which to make queue pairs, or NULL if it is not of `RDMA_HEAP_VERBS`.
 * If the library opened the NIC, destroy those and their completion queues before `rdma_heap_detach`.
 *
 * # Safety
 * `nic` is NULL or attached.
 */
struct ibv_pd *rdma_heap_pd(const rdma_heap_nic *nic);

/**
 * Gets the keys for `len` bytes of any memory. `ibv_access` is 0 to send, `IBV_ACCESS_LOCAL_WRITE`
 * to receive, and has `IBV_ACCESS_REMOTE_` flags to let peers in.
 *
 * Local access to the heap is a table look-up, and to other memory goes through a cache. Remote
 * rights cost a registration of exactly these bytes, and end with `rdma_heap_release`.
 * For a block of an exposed arena ask for local access only: its `rkey` has the arena's rights.
 *
 * # Safety
 * The memory is not freed or unmapped before `rdma_heap_release`.
 */
int rdma_heap_register(rdma_heap_nic *nic,
                       const void *addr,
                       size_t len,
                       unsigned int ibv_access,
                       rdma_heap_keys *keys);

/**
 * Gives keys up and clears them, so that a second call does nothing. NULL is ignored.
 *
 * # Safety
 * No transfer is using the keys, and no copy of them is released too.
 */
void rdma_heap_release(rdma_heap_keys *keys);

/**
 * Registers the heap with a device, for local access. Several may be attached at once. `size` is
 * `sizeof *options`.
 *
 * Fails with `ENOMEM` if the limit on pinned memory is too low. Allocation still works then. Fails with
 * `EOPNOTSUPP`, and names it, for an option or a mode that the device cannot serve.
 *
 * # Safety
 * Each domain, endpoint, callback and context in `options` lasts until `rdma_heap_detach`.
 */
int rdma_heap_attach_with(const rdma_heap_attach_options *options, size_t size, rdma_heap_nic **nic);

/**
 * `rdma_heap_attach_with`, for a protection domain and no other option. It registers the heap's first
 * region at once, which that call leaves out while the program has allocated only from arenas.
 *
 * # Safety
 * `pd` is from the shared libibverbs, and lives until `rdma_heap_detach`.
 */
int rdma_heap_attach(struct ibv_pd *pd, rdma_heap_nic **nic);

/**
 * `rdma_heap_attach_with`, for a libfabric domain and its `info`. `flags` is 0, or made of the two
 * `RDMA_HEAP_FABRIC_` flags. Like `rdma_heap_attach`, it registers the first region at once.
 *
 * # Safety
 * `domain` stays open until `rdma_heap_detach`, and is as `rdma_heap_attach_options` describes.
 */
int rdma_heap_fabric_attach(struct fid_domain *domain,
                            const struct fi_info *info,
                            unsigned int flags,
                            rdma_heap_nic **nic);

/**
 * Gives peers `access` to exactly `len` bytes of any memory. `access` is made of
 * the `RDMA_HEAP_REMOTE_` flags, and has one at least.
 *
 * The key is not tied to a peer: it works from every connection in the domain.
 *
 * # Safety
 * The memory is not freed or unmapped until `rdma_heap_grant_revoke` has returned 0.
 */
int rdma_heap_grant_create(rdma_heap_nic *nic,
                           const void *addr,
                           size_t len,
                           unsigned int access,
                           rdma_heap_grant *grant);

/**
 * Ends peers' access and clears `grant`, so that a second call does nothing. NULL is ignored.
 *
 * If it fails, `grant` is cleared all the same, and peers may still have access: never free or reuse
 * that memory.
 *
 * # Safety
 * No copy of `grant` is revoked too.
 */
int rdma_heap_grant_revoke(rdma_heap_grant *grant);

/**
 * Fills `stats`, with no system call. `size` is `sizeof *stats`.
 *
 * # Safety
 * `stats` has `size` bytes.
 */
int rdma_heap_get_stats(rdma_heap_stats *stats, size_t size);

/**
 * Like `rdma_heap_get_stats`, after asking the kernel how much is on huge pages, which takes
 * milliseconds in a large process.
 *
 * # Safety
 * `stats` has `size` bytes.
 */
int rdma_heap_measure_stats(rdma_heap_stats *stats, size_t size);

/**
 * Writes the table that `RDMA_HEAP_REPORT=1` prints. As `snprintf` does, it terminates the text,
 * cuts it to `size`, and returns its whole length.
 *
 * # Safety
 * `text` is NULL, or has `size` bytes.
 */
size_t rdma_heap_format_stats(char *text, size_t size);

/**
 * Writes a heap profile of what is live now to the file `path`, for `rdma-heap profile` or `pprof`.
 *
 * Fails with `EINVAL` unless the program was started with `RDMA_HEAP_PROFILE` set, and otherwise with the
 * system's error, such as `ENOSPC`.
 *
 * # Safety
 * `path` is NULL or a terminated string.
 */
int rdma_heap_write_profile(const char *path);

/**
 * Like `rdma_heap_get_stats`, for one arena.
 *
 * # Safety
 * `arena` has not been destroyed, and `stats` has `size` bytes.
 */
int rdma_heap_get_arena_stats(const rdma_heap_arena *arena, rdma_heap_arena_stats *stats, size_t size);

/**
 * Like `rdma_heap_get_stats`, for one device's cache.
 *
 * # Safety
 * `nic` is attached, and `stats` has `size` bytes.
 */
int rdma_heap_get_cache_stats(const rdma_heap_nic *nic, rdma_heap_cache_stats *stats, size_t size);

/**
 * Makes an arena in the memory of the GPU that CUDA numbers `gpu`. `size` is `sizeof *options`.
 *
 * Its size is `reserve`, rounded up to 2 MiB. It also takes `name`, `block_size`, `expose` and `access`.
 * `rdma_heap_register` with local access gives its one key on a NIC, and `rdma_heap_grant_create` takes
 * its blocks. Fails with `EOPNOTSUPP` if a NIC in `expose` cannot reach the GPU.
 *
 * # Safety
 * The devices in `expose` are attached.
 */
int rdma_heap_gpu_arena_create(const rdma_heap_arena_options *options,
                               size_t size,
                               int gpu,
                               rdma_heap_gpu_arena **arena);

/**
 * Like `rdma_heap_gpu_arena_create`, over the `reserve` bytes at `addr` that you have from any vendor.
 *
 * They begin `offset` bytes into the dma-buf `dma_buf_fd`, which you may close afterwards. With -1 for
 * that, a NIC needs a peer memory module. All three numbers are multiples of the page size.
 *
 * With remote `access`, `clear` must be given, so that no block shows peers what its last owner left.
 *
 * # Safety
 * The memory and `context` are not freed until the arena is destroyed and each of its blocks is freed.
 */
int rdma_heap_gpu_arena_create_over(const rdma_heap_arena_options *options,
                                    size_t size,
                                    void *addr,
                                    int dma_buf_fd,
                                    uint64_t offset,
                                    rdma_heap_clear_fn clear,
                                    void *context,
                                    rdma_heap_gpu_arena **arena);

/**
 * Gives the arena's one range, for a transport that registers ranges itself.
 *
 * # Safety
 * `arena` has not been destroyed.
 */
int rdma_heap_gpu_arena_range(const rdma_heap_gpu_arena *arena, void **addr, size_t *len);

/**
 * Like `rdma_heap_get_arena_stats`, for an arena on a GPU.
 *
 * # Safety
 * `arena` has not been destroyed, and `stats` has `size` bytes.
 */
int rdma_heap_get_gpu_arena_stats(const rdma_heap_gpu_arena *arena,
                                  rdma_heap_arena_stats *stats,
                                  size_t size);

/**
 * Frees `arena`. Its live blocks stay valid, and its memory goes with the last. NULL is ignored.
 *
 * # Safety
 * No other call is using `arena`.
 */
void rdma_heap_gpu_arena_destroy(rdma_heap_gpu_arena *arena);

/**
 * A block of an arena on a GPU, on a boundary of 4 KiB at least. Free it with `rdma_heap_gpu_free` or
 * `rdma_heap_free_after`. If peers can reach the arena, it has been cleared.
 *
 * With no room it waits up to `milliseconds`, and fails with `ETIMEDOUT`, or for 0 with `EAGAIN`.
 *
 * # Safety
 * `arena` has not been destroyed.
 */
void *rdma_heap_gpu_alloc(rdma_heap_gpu_arena *arena, size_t size, size_t align, uint64_t milliseconds);

/**
 * Like `rdma_heap_free`, for a block of `rdma_heap_gpu_alloc`.
 *
 * # Safety
 * No stream and no posted transfer uses the block any more.
 */
void rdma_heap_gpu_free(void *block);

/**
 * Frees a block once the work that is now in a `cudaStream_t` has finished, and returns at once. The
 * block is a GPU's, an arena's or the heap's. `gpu` says whose default stream is meant. NULL is ignored.
 *
 * Fails with `EINVAL` if the stream is being captured. After a failure the block is still yours.
 *
 * # Safety
 * `stream` has not been destroyed, and nothing but its work uses the block afterwards.
 */
int rdma_heap_free_after(void *block, int gpu, void *stream);

/**
 * Has `rdma_heap_torch_alloc` take from `arena` for its GPU, from now on. That keeps the arena until
 * another takes its place. It must be from `rdma_heap_gpu_arena_create`.
 *
 * # Safety
 * `arena` has not been destroyed.
 */
int rdma_heap_torch_serve(const rdma_heap_gpu_arena *arena);

/**
 * The first function of PyTorch's `CUDAPluggableAllocator`. With no room, it waits for the frees that
 * wait for streams. A failure is printed, and gives NULL.
 */
void *rdma_heap_torch_alloc(size_t size, int device, void *stream);

/**
 * The second function of PyTorch's `CUDAPluggableAllocator`. The block is reused once the work that is
 * now in `stream` has finished.
 *
 * # Safety
 * As for `rdma_heap_free_after`.
 */
void rdma_heap_torch_free(void *block, size_t size, int device, void *stream);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* RDMA_HEAP_H */
