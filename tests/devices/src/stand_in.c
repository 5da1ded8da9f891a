/* A stand-in for libcuda.so.1. tests/gpu/rules.rs holds it and the real driver to the same rules:
 *
 *   - nothing works before cuInit, or in a forked child;
 *   - registering, unregistering and copying need a context that is current on the calling thread;
 *   - a registration must be of host memory, writable unless it is READ_ONLY, and overlap no other;
 *   - while a graph is being captured, only a thread in relaxed mode may register or unregister;
 *   - unregistering takes a registration's first address, and waits for the GPU;
 *   - a copy's host range is inside one registration, or touches none;
 *   - a copy of pinned memory happens after its call has returned, and one of pageable memory before;
 *   - a registration ends with the context that made it;
 *   - a freed address is given out again, with its old bytes and under a new identity, as is one that is mapped anew;
 *   - a dma-buf is of whole pages of mapped device memory, and SYNC_MEMOPS is only for cuMemAlloc's;
 *   - an event is of its stream's context, and is ready when the work before it is over;
 *   - allocating, and asking about an event, spoil a capture as pinning does.
 *
 * Device memory is an address range that the host cannot touch. Queued work runs as late as it may: when the
 * program waits for it. A dma-buf is a file of the right size that begins with the address of the real bytes, which
 * verbs.c reads. */

#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { OK, INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, INVALID_DEVICE = 101, INVALID_CONTEXT = 201,
       INVALID_HANDLE = 400, NOT_READY = 600, ALREADY_REGISTERED = 712, NOT_REGISTERED, NOT_SUPPORTED = 801,
       CAPTURE_UNSUPPORTED = 900, CAPTURE_INVALIDATED };
enum { PORTABLE = 1, READ_ONLY = 8, RELAXED = 2 };
enum kind { UNUSED, HOST, DEVICE, MANAGED, RESERVED };
enum { GPUS = 2, RANGES = 256, QUEUED = 256, DEPTH = 8, PAGE = 2 << 20 };
#define MEMORY ((size_t)64 << 30)

/* What tests set, and what they read. */
struct {
    size_t init_status, cannot_register, no_read_only, pin_limit;
    size_t pinned_bytes, registrations, direct_copies, retained[GPUS];
    size_t device_bytes, events, no_dma_buf;
} stand_in = {.pin_limit = SIZE_MAX};

static struct range {
    enum kind kind;
    char *start, *backing;
    size_t len, *context;
    unsigned flags, sync_memops, is_exported;
    size_t id, block_id;
    struct range *reservation; /* if it is from cuMemMap */
} ranges[RANGES];
static size_t last_id;

/* A call of `function(to)`, or else a copy, or with no `from` a clearing. */
static struct work {
    void *stream;
    void (*function)(void *);
    void *to, *from;
    size_t len;
} queue[QUEUED];
static int queued;
#define EVERY_STREAM ((void *)-1)

static pid_t started_in;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static __thread size_t *stack[DEPTH + 1]; /* a context is its count of references */
static __thread int depth, capture_mode;
static enum { IDLE, CAPTURING, SPOILED } capture;
static void *captured_stream;

static void unlock(int *unused) { pthread_mutex_unlock(&lock); }

#define REQUIRE(condition, status) if (!(condition)) return status
#define STARTED REQUIRE(started_in == getpid(), NOT_INITIALIZED); \
    __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&lock)
#define IN_CONTEXT STARTED; REQUIRE(stack[depth] && *stack[depth], INVALID_CONTEXT)
#define EACH(it) for (struct range *it = ranges; it < ranges + RANGES; it++)

static struct range *overlapping(const char *start, size_t len)
{
    EACH(it) if (it->kind && it->kind != RESERVED && start < it->start + it->len && it->start < start + len) return it;
    return NULL;
}

static int holds(struct range *range, const char *start, size_t len)
{
    return range && range->start <= start && start + len <= range->start + range->len;
}

static int add(struct range range)
{
    range.id = ++last_id;
    EACH(it) if (!it->kind) return *it = range, OK;
    return OUT_OF_MEMORY;
}

/* An arena may be larger than the machine's memory, so whole pages are dropped. */
static void clear(char *bytes, size_t len)
{
    size_t dropped = (size_t)bytes % getpagesize() ? 0 : len / PAGE * PAGE;
    madvise(bytes, dropped, MADV_DONTNEED);
    memset(bytes + dropped, 0, len - dropped);
}

