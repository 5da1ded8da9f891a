/* Keeps MPICH from hanging in MPI_Finalize over UCX's TCP, which it does with or without our library.
 *
 * Closing an endpoint there waits for the peer's answer. A rank whose own endpoints are closed goes on to the launcher's
 * barrier and answers no more, so a late one waits for ever. Preloaded, this leaves the endpoints open, and UCX destroys
 * them with the worker after that barrier. */
#include <stddef.h>

void *ucp_disconnect_nb(void *endpoint) { return NULL; }
