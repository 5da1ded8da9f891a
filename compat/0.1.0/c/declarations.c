/* The constants, the layout of each struct and the type of each function. Linking it needs every symbol. */
#include <rdma_heap.h>

#define HOLDS(condition) _Static_assert(condition, #condition)
#define FIELD(type, offset, field, field_type) \
    HOLDS(offsetof(type, field) == offset && _Generic(&((type *)0)->field, field_type *: 1, default: 0))
#define FUNCTION(result, name, ...) result (*const released_##name)(__VA_ARGS__) = name

HOLDS(RDMA_HEAP_MIN_ALIGN == 16);
HOLDS(RDMA_HEAP_MAX_ALIGN == 4294967296);
HOLDS(RDMA_HEAP_LOCAL_WRITE == 1);
HOLDS(RDMA_HEAP_REMOTE_WRITE == 2);
HOLDS(RDMA_HEAP_REMOTE_READ == 4);
HOLDS(RDMA_HEAP_REMOTE_ATOMIC == 8);
HOLDS(RDMA_HEAP_PAGES_AUTO == 1);
HOLDS(RDMA_HEAP_PAGES_TRANSPARENT == 2);
HOLDS(RDMA_HEAP_PAGES_2M == 3);
HOLDS(RDMA_HEAP_PAGES_1G == 4);
HOLDS(RDMA_HEAP_PAGES_BASE == 5);
HOLDS(RDMA_HEAP_ARENA_NUMA_NODE == 1);
HOLDS(RDMA_HEAP_FABRIC_IMPLIED_RIGHTS == 1);

FIELD(rdma_heap_arena_options, 0, name, const char *);
FIELD(rdma_heap_arena_options, 8, reserve, size_t);
FIELD(rdma_heap_arena_options, 16, limit, size_t);
FIELD(rdma_heap_arena_options, 24, fixed_offset, size_t);
FIELD(rdma_heap_arena_options, 32, fixed_size, size_t);
FIELD(rdma_heap_arena_options, 40, expose, rdma_heap_nic *const *);
FIELD(rdma_heap_arena_options, 48, expose_count, size_t);
FIELD(rdma_heap_arena_options, 56, access, unsigned int);
FIELD(rdma_heap_arena_options, 60, pages, unsigned int);
FIELD(rdma_heap_arena_options, 64, numa_node, unsigned int);
FIELD(rdma_heap_arena_options, 68, flags, unsigned int);
HOLDS(sizeof(rdma_heap_arena_options) >= 72); /* Its size is passed, so it may grow. */

FIELD(rdma_heap_fabric_keys, 0, desc, void *);
FIELD(rdma_heap_fabric_keys, 8, rkey, uint64_t);
FIELD(rdma_heap_fabric_keys, 16, remote_addr, uint64_t);
FIELD(rdma_heap_fabric_keys, 24, hold, void *);
HOLDS(sizeof(rdma_heap_fabric_keys) == 32);

FIELD(rdma_heap_keys, 0, lkey, uint32_t);
FIELD(rdma_heap_keys, 4, rkey, uint32_t);
FIELD(rdma_heap_keys, 8, hold, void *);
HOLDS(sizeof(rdma_heap_keys) == 16);

FIELD(rdma_heap_usage, 0, current, uint64_t);
FIELD(rdma_heap_usage, 8, peak, uint64_t);
HOLDS(sizeof(rdma_heap_usage) == 16);

FIELD(rdma_heap_stats, 0, in_use, rdma_heap_usage);
FIELD(rdma_heap_stats, 16, committed, rdma_heap_usage);
FIELD(rdma_heap_stats, 32, huge, rdma_heap_usage);
FIELD(rdma_heap_stats, 48, registered, rdma_heap_usage);
FIELD(rdma_heap_stats, 64, limit, uint64_t);
FIELD(rdma_heap_stats, 72, regions, uint64_t);
FIELD(rdma_heap_stats, 80, registrations, uint64_t);
FIELD(rdma_heap_stats, 88, registrations_made, uint64_t);
HOLDS(sizeof(rdma_heap_stats) >= 96); /* Its size is passed, so it may grow. */