/* The lowest three numbers mean the current context's default stream, which is not another context's. */
static void *resolved(void *stream)
{
    return (size_t)stream <= 2 ? (void *)(3 * GPUS + (stack[depth] - stand_in.retained)) : stream;
}

static void finish(void *stream)
{
    int kept = 0;
    stream = resolved(stream);
    for (struct work *it = queue; it < queue + queued; it++) {
        if (stream != EVERY_STREAM && it->stream != stream) queue[kept++] = *it;
        else if (it->function) it->function(it->to);
        else if (it->from) memcpy(it->to, it->from, it->len);
        else clear(it->to, it->len);
    }
    queued = kept;
}

static void enqueue(struct work work)
{
    if (queued == QUEUED) finish(EVERY_STREAM);
    work.stream = resolved(work.stream);
    queue[queued++] = work;
}

static void unpin(struct range *range)
{
    finish(EVERY_STREAM);
    stand_in.pinned_bytes -= range->len;
    range->kind = UNUSED;
}

int cuInit(unsigned flags)
{
    REQUIRE(!stand_in.init_status, stand_in.init_status);
    REQUIRE(!started_in || started_in == getpid(), NOT_INITIALIZED);
    return started_in = getpid(), OK;
}

int cuGetErrorName(int status, const char **name)
{
    *name = status == OUT_OF_MEMORY        ? "CUDA_ERROR_OUT_OF_MEMORY"
            : status == ALREADY_REGISTERED ? "CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED"
            : status == INVALID_VALUE      ? "CUDA_ERROR_INVALID_VALUE" : NULL;
    return *name ? OK : INVALID_VALUE;
}

int cuDeviceGetCount(int *count) { STARTED; return *count = GPUS, OK; }
int cuDeviceGet(int *device, int ordinal) { STARTED; *device = ordinal; return (unsigned)ordinal < GPUS ? OK : INVALID_DEVICE; }
int cuDeviceGetName(char *name, int len, int device) { STARTED; return snprintf(name, len, "a stand-in, not a GPU"), OK; }

int cuDeviceGetAttribute(int *value, int attribute, int device)
{
    STARTED;
    switch (attribute) {
    case 89 /* CONCURRENT_MANAGED_ACCESS */: return *value = 1, OK;
    case 99 /* HOST_REGISTER_SUPPORTED */: return *value = !stand_in.cannot_register, OK;
    case 113 /* READ_ONLY_HOST_REGISTER_SUPPORTED */: return *value = !stand_in.no_read_only, OK;
    case 115 /* MEMORY_POOLS_SUPPORTED */: return *value = 0, OK;
    case 116 /* GPU_DIRECT_RDMA_SUPPORTED */: return *value = 1, OK;
    case 124 /* DMA_BUF_SUPPORTED */: return *value = !stand_in.no_dma_buf, OK;
    default: return INVALID_VALUE;
    }
}

