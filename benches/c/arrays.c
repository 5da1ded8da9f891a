/* The kernels of workloads/src/arrays.rs, in C. Each prints a number that is the same on every allocator. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "random.h"

static double *filled(size_t len, double value) {
    double *array = malloc(len * sizeof *array);
    for (size_t i = 0; i < len; i++) array[i] = value;
    return array;
}

static double streams(void) {
    enum { SPEEDS = 19, CELLS = 66 * 66 * 66, STEPS = 6 };
    double *lattices[2][SPEEDS];
    for (int i = 0; i < 2 * SPEEDS; i++) lattices[i / SPEEDS][i % SPEEDS] = filled(CELLS, 1 + i % SPEEDS);
    for (int step = 0; step < STEPS; step++) {
        double **from = lattices[step % 2], **to = lattices[1 - step % 2];
        for (size_t cell = 0; cell < CELLS; cell++) {
            double sum = 0;
            for (int s = 0; s < SPEEDS; s++) sum += from[s][cell];
            for (int s = 0; s < SPEEDS; s++) to[s][cell] = from[s][cell] + .25 * (sum / SPEEDS - from[s][cell]);
        }
    }
    return lattices[STEPS % 2][3][CELLS / 2];
}

static double stencil(void) {
    enum { SIDE = 128, PLANE = SIDE * SIDE, CELLS = SIDE * PLANE, MIDDLE = SIDE / 2 * (PLANE + SIDE + 1) };
    double *before = filled(CELLS, 1), *now = filled(CELLS, 1), *next = filled(CELLS, 1);
    const double *speed = filled(CELLS, .1), *damping = filled(CELLS, .99);
    now[MIDDLE] = 2;
    for (int step = 0; step < 20; step++) {
        for (size_t at = PLANE; at < CELLS - PLANE; at++) {
            double around = now[at - 1] + now[at + 1] + now[at - SIDE] + now[at + SIDE] + now[at - PLANE] + now[at + PLANE];
            next[at] = now[at] + damping[at] * (now[at] - before[at]) + speed[at] * (around - 6 * now[at]);
        }
        double *spare = before;
        before = now, now = next, next = spare;
    }
    return now[MIDDLE];
}

static double temporaries(void) {
    uint64_t state = 14;
    double total = 0;
    for (int step = 0; step < 20; step++) {
        size_t floor = (size_t)1 << (15 + below(&state, 7)), len = floor + below(&state, floor);
        double *zeros = calloc(len, sizeof *zeros), *ramp = malloc(len * sizeof *ramp);
        for (size_t i = 0; i < len; i++) ramp[i] = (int)i;
        double *sum = malloc(len * sizeof *sum);
        for (size_t i = 0; i < len; i++) sum[i] = zeros[i] + ramp[i];
        double *product = malloc(len * sizeof *product);
        for (size_t i = 0; i < len; i++) product[i] = sum[i] * ramp[i];
        free(sum);
        double *difference = malloc(len * sizeof *difference);
        for (size_t i = 0; i < len; i++) difference[i] = product[i] - ramp[i];
        total += difference[len / 2];
        free(difference), free(product), free(ramp), free(zeros);
    }
    return total;
}

int main(int count, char **words) {
    const char *name = count == 2 ? words[1] : "";
    double (*run)(void) = !strcmp(name, "streams") ? streams : !strcmp(name, "stencil") ? stencil : !strcmp(name, "temporaries") ? temporaries : NULL;
    if (!run) return fputs("usage: arrays streams|stencil|temporaries\n", stderr), 2;
    printf("%.17g\n", run());
}
