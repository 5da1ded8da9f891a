/* Keeps MPICH 5 from hanging in MPI_Finalize over Soft-RoCE, which it does with or without our library.
 *
 * A rank destroys its UCX worker as soon as its own endpoints are closed, and a peer that is still closing one then
 * waits for ever. Linked into a program, this goes on answering the peer for two seconds first. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sched.h>
#include <stdlib.h>
#include <time.h>

void ucp_worker_destroy(void *worker) {
    unsigned (*progress)(void *) = dlsym(RTLD_NEXT, "ucp_worker_progress");
    void (*destroy)(void *) = dlsym(RTLD_NEXT, "ucp_worker_destroy");
    time_t start = time(NULL);
    while (getenv("RDMA_VM") && time(NULL) - start <= 2) {
        progress(worker);
        sched_yield();
    }
    destroy(worker);
}
