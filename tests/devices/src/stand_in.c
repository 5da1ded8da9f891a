/* A stand-in for libcuda.so.1. tests/gpu/rules.rs holds it and the real driver to the same rules:
 *
 *   - nothing works before cuInit, or in a forked child;
 *   - registering, unregistering and copying need a context that is current on the calling thread;
 *   - a registration must be of host memory, writable unless it is READ_ONLY, and overlap no other;
 *   - while a graph is being captured, only a thread in relaxed mode may register or unregister;
 *   - unregistering takes a registration's first address, and waits for the GPU;
 *   - a copy's host range is inside one registration, or touches none;
 *   - a copy of pinned memory happens after its call has returned, and one of pageable memory before;
 *   - a registration ends with the context that made it.
 *
 * Device memory is an address range that the host cannot touch. Queued work runs as late as it may: when the
 * program waits for it. */

#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { OK, INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, INVALID_DEVICE = 101, INVALID_CONTEXT = 201,
       ALREADY_REGISTERED = 712, NOT_REGISTERED, NOT_SUPPORTED = 801, CAPTURE_UNSUPPORTED = 900,
       CAPTURE_INVALIDATED };
enum { PORTABLE = 1, READ_ONLY = 8, RELAXED = 2 };
enum kind { UNUSED, HOST, DEVICE, MANAGED };
enum { GPUS = 2, RANGES = 256, QUEUED = 256, DEPTH = 8 };

/* What tests set, and what they read. */
struct {
    size_t init_status, cannot_register, no_read_only, pin_limit;
    size_t pinned_bytes, registrations, direct_copies, retained[GPUS];
} stand_in = {.pin_limit = SIZE_MAX};

static struct range {
    enum kind kind;
    char *start, *backing;
    size_t len, *context;
    unsigned flags;
} ranges[RANGES];

/* A call of `function(to)`, or else a copy. */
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

static void unlock(int *unused) { pthread_mutex_unlock(&lock); }

#define REQUIRE(condition, status) if (!(condition)) return status
#define STARTED REQUIRE(started_in == getpid(), NOT_INITIALIZED); \
    __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&lock)
#define IN_CONTEXT STARTED; REQUIRE(stack[depth] && *stack[depth], INVALID_CONTEXT)
#define EACH(it) for (struct range *it = ranges; it < ranges + RANGES; it++)

static struct range *overlapping(const char *start, size_t len)
{
    EACH(it) if (it->kind && start < it->start + it->len && it->start < start + len) return it;
    return NULL;
}

static int holds(struct range *range, const char *start, size_t len)
{
    return range && range->start <= start && start + len <= range->start + range->len;
}

static int add(struct range range)
{
    EACH(it) if (!it->kind) return *it = range, OK;
    return OUT_OF_MEMORY;
}

static void finish(void *stream)
{
    int kept = 0;
    for (struct work *it = queue; it < queue + queued; it++) {
        if (stream != EVERY_STREAM && it->stream != stream) queue[kept++] = *it;
        else if (it->function) it->function(it->to);
        else memcpy(it->to, it->from, it->len);
    }
    queued = kept;
}

static void enqueue(struct work work)
{
    if (queued == QUEUED) finish(EVERY_STREAM);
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
    default: return INVALID_VALUE;
    }
}

int cuDevicePrimaryCtxRetain(size_t **context, int device) { STARTED; return ++*(*context = &stand_in.retained[device]), OK; }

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
int cuStreamCreate(size_t *stream, unsigned flags) { static size_t last = 16; IN_CONTEXT; return *stream = ++last, OK; }
int cuStreamSynchronize(void *stream) { IN_CONTEXT; return finish(stream), OK; }

/* Events order one stream after another, and never make the host wait. Only programs with one stream use them here. */
int cuEventCreate(void **event, unsigned flags) { IN_CONTEXT; return *event = queue, OK; }
int cuEventRecord(void *event, void *stream) { IN_CONTEXT; return OK; }
int cuStreamWaitEvent(void *stream, void *event, unsigned flags) { IN_CONTEXT; return OK; }
int cuEventDestroy_v2(void *event) { IN_CONTEXT; return OK; }

int cuStreamBeginCapture_v2(void *stream, int mode) { IN_CONTEXT; return capture = CAPTURING, OK; }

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

static int allocate(char **start, size_t len, enum kind kind)
{
    IN_CONTEXT;
    char *backing = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    *start = kind == MANAGED ? backing : mmap(NULL, len, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(backing != MAP_FAILED && *start != MAP_FAILED, OUT_OF_MEMORY);
    return add((struct range){kind, *start, backing, len});
}

int cuMemAlloc_v2(char **start, size_t len) { return allocate(start, len, DEVICE); }
int cuMemAllocManaged(char **start, size_t len, unsigned flags) { return allocate(start, len, MANAGED); }

int cuMemFree_v2(char *start)
{
    IN_CONTEXT;
    struct range *range = overlapping(start, 1);
    REQUIRE(range && range->kind != HOST && range->start == start, INVALID_VALUE);
    finish(EVERY_STREAM);
    munmap(range->backing, range->len);
    if (range->kind == DEVICE) munmap(start, range->len);
    return range->kind = UNUSED, OK;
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
