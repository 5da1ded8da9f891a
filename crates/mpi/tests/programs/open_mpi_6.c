/* A stand-in for Open MPI 6, which keeps its predefined objects in libopen_mpi.so, under both of its ABIs.
 *
 *   -DCORE      libopen_mpi.so
 *   (nothing)   libmpi.so, whose handles are those objects' addresses
 *   -DSTANDARD  libmpi_abi.so, whose handles are numbers
 *   -DWRAPPER   an MPI with an ABI of its own, on top of libmpi.so
 *   -DPROGRAM   a program for any of the three, with the same flag as its library
 *
 * A handle of the wrong ABI aborts. */
#include <stdio.h>
#include <stdlib.h>

#ifdef CORE
char ompi_mpi_comm_world[512], ompi_mpi_comm_self[512], ompi_mpi_info_null[256], ompi_mpi_byte[512];
char ompi_mpi_errors_are_fatal[1024], ompi_mpi_compat_mpi3;
#else

#if defined STANDARD
#define HANDLE(object, number) ((void *)(number))
#elif defined WRAPPER
#define HANDLE(object, number) ((void *)-(number))
#else
#define HANDLE(object, number) ({ extern char object[]; (void *)object; })
#endif
#define WORLD HANDLE(ompi_mpi_comm_world, 0x101L)
#define SELF HANDLE(ompi_mpi_comm_self, 0x102L)
#define INFO_NULL HANDLE(ompi_mpi_info_null, 0x130L)

#ifdef PROGRAM
int MPI_Init(int *, char ***), MPI_Alloc_mem(long, void *, void **), MPI_Free_mem(void *), MPI_Finalize(void);

int main(void) {
    void *block;
    if (MPI_Init(NULL, NULL) || MPI_Alloc_mem(100, INFO_NULL, &block) || MPI_Free_mem(block)) return 1;
    return !MPI_Alloc_mem(-1, INFO_NULL, &block) || MPI_Finalize();
}
#else
static int answer(int is_right, int *place, int value) {
    if (!is_right) abort();
    *place = value;
    return 0;
}

int MPI_Init(int *argc, char ***argv) { return 0; }
int MPI_Finalize(void) { return 0; }
int MPI_Alloc_mem(long size, void *info, void **base) { return puts("MPI's own") < 0 || size < 0 || !(*base = malloc(size)); }
int MPI_Free_mem(void *base) { free(base); return 0; }
int PMPI_Initialized(int *flag) { return answer(1, flag, 1); }
int PMPI_Finalized(int *flag) { return answer(1, flag, 0); }
int PMPI_Get_version(int *major, int *minor) { *minor = 0; return answer(1, major, 5); }
int PMPI_Comm_rank(void *comm, int *rank) { return answer(comm == WORLD, rank, 0); }
int PMPI_Comm_size(void *comm, int *size) { return answer(comm == WORLD, size, 1); }
int PMPI_Gather(void) { abort(); }
int PMPI_Info_get(void) { abort(); }
int PMPI_Comm_get_errhandler(void *comm, int *handler) { return answer(comm == SELF, handler, 7); }
int PMPI_Errhandler_free(void **handler) { return 0; }
int PMPI_Comm_call_errhandler(void *comm, int code) { return printf("error %d on %s\n", code, comm == SELF ? "self" : "another") < 0; }

#ifdef STANDARD
int PMPI_Abi_get_version(int *major, int *minor) { *minor = 0; return answer(1, major, 1); }
#else
int PMPI_Abi_get_version(int *major, int *minor) { *minor = -1; return answer(1, major, -1); }
#endif
#endif
#endif
