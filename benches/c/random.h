/* The generator of the Rust workloads. */
#include <stddef.h>
#include <stdint.h>

static inline size_t below(uint64_t *state, size_t bound) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (*state >> 32) * bound >> 32;
}
