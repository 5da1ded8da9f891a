/* An MPI with an ABI of its own, for plain.c, which says what reaches it. */
#include <stdio.h>
#include <stdlib.h>

int MPI_Init(void) { return puts("Init") < 0; }
int MPI_Alloc_mem(long size, void *info, void **base) { (void)info; return !(*base = malloc(size)) || printf("Alloc_mem %ld\n", size) < 0; }
int MPI_Free_mem(void *base) { free(base); return puts("Free_mem") < 0; }
int MPI_Finalize(void) { return puts("Finalize") < 0; }
int PMPI_Comm_call_errhandler(void) { abort(); }
