/* Solves a Laplacian with PETSc's algebraic multigrid. It declares what it calls, since the headers' package is vast. */
#include <mpi.h>

#include "check.h"

typedef struct Object *Object;
int PetscInitialize(int *, char ***, const char *, const char *), PetscFinalize(void);
int MatCreateSeqAIJ(MPI_Comm, int, int, int, const int *, Object *), MatCreateVecs(Object, Object *, Object *);
int MatSetValues(Object, int, const int *, int, const int *, const double *, int);
int MatAssemblyBegin(Object, int), MatAssemblyEnd(Object, int), VecSet(Object, double);
int KSPCreate(MPI_Comm, Object *), KSPSetOperators(Object, Object, Object), KSPSetFromOptions(Object);
int KSPSolve(Object, Object, Object);

enum { SIDE = 300, ROWS = SIDE * SIDE, INSERT_VALUES = 1, FINAL_ASSEMBLY = 0 };

int main(int count, char **arguments) {
    Object matrix, solution, load, solver;
    CHECK(!PetscInitialize(&count, &arguments, NULL, NULL) && !MatCreateSeqAIJ(MPI_COMM_SELF, ROWS, ROWS, 5, NULL, &matrix));
    for (int row = 0; row < ROWS; row++) {
        /* PETSc ignores a negative column. */
        int columns[] = {row, row - 1, row - SIDE, row + 1 < ROWS ? row + 1 : -1, row + SIDE < ROWS ? row + SIDE : -1};
        CHECK(!MatSetValues(matrix, 1, &row, 5, columns, (double[]){4, -1, -1, -1, -1}, INSERT_VALUES));
    }
    CHECK(!MatAssemblyBegin(matrix, FINAL_ASSEMBLY) && !MatAssemblyEnd(matrix, FINAL_ASSEMBLY));
    CHECK(!MatCreateVecs(matrix, &solution, &load) && !VecSet(load, 1));
    CHECK(!KSPCreate(MPI_COMM_SELF, &solver) && !KSPSetOperators(solver, matrix, matrix) && !KSPSetFromOptions(solver));
    return KSPSolve(solver, load, solution) || PetscFinalize();
}
