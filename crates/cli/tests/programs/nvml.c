/* A stand-in for NVML, written from what nvml.h says of these five calls. Build it as libnvidia-ml.so.1.
 *
 * STAND_IN_GPUS="GPU:MIB,..." says what the calling process holds, and STAND_IN_FREED=1 that it is gone after the first
 * reading. It has the real library's bad habits: it needs starting, it keeps a descriptor, it counts a GPU that may not be
 * asked (2), another has fallen off the bus (4), and the lists are long and have figures that are not available. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

enum { SUCCESS, UNINITIALIZED, INVALID_ARGUMENT, NO_PERMISSION = 4, INSUFFICIENT_SIZE = 7, GPU_IS_LOST = 15, UNKNOWN = 999 };
enum { GPUS = 5, FORBIDDEN = 2, LOST = 4, OTHERS = 100 };

typedef struct { unsigned pid; unsigned long long usedGpuMemory; } nvmlProcessInfo_v1_t;
typedef struct { unsigned long long total, free, used; } nvmlMemory_t;

static int driver = -1, readings[GPUS];

/* The descriptor must be good on whichever thread calls. */
static int trouble(void) {
    struct stat file;
    if (driver < 0) return UNINITIALIZED;
    return fstat(driver, &file) == 0 && S_ISCHR(file.st_mode) ? SUCCESS : UNKNOWN;
}

static unsigned long long held(int wanted) {
    const char *text = getenv("STAND_IN_GPUS");
    int gpu, mib, length;
    if (getenv("STAND_IN_FREED") && readings[wanted]) return 0;
    for (; text && sscanf(text, "%d:%d%n", &gpu, &mib, &length) == 2; text += length + (text[length] == ','))
        if (gpu == wanted) return (unsigned long long)mib << 20;
    return 0;
}

int nvmlInit_v2(void) {
    if (driver < 0) driver = open("/dev/null", O_RDWR | O_CLOEXEC);
    return trouble();
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    if (trouble()) return trouble();
    *count = GPUS;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, int **device) {
    if (trouble()) return trouble();
    if (index >= GPUS) return INVALID_ARGUMENT;
    if (index == FORBIDDEN) return NO_PERMISSION;
    *device = &readings[index];
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(int *device, nvmlMemory_t *memory) {
    if (trouble() || !device) return trouble() ? trouble() : INVALID_ARGUMENT;
    *memory = (nvmlMemory_t){80ull << 30, 30ull << 30, 50ull << 30};
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses(int *device, unsigned *count, nvmlProcessInfo_v1_t *list) {
    if (trouble() || !device) return trouble() ? trouble() : INVALID_ARGUMENT;
    if (device - readings == LOST) return GPU_IS_LOST;
    unsigned long long bytes = held(device - readings);
    unsigned room = *count;
    *count = OTHERS + (bytes != 0);
    if (room < *count) return INSUFFICIENT_SIZE;
    for (unsigned other = 0; other < OTHERS; other++)
        list[other] = (nvmlProcessInfo_v1_t){getpid() + 1 + other, other % 2 ? 1 << 28 : -1ull};
    if (bytes) list[OTHERS] = (nvmlProcessInfo_v1_t){getpid(), bytes};
    ++*device;
    return SUCCESS;
}
