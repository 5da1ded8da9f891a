/* Kinds of work that C programs give malloc. Each prints a number that is the same on every allocator. */
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "random.h"

struct entry {
    struct entry *next;
    char *key, *value;
    size_t len;
};

/* A chained hash table, whose values grow by realloc until their entry is removed. */
static size_t table(void) {
    static struct entry *buckets[1 << 15];
    uint64_t state = 1;
    size_t total = 0;
    for (int step = 0; step < 1000000; step++) {
        char key[24] = "session/";
        size_t id = below(&state, 40000), more = 1 + below(&state, 60);
        for (size_t rest = id, at = 8; rest; rest /= 10) key[at++] = '0' + rest % 10;
        struct entry **link = &buckets[id % (1 << 15)], *entry;
        while (*link && strcmp((*link)->key, key)) link = &(*link)->next;
        if (!*link) {
            *link = calloc(1, sizeof **link);
            (*link)->key = strdup(key);
        }
        entry = *link;
        entry->value = realloc(entry->value, entry->len + more);
        memset(entry->value + entry->len, 'x', more);
        entry->len += more;
        if (below(&state, 6)) continue;
        total += entry->len;
        *link = entry->next;
        free(entry->value);
        free(entry->key);
        free(entry);
    }
    return total;
}

enum { SLOTS = 5000 };

struct shift {
    uint64_t state;
    size_t total;
    char *slots[SLOTS];
};

static void *work(void *argument) {
    struct shift *shift = argument;
    for (int step = 0; step < 200000; step++) {
        char **slot = &shift->slots[below(&shift->state, SLOTS)];
        size_t size = 16 + below(&shift->state, 1000);
        if (*slot) shift->total += (unsigned char)**slot;
        free(*slot);
        *slot = malloc(size);
        **slot = (*slot)[size - 1] = (char)size;
    }
    return NULL;
}

/* Two threads at a time replace blocks at random, and leave them to the next two. */
static size_t shifts(void) {
    static struct shift shifts[2] = {{.state = 2}, {.state = 3}};
    for (int round = 0; round < 20; round++) {
        pthread_t threads[2];
        for (int i = 0; i < 2; i++) pthread_create(&threads[i], NULL, work, &shifts[(i + round) % 2]);
        for (int i = 0; i < 2; i++) pthread_join(threads[i], NULL);
    }
    return shifts[0].total + shifts[1].total;
}

/* A solver's temporaries: each step takes arrays of up to 4 MiB, fills them and frees them. */
static size_t arrays(void) {
    uint64_t state = 4;
    double total = 0;
    for (int step = 0; step < 300; step++) {
        size_t len = 10000 + below(&state, 500000);
        double *in = calloc(len, sizeof *in), *out = malloc(len * sizeof *out);
        for (size_t i = 0; i < len; i++) out[i] = in[i] += i;
        total += out[below(&state, len)];
        free(in);
        free(out);
    }
    return total;
}

int main(int count, char **words) {
    const char *name = count == 2 ? words[1] : "";
    size_t (*run)(void) = !strcmp(name, "table") ? table : !strcmp(name, "shifts") ? shifts : !strcmp(name, "arrays") ? arrays : NULL;
    if (!run) return fputs("usage: workloads table|shifts|arrays\n", stderr), 2;
    printf("%zu\n", run());
}
