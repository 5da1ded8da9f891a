/* Hits in UCX's registration cache, set up as its InfiniBand transport sets it up. Registering does nothing. */
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <ucm/api/ucm.h>
#include <ucs/memory/rcache.h>

static long registrations;

static ucs_status_t reg(void *context, ucs_rcache_t *cache, void *arg, ucs_rcache_region_t *region, uint16_t flags) {
    (void)context, (void)cache, (void)arg, (void)region, (void)flags;
    registrations++;
    return UCS_OK;
}

static void dereg(void *context, ucs_rcache_t *cache, ucs_rcache_region_t *region) {
    (void)context, (void)cache, (void)region;
}

static void dump(void *context, ucs_rcache_t *cache, ucs_rcache_region_t *region, char *text, size_t room) {
    (void)context, (void)cache, (void)region;
    if (room) *text = 0;
}

/* Gets and puts the first 4 KiB at each address. Returns the registrations made so far. */
long ucx_hit(void *const *addresses, size_t count) {
    static const ucs_rcache_ops_t ops = {reg, dereg, dump};
    static ucs_rcache_t *cache;
    const ucs_rcache_params_t params = {
        .region_struct_size = sizeof(ucs_rcache_region_t), .alignment = 16, .max_alignment = 4096,
        .ucm_events = UCM_EVENT_VM_UNMAPPED, .ucm_event_priority = 1000, .ops = &ops,
        .max_regions = (unsigned long)-1, .max_size = SIZE_MAX, .max_unreleased = SIZE_MAX,
    };
    if (!cache && ucs_rcache_create(&params, "bench", NULL, &cache) != UCS_OK) abort();
    for (size_t i = 0; i < count; i++) {
        ucs_rcache_region_t *region;
        if (ucs_rcache_get(cache, addresses[i], 4096, PROT_READ | PROT_WRITE, NULL, &region) != UCS_OK) abort();
        ucs_rcache_region_put(cache, region);
    }
    return registrations;
}