int cuDevicePrimaryCtxRetain(size_t **context, int device) { STARTED; return ++*(*context = &stand_in.retained[device]), OK; }

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { STARTED; return *active = !!stand_in.retained[device], OK; }
int cuDeviceGetPCIBusId(char *id, int len, int device) { STARTED; return snprintf(id, len, "FFFF:F%d:00.0", device), OK; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { IN_CONTEXT; return *free = (*total = MEMORY) - stand_in.device_bytes, OK; }

int cuDevicePrimaryCtxReset_v2(int device)
{
    STARTED;
    EACH(it) if (it->kind == HOST && it->context == &stand_in.retained[device]) unpin(it);
    return OK;
}

int cuDevicePrimaryCtxRelease_v2(int device)
{
    {
        STARTED;
        REQUIRE(stand_in.retained[device], INVALID_CONTEXT);
        REQUIRE(--stand_in.retained[device] == 0, OK);
    }
    return cuDevicePrimaryCtxReset_v2(device);
}

int cuCtxPushCurrent_v2(size_t *context) { STARTED; REQUIRE(context && depth < DEPTH, INVALID_CONTEXT); return stack[++depth] = context, OK; }
int cuCtxPopCurrent_v2(size_t **context) { STARTED; REQUIRE(depth, INVALID_CONTEXT); return *context = stack[depth--], OK; }
int cuCtxGetCurrent(size_t **context) { STARTED; return *context = stack[depth], OK; }
int cuCtxSetCurrent(size_t *context) { STARTED; return stack[depth] = context, OK; }
int cuCtxSynchronize(void) { IN_CONTEXT; return finish(EVERY_STREAM), OK; }
int cuStreamSynchronize(void *stream) { IN_CONTEXT; return finish(stream), OK; }

/* A stream is a number that gives its GPU. The lowest three are the current context's default streams. */
static size_t *context_of(void *stream) { return (size_t)stream <= 2 ? stack[depth] : &stand_in.retained[(size_t)stream % GPUS]; }
int cuStreamCreate(size_t *stream, unsigned flags) { IN_CONTEXT; return *stream = (16 + ++last_id) * GPUS + (stack[depth] - stand_in.retained), OK; }
int cuStreamDestroy_v2(void *stream) { IN_CONTEXT; return OK; }
int cuStreamGetCtx(void *stream, size_t **context) { STARTED; return (*context = context_of(stream)) ? OK : INVALID_CONTEXT; }
int cuStreamIsCapturing(void *stream, int *status) { IN_CONTEXT; return *status = stream == captured_stream ? capture : IDLE, OK; }
int cuStreamBeginCapture_v2(void *stream, int mode) { IN_CONTEXT; return capture = CAPTURING, captured_stream = stream, OK; }

int cuStreamEndCapture(void *stream, void **graph)
{
    IN_CONTEXT;
    int status = capture == SPOILED ? CAPTURE_INVALIDATED : OK;
    return capture = IDLE, status;
}

static int spoils_capture(void)
{
    if (capture == IDLE || capture_mode == RELAXED) return 0;
    return capture = SPOILED, 1;
}

struct event { size_t *context, waits, is_destroyed; };

static void free_if_unused(struct event *event) { if (event->is_destroyed && !event->waits) free(event); }
static void reach(void *event) { ((struct event *)event)->waits--, free_if_unused(event); }

int cuEventCreate(struct event **event, unsigned flags)
{
    IN_CONTEXT;
    return *(*event = malloc(sizeof **event)) = (struct event){stack[depth]}, stand_in.events++, OK;
}

int cuEventRecord(struct event *event, void *stream)
{
    IN_CONTEXT;
    REQUIRE(event->context == context_of(stream), INVALID_HANDLE);
    for (int i = 0; i < queued; i++)
        if (queue[i].stream == resolved(stream)) return event->waits++, enqueue((struct work){stream, reach, event}), OK;
    return OK;
}

int cuEventQuery(struct event *event) { STARTED; return spoils_capture() ? CAPTURE_UNSUPPORTED : event->waits ? NOT_READY : OK; }
int cuEventDestroy_v2(struct event *event) { IN_CONTEXT; return event->is_destroyed = 1, free_if_unused(event), stand_in.events--, OK; }
/* Only programs with one stream call this here. */
int cuStreamWaitEvent(void *stream, void *event, unsigned flags) { IN_CONTEXT; return OK; }

int cuThreadExchangeStreamCaptureMode(int *mode)
{
    int old = capture_mode;
    return capture_mode = *mode, *mode = old, OK;
}

int cuMemHostRegister_v2(char *start, size_t len, unsigned flags)
{
    IN_CONTEXT;
    REQUIRE(!spoils_capture(), CAPTURE_UNSUPPORTED);
    struct range *other = overlapping(start, len);
    size_t offset = (uintptr_t)start % getpagesize();
    REQUIRE(len, INVALID_VALUE);
    REQUIRE(!other, other->kind == HOST ? ALREADY_REGISTERED : INVALID_VALUE);
    REQUIRE(!(flags & READ_ONLY && stand_in.no_read_only), NOT_SUPPORTED);
    REQUIRE(stand_in.pinned_bytes + len <= stand_in.pin_limit, OUT_OF_MEMORY);
    REQUIRE(!madvise(start - offset, len + offset, flags & READ_ONLY ? MADV_POPULATE_READ : MADV_POPULATE_WRITE), INVALID_VALUE);
    REQUIRE(add((struct range){HOST, start, start, len, stack[depth], flags}) == OK, OUT_OF_MEMORY);
    stand_in.pinned_bytes += len;
    stand_in.registrations++;
    return OK;
}

int cuMemHostUnregister(char *start)
{
    IN_CONTEXT;
    REQUIRE(!spoils_capture(), CAPTURE_UNSUPPORTED);
    struct range *range = overlapping(start, 1);
    REQUIRE(range && range->kind == HOST, NOT_REGISTERED);
    REQUIRE(range->start == start, INVALID_VALUE);
    return unpin(range), OK;
}

int cuPointerGetAttributes(unsigned count, int *attributes, unsigned **values, char *address)
{
    STARTED;
    struct range *range = overlapping(address, 1);
    enum kind kind = range ? range->kind : UNUSED;
    for (unsigned i = 0; i < count; i++) {
        REQUIRE(attributes[i] == 2 /* MEMORY_TYPE */ || attributes[i] == 8 /* IS_MANAGED */, INVALID_VALUE);
        *values[i] = attributes[i] == 8 ? kind == MANAGED : kind == MANAGED ? DEVICE : kind;
    }
    return OK;
}

/* The plural call is not documented to take the attributes from 18 on. */
int cuPointerGetAttribute(void *value, int attribute, char *address)
{
    STARTED;
    struct range *range = overlapping(address, 1);
    REQUIRE(range, INVALID_VALUE);
    struct range *whole = range->reservation ? range->reservation : range;
    size_t *word = value;
    switch (attribute) {
    case 1 /* CONTEXT */: return *word = range->reservation ? 0 : (size_t)range->context, OK;
    case 6 /* SYNC_MEMOPS */: return *(unsigned *)value = range->sync_memops, OK;
    case 7 /* BUFFER_ID */: return *word = whole->id, OK;
    case 9 /* DEVICE_ORDINAL */: return *(int *)value = range->context - stand_in.retained, OK;
    case 11 /* RANGE_START_ADDR */: return *word = (size_t)whole->start, OK;
    case 12 /* RANGE_SIZE */: return *word = whole->len, OK;
    case 18 /* MAPPING_SIZE */: return *word = range->len, OK;
    case 19 /* MAPPING_BASE_ADDR */: return *word = (size_t)range->start, OK;
    case 20 /* MEMORY_BLOCK_ID */: return *word = range->block_id, OK;
    default: return INVALID_VALUE;
    }
}

int cuPointerSetAttribute(unsigned *value, int attribute, char *address)
{
    IN_CONTEXT;
    struct range *range = overlapping(address, 1);
    REQUIRE(range && attribute == 6 /* SYNC_MEMOPS */, INVALID_VALUE);
    REQUIRE(!range->reservation, NOT_SUPPORTED);
    return range->sync_memops = *value, OK;
}

static size_t whole_pages(size_t len) { return (len + PAGE - 1) / PAGE * PAGE; }
static char *map(size_t len, int rights) { return mmap(NULL, len, rights, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0); }

/* The lowest free addresses of those that the host cannot touch. */
static char *device_addresses(size_t len)
{
    static char *window;
    if (!window) window = (char *)whole_pages((size_t)map(2 * MEMORY, PROT_NONE));
    for (char *start = window, *before = NULL;; before = start) {
        EACH(it) if (it->kind && start < it->start + it->len && it->start < start + len) start = it->start + whole_pages(it->len);
        if (start == before) return start;
    }
}

/* The bytes of the last allocation that was freed, unless a dma-buf may still have them. */
static struct range spare;

static int allocate(char **start, size_t len, enum kind kind)
{
    IN_CONTEXT;
    REQUIRE(!spoils_capture(), CAPTURE_UNSUPPORTED);
    REQUIRE(len, INVALID_VALUE);
    REQUIRE(len <= MEMORY - stand_in.device_bytes, OUT_OF_MEMORY);
    char *backing = spare.len == len ? (spare.len = 0, spare.backing) : map(len, PROT_READ | PROT_WRITE);
    REQUIRE(backing != MAP_FAILED, OUT_OF_MEMORY);
    *start = kind == MANAGED ? backing : device_addresses(len);
    stand_in.device_bytes += len;
    return add((struct range){kind, *start, backing, len, stack[depth], .block_id = ++last_id});
}

int cuMemAlloc_v2(char **start, size_t len) { return allocate(start, len, DEVICE); }
int cuMemAllocManaged(char **start, size_t len, unsigned flags) { return allocate(start, len, MANAGED); }

int cuMemFree_v2(char *start)
{
    IN_CONTEXT;
    struct range *range = overlapping(start, 1);
    REQUIRE(range && range->kind != HOST && range->start == start && !range->reservation, INVALID_VALUE);
    finish(EVERY_STREAM);
    if (!range->is_exported) {
        if (spare.len) munmap(spare.backing, spare.len);
        spare = *range;
    }
    stand_in.device_bytes -= range->len;
    return range->kind = UNUSED, OK;
}

int cuMemsetD8Async(char *start, unsigned char byte, size_t len, void *stream)
{
    IN_CONTEXT;
    struct range *range = overlapping(start, 1);
    REQUIRE(holds(range, start, len), INVALID_VALUE);
    REQUIRE(!byte, NOT_SUPPORTED);
    return enqueue((struct work){stream, .to = range->backing + (start - range->start), .len = len}), OK;
}

int cuMemAddressReserve(char **start, size_t len, size_t align, char *hint, uint64_t flags)
{
    STARTED;
    return add((struct range){RESERVED, *start = device_addresses(len), .len = len});
}

/* Its pages are never given back. */
int cuMemCreate(struct range **handle, size_t len, void *properties, uint64_t flags)
{
    IN_CONTEXT;
    REQUIRE(len && len % PAGE == 0, INVALID_VALUE);
    *handle = malloc(sizeof **handle);
    return **handle = (struct range){DEVICE, NULL, map(len, PROT_READ | PROT_WRITE), len, stack[depth], .block_id = ++last_id}, OK;
}

int cuMemRelease(struct range *handle) { return free(handle), OK; }
int cuMemSetAccess(char *start, size_t len, void *rights, size_t count) { STARTED; return OK; }

int cuMemMap(char *start, size_t len, size_t offset, struct range *handle, uint64_t flags)
{
    STARTED;
    struct range mapping = *handle;
    EACH(it) if (it->kind == RESERVED && holds(it, start, len)) mapping.reservation = it;
    REQUIRE(mapping.reservation && !offset && len == handle->len && !overlapping(start, len), INVALID_VALUE);
    return mapping.start = start, add(mapping);
}

int cuMemUnmap(char *start, size_t len)
{
    STARTED;
    struct range *range = overlapping(start, len);
    REQUIRE(range && range->reservation && range->start == start && range->len == len, INVALID_VALUE);
    return range->kind = UNUSED, OK;
}

int cuMemGetHandleForAddressRange(int *file, char *start, size_t len, int type, uint64_t flags)
{
    IN_CONTEXT;
    REQUIRE(!stand_in.no_dma_buf, NOT_SUPPORTED);
    REQUIRE(type == 1 && !flags && len && ((size_t)start | len) % getpagesize() == 0, INVALID_VALUE);
    struct range *range = overlapping(start, 1);
    for (char *page = start; page < start + len; page += getpagesize()) {
        struct range *other = holds(range, page, 1) ? range : overlapping(page, 1);
        REQUIRE(other && other->kind == DEVICE, INVALID_VALUE);
        REQUIRE(other == range || (other->reservation && other->reservation == range->reservation), INVALID_VALUE);
    }
    char *bytes = range->backing + (start - range->start);
    REQUIRE((*file = memfd_create("dma-buf", MFD_CLOEXEC)) >= 0, OUT_OF_MEMORY);
    REQUIRE(!ftruncate(*file, len) && write(*file, &bytes, sizeof bytes) == sizeof bytes, OUT_OF_MEMORY);
    return range->is_exported = 1, OK;
}

int cuMemPrefetchAsync(char *start, size_t len, int device, void *stream)
{
    IN_CONTEXT;
    struct range *range = overlapping(start, len);
    return holds(range, start, len) && range->kind == MANAGED ? OK : INVALID_VALUE;
}

static int copy(char *host, char *device, size_t len, void *stream, int to_host)
{
    IN_CONTEXT;
    struct range *pin = overlapping(host, len), *memory = overlapping(device, len);
    REQUIRE(holds(memory, device, len) && memory->kind != HOST, INVALID_VALUE);
    REQUIRE(!pin || (holds(pin, host, len) && !(to_host && pin->flags & READ_ONLY)), INVALID_VALUE);
    device = memory->backing + (device - memory->start);
    enqueue((struct work){stream, .to = to_host ? host : device, .from = to_host ? device : host, .len = len});
    if (pin && (pin->flags & PORTABLE || pin->context == stack[depth])) return stand_in.direct_copies++, OK;
    return finish(stream), OK;
}

int cuMemcpyHtoDAsync_v2(char *device, char *host, size_t len, void *stream) { return copy(host, device, len, stream, 0); }
int cuMemcpyDtoHAsync_v2(char *host, char *device, size_t len, void *stream) { return copy(host, device, len, stream, 1); }

int cuLaunchHostFunc(void *stream, void (*function)(void *), void *argument)
{
    IN_CONTEXT;
    return enqueue((struct work){stream, function, argument}), OK;
}

int cuMemHostAlloc(char **start, size_t len, unsigned flags)
{
    *start = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return *start == MAP_FAILED ? OUT_OF_MEMORY : cuMemHostRegister_v2(*start, len, flags & PORTABLE);
}

int cuMemFreeHost(char *start)
{
    struct range *range = overlapping(start, 1);
    size_t len = range ? range->len : 0;
    return cuMemHostUnregister(start) || munmap(start, len) ? INVALID_VALUE : OK;
}