FIELD(rdma_heap_arena_stats, 0, in_use, rdma_heap_usage);
FIELD(rdma_heap_arena_stats, 16, held, rdma_heap_usage);
FIELD(rdma_heap_arena_stats, 32, limit, uint64_t);
FIELD(rdma_heap_arena_stats, 40, refusals, uint64_t);
HOLDS(sizeof(rdma_heap_arena_stats) >= 48); /* Its size is passed, so it may grow. */

FIELD(rdma_heap_cache_stats, 0, hits, uint64_t);
FIELD(rdma_heap_cache_stats, 8, misses, uint64_t);
FIELD(rdma_heap_cache_stats, 16, evictions, uint64_t);
FIELD(rdma_heap_cache_stats, 24, invalidations, uint64_t);
FIELD(rdma_heap_cache_stats, 32, unwatchable, uint64_t);
FIELD(rdma_heap_cache_stats, 40, entries, uint64_t);
FIELD(rdma_heap_cache_stats, 48, bytes, uint64_t);
FIELD(rdma_heap_cache_stats, 56, watching, uint64_t);
HOLDS(sizeof(rdma_heap_cache_stats) >= 64); /* Its size is passed, so it may grow. */

FUNCTION(void *, rdma_heap_alloc, size_t, size_t);
FUNCTION(void *, rdma_heap_alloc_zeroed, size_t, size_t);
FUNCTION(void *, rdma_heap_realloc, void *, size_t, size_t);
FUNCTION(void, rdma_heap_free, void *);
FUNCTION(size_t, rdma_heap_usable_size, const void *);
FUNCTION(void, rdma_heap_trim, void);
FUNCTION(void *, rdma_heap_base, void);
FUNCTION(size_t, rdma_heap_size, void);
FUNCTION(int, rdma_heap_check_settings, void);
FUNCTION(const char *, rdma_heap_last_error, void);
FUNCTION(int, rdma_heap_detach, rdma_heap_nic *);
FUNCTION(int, rdma_heap_invalidate, rdma_heap_nic *, const void *, size_t);
FUNCTION(int, rdma_heap_arena_create, const rdma_heap_arena_options *, size_t, rdma_heap_arena **);
FUNCTION(void *, rdma_heap_arena_alloc, rdma_heap_arena *, size_t, size_t);
FUNCTION(void *, rdma_heap_arena_alloc_timeout, rdma_heap_arena *, size_t, size_t, uint64_t);
FUNCTION(void, rdma_heap_arena_destroy, rdma_heap_arena *);
FUNCTION(int, rdma_heap_fabric_attach, struct fid_domain *, const struct fi_info *, unsigned int, rdma_heap_nic **);
FUNCTION(int, rdma_heap_fabric_register, rdma_heap_nic *, const void *, size_t, unsigned int,
         rdma_heap_fabric_keys *);
FUNCTION(void, rdma_heap_fabric_release, rdma_heap_fabric_keys *);
FUNCTION(int, rdma_heap_attach, struct ibv_pd *, rdma_heap_nic **);
FUNCTION(int, rdma_heap_register, rdma_heap_nic *, const void *, size_t, unsigned int, rdma_heap_keys *);
FUNCTION(void, rdma_heap_release, rdma_heap_keys *);
FUNCTION(int, rdma_heap_get_stats, rdma_heap_stats *, size_t);
FUNCTION(int, rdma_heap_measure_stats, rdma_heap_stats *, size_t);
FUNCTION(size_t, rdma_heap_format_stats, char *, size_t);
FUNCTION(int, rdma_heap_get_arena_stats, const rdma_heap_arena *, rdma_heap_arena_stats *, size_t);
FUNCTION(int, rdma_heap_get_cache_stats, const rdma_heap_nic *, rdma_heap_cache_stats *, size_t);

int main(void) { return released_rdma_heap_check_settings(); }
